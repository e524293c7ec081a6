"""`verify` finds nothing wrong with the yardstick's models, in fp32 and in bf16.

POLYFUSE_TARGET picks the target, and YARDSTICK_DEVICE the device.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

import polyfuse

sys.path.insert(0, str(Path(__file__).parents[4] / "benchmarks" / "yardstick"))

import workloads


@pytest.mark.parametrize("name", workloads.MODELS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_verify_raises_no_alarm(precision, name, monkeypatch):
    monkeypatch.setattr(workloads, "working_dtype", lambda device: getattr(torch, precision))
    work = workloads.MODELS[name](os.environ.get("YARDSTICK_DEVICE", "cpu"))
    with torch.set_grad_enabled(work.train):
        result = polyfuse.verify(work.program, *work.inputs, strict=True)
    print(f"{name} in {precision}: {result}")
    assert result.ok and result.kernels and not result.notes and result.first_nan is None
