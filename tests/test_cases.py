"""The programs in `cases` that take more than one call, each in a process of its own."""

import os
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("cases")
sys.path.append(str(CASES))

import faults  # noqa: E402

# These two are about the CPU target's own routines and pool.
CPU_ONLY = {"attention_short_of_memory", "idle_pool_is_given_back"}


@pytest.mark.parametrize("name", faults.CHECKS)
def test_a_fault_stays_mended(name):
    if name in CPU_ONLY and os.environ.get("POLYFUSE_TARGET", "cpu") != "cpu":
        pytest.skip("it is about the CPU target")
    runs = 1 + faults.CHECKS[name].__code__.co_argcount
    assert faults.isolated(CASES / "faults.py", name, runs) == ""
