"""Running a command's work in a child process, so that a kernel's crash can be reported."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import signal
import subprocess
import sys


def run_apart(module: str, arguments: argparse.Namespace) -> int:
    """The exit status of `module.work(arguments)`; negative if a signal ended it."""
    given = {name: value for name, value in vars(arguments).items() if name != "run"}
    child = subprocess.Popen([sys.executable, "-P", "-m", __name__, module, json.dumps(given)])
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    while True:
        # Ctrl-C reaches the child too, which decides what it means.
        with contextlib.suppress(KeyboardInterrupt):
            return child.wait()


def is_crash(status: int) -> bool:
    return status < 0 and -status not in (signal.SIGINT, signal.SIGTERM)


if __name__ == "__main__":
    work = importlib.import_module(sys.argv[1]).work
    sys.exit(work(argparse.Namespace(**json.loads(sys.argv[2]))))
