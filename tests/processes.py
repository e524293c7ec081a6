"""Helpers for tests that start Python processes."""

import os
import resource
import subprocess
import sys
import textwrap
import time
from pathlib import Path


def script(folder, text, name="app.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(text))
    return path


def python(*arguments, env=None, status=0, **keywords):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=600,
        **keywords,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def is_running(pid):
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state not in "ZX"


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20


def spare_address_space(mib):
    """From now on, this process may map only that much more."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + int(mib * 2**20), hard))


def eventually(condition):
    """Wait for something that another process does."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
