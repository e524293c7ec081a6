"""The programs in `cases` that take more than one call, each in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from processes import python, script

CASES = Path(__file__).with_name("cases")
sys.path.append(str(CASES))

import faults  # noqa: E402

# These two are about the CPU target's own routines and pool.
CPU_ONLY = {"attention_short_of_memory", "idle_pool_is_given_back"}
SKIPPED = () if os.environ.get("POLYFUSE_TARGET", "cpu") == "cpu" else CPU_ONLY
SKIP = pytest.mark.skip(reason="it is about the CPU target")


@pytest.fixture(scope="module")
def failures(request):
    """One command runs all the selected checks, so that it imports the compiler only once."""
    items = (
        x
        for x in request.session.items
        if "failures" in x.fixturenames and x.module is request.module
    )
    names = [item.callspec.params["name"] for item in items if not item.get_closest_marker("skip")]
    command = [sys.executable, CASES / "faults.py", "--only", ",".join(names)]
    done = subprocess.run(command, capture_output=True, text=True)
    found = dict(re.findall(r"^FAIL (\w+): (.*)", done.stdout, re.MULTILINE))
    assert f"{len(names) - len(found)} passed, {len(found)} failed" in done.stdout, done.stderr
    return found


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=SKIP if n in SKIPPED else ()) for n in faults.CHECKS]
)
def test_a_fault_stays_mended(name, failures):
    assert name not in failures, failures[name]


def test_a_wrong_result_an_error_and_a_crash_are_each_reported(tmp_path):
    text = """
        import os, signal
        CHECKS = {
            "right": lambda: (1, 1),
            "wrong": lambda: (1, 2),
            "stale": lambda second: (os.path.exists("mark") or open("mark", "w").close(), None),
            "raises": lambda: 1 / 0,
            "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
        }
    """
    assert python(CASES / "faults.py", script(tmp_path, text), status=1).stdout.splitlines() == [
        "FAIL wrong: got 1, expected 2",
        "FAIL stale: got True, expected None",
        "FAIL raises: ZeroDivisionError: division by zero",
        "FAIL dies: died, exit code -9",
        "1 passed, 4 failed",
    ]
