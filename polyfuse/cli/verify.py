"""Run a script, and check each kernel that it compiles against the reference.

The script stops at the first thing that is wrong, which is saved as a bundle, and the exit status
is then 1. Otherwise it is the script's own, or 2 if the script compiled nothing.
"""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from polyfuse.cli._child import Ending, add_timeout, run_apart
from polyfuse.cli._script import add_script, require_script
from polyfuse.core.errors import PolyfuseError

if TYPE_CHECKING:
    from polyfuse.core.diagnose.verify.verification import Verification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", default="polyfuse-bundle", help="the folder for the bundle")
    add("--calls", type=int, default=1, help="how many calls of each graph to check (default: 1)")
    add("--no-data", action="store_true", help="leave the real tensors out of the bundle")
    add_timeout(parser)
    add_script(parser)


def run(arguments: argparse.Namespace) -> int:
    require_script(arguments)
    if arguments.calls < 1:
        raise PolyfuseError("--calls must be at least 1")
    output = Path(arguments.output).absolute()
    if output.exists():
        from polyfuse.core.bundles.bundle import is_replaceable

        if not is_replaceable(output):
            raise PolyfuseError(f"{output} exists, and is not a bundle; choose another with -o")
    if not os.access(output.parent, os.W_OK):
        raise PolyfuseError(f"cannot write a bundle in {output.parent}; choose a place with -o")
    with tempfile.TemporaryDirectory(prefix=f"{output.name}-", dir=output.parent) as folder:
        arguments.output = str(output)
        ending = run_apart(__name__, arguments, Path(folder))
        if ending.cause is None:
            return ending.status
        _report_death(ending, Path(folder), arguments)
        return 1


def work(arguments: argparse.Namespace) -> int:
    from polyfuse.api.scripts import run_script
    from polyfuse.core.bundles import crash_recorder
    from polyfuse.core.diagnose.verify.inspector import Found, Inspector

    def report(result: Verification) -> None:
        """Report at once, because the script may swallow the exception, or never end."""
        _say(str(result))
        try:
            result.save(arguments.output, data=not arguments.no_data)
            _say_saved(arguments)
        except PolyfuseError as error:
            _say(str(error))
        if threading.current_thread() is not threading.main_thread():
            sys.stdout.flush()
            os._exit(1)

    def finish(status: int) -> int:
        if not (result := inspector.result()).ok:
            return 1
        if inspector.left_calls_unchecked:
            result.notes.append("later calls of a graph were not checked; --calls N checks more")
        ending = f"the script ended with status {status}. Until then, " if status else ""
        _say(f"{ending}{result}")
        return status or (0 if inspector.graphs else 2)

    own = crash_recorder.current(Path(arguments.note))
    inspector = Inspector(arguments.calls, own, not arguments.no_data, report)
    try:
        return run_script(arguments.script, arguments.is_module, arguments.args, inspector, finish)
    except Found:
        return 1
    except PolyfuseError as error:
        _say(str(error))
        return 2


def _report_death(ending: Ending, folder: Path, arguments: argparse.Namespace) -> None:
    if not ending.note:
        _say(f"the process died ({ending.cause}), but not in a kernel")
        return
    _say(f"the process died in {ending.note}\n  {ending.cause}")

    from polyfuse.core.bundles import bundle, crash_recorder

    held, output = folder / crash_recorder.HELD, Path(arguments.output)
    if not (held / bundle.MANIFEST).exists():
        _say(f"that was after call {arguments.calls} of its graph; for a bundle, raise --calls")
        return
    bundle.remove(output)
    output.mkdir(mode=0o700, exist_ok=True)
    for path in held.iterdir():
        path.replace(output / path.name)
    _say_saved(arguments)


def _say_saved(arguments: argparse.Namespace) -> None:
    from polyfuse.core.bundles.bundle import DATA_FILE

    has_data = Path(arguments.output, DATA_FILE).exists()
    privacy = ", which holds your data (--no-data leaves it out)" if has_data else ""
    command = f"polyfuse replay {shlex.quote(arguments.output)}"
    _say(f"saved a bundle{privacy}. To run it alone:\n  {command}")


def _say(text: str) -> None:
    print(f"polyfuse: {text}", file=sys.stderr, flush=True)
