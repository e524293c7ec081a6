"""Every workload of the yardstick gives eager's results, with no fallback.

POLYFUSE_TARGET picks the target, and YARDSTICK_DEVICE the device.
"""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks" / "yardstick"))

import race
import workloads

DEVICE = os.environ.get("YARDSTICK_DEVICE", "cpu")
WORKLOADS = {**workloads.KERNELS, **workloads.MODELS}
QUICK = {*workloads.KERNELS, "t5_encoder"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in WORKLOADS]
)
def test_workload_agrees_with_eager(name):
    compiled = race.Runner("polyfuse", WORKLOADS[name], DEVICE)
    got = compiled.outcome()
    want = race.Runner("eager", WORKLOADS[name], DEVICE).outcome()
    assert race.agrees(got, want, 1e-3 if DEVICE == "cpu" else 5e-2, compiled.work.train)
