"""Running a command's work in a child process, so that a kernel's crash or hang can be reported."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import importlib
import json
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

_STACK = "stack.txt"
_SECONDS_AFTER_INTERRUPT = 5


@dataclass(frozen=True)
class Ending:
    """How the child ended. `cause` is set if it died; `note` names the kernel that was running."""

    status: int
    cause: str | None = None
    note: str = ""


def add_timeout(parser: argparse.ArgumentParser) -> None:
    def seconds(text: str) -> float:
        if not float(text) > 0:
            raise ValueError
        return float(text)

    about = "how long one launch may take before it counts as hung (default: 600)"
    parser.add_argument("--timeout", type=seconds, default=600.0, metavar="SECONDS", help=about)


def run_apart(module: str, arguments: argparse.Namespace, folder: Path) -> Ending:
    """Run `module.work(arguments)`. It gets `arguments.note`, in `folder`, to record a crash."""
    note = folder / "running.txt"
    note.touch()
    given = {name: value for name, value in vars(arguments).items() if name != "run"}
    encoded = json.dumps({**given, "note": str(note)})
    child = subprocess.Popen([sys.executable, "-P", "-m", __name__, module, encoded])
    earlier = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    try:
        cause = _wait(child, note, arguments.timeout)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    status, running = child.returncode, note.read_text(encoding="utf-8", errors="replace")
    if status < 0 and -status not in (signal.SIGINT, signal.SIGTERM):
        cause = cause or signal.strsignal(-status) or f"signal {-status}"
        if not running:  # Then Python's stack is the only clue.
            with contextlib.suppress(OSError):
                sys.stderr.write((folder / _STACK).read_text().partition("\nExtension modules")[0])
    elif running and status >= 0:
        cause = f"it exited with status {status}"
    return Ending(status if status >= 0 else 128 - status, cause, running)


def _wait(child: subprocess.Popen[bytes], note: Path, timeout: float) -> str | None:
    """Wait for the child. If one launch takes too long, kill it, and say so."""
    while True:
        try:
            child.wait(0.5)
            return None
        except subprocess.TimeoutExpired:
            pass
        except KeyboardInterrupt:  # The child gets it too, but a hung kernel ignores it.
            timeout = min(timeout, _SECONDS_AFTER_INTERRUPT)
        facts = note.stat()
        if facts.st_size and time.time() - facts.st_mtime > timeout:
            child.kill()
            child.wait()
            return f"it was killed after {timeout:g} s in one launch (see --timeout)"


if __name__ == "__main__":
    given_arguments = argparse.Namespace(**json.loads(sys.argv[2]))
    faulthandler.enable(Path(given_arguments.note).with_name(_STACK).open("w"))
    sys.exit(importlib.import_module(sys.argv[1]).work(given_arguments))
