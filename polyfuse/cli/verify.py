"""Run a script, and check each kernel that it compiles against the reference.

The script stops at the first thing that is wrong, which is saved as a bundle, and the exit status
is then 1. Otherwise it is the script's own, or 2 if the script compiled nothing.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from polyfuse.cli._child import is_crash, run_apart
from polyfuse.core.errors import PolyfuseError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", default="polyfuse-bundle", help="the folder for the bundle")
    add("--calls", type=int, default=1, help="how many calls of each graph to check (default: 1)")
    add("--no-data", action="store_true", help="leave the real tensors out of the bundle")
    add("script")
    add("args", nargs=argparse.REMAINDER, help="the script's own arguments")


def run(arguments: argparse.Namespace) -> int:
    if arguments.calls < 1:
        raise PolyfuseError("--calls must be at least 1")
    output = Path(arguments.output).absolute()
    if output.exists() and not (output / "bundle.json").exists():
        if not output.is_dir() or any(output.iterdir()):
            raise PolyfuseError(f"{output} exists, and is not a bundle; choose another with -o")
    if not os.access(output.parent, os.W_OK):
        raise PolyfuseError(f"cannot write a bundle in {output.parent}; choose a place with -o")
    with tempfile.TemporaryDirectory(prefix=f"{output.name}-", dir=output.parent) as in_flight:
        arguments.output, arguments.in_flight = str(output), in_flight
        status = run_apart(__name__, arguments)
        if is_crash(status):
            _report_crash(Path(in_flight), output, signal.strsignal(-status))
            return 1
    return status if status >= 0 else 128 - status


def work(arguments: argparse.Namespace) -> int:
    from polyfuse.api.scripts import run_script
    from polyfuse.core.diagnose.inspector import Found, Inspector

    inspector = Inspector(arguments.calls, Path(arguments.in_flight))
    try:
        try:
            status = run_script(arguments.script, arguments.args, inspector)
        except Found:
            status = 1
        result = inspector.result()
        _say(str(result))
        if result.ok:
            return status or (0 if inspector.graphs else 2)
        result.save(arguments.output, data=not arguments.no_data)
    except PolyfuseError as error:
        _say(str(error))
        return 2
    privacy = "" if arguments.no_data else ", which holds your data (--no-data leaves it out)"
    _say(f"saved a bundle{privacy}. To run it alone:\n  polyfuse replay {arguments.output}")
    return 1


def _report_crash(in_flight: Path, output: Path, cause: str | None) -> None:
    from polyfuse.core.runtime import bundle

    try:
        message = json.loads((in_flight / bundle.MANIFEST).read_text())["message"]
    except (OSError, ValueError):
        _say(f"the process died ({cause}), but not in a kernel that was being checked")
        return
    bundle.remove(output)
    output.mkdir(mode=0o700, exist_ok=True)
    for path in in_flight.iterdir():
        path.replace(output / path.name)
    _say(f"{message}\n  {cause}")
    _say(f"saved a bundle, without data. To run it alone:\n  polyfuse replay {output}")


def _say(text: str) -> None:
    print(f"polyfuse: {text}", file=sys.stderr)
