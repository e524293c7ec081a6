"""Run a bundle again, alone.

The exit status suits `git bisect run`: 0 if it is right, 1 if it fails, 125 if it cannot run.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from polyfuse.cli._child import add_timeout, run_apart
from polyfuse.core.errors import PolyfuseError

if TYPE_CHECKING:
    from polyfuse.core.diagnose.replay.runner import KernelReplay, Outcome

_CANNOT_RUN = 125


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", help="the bundle's folder")
    add("--target", help="run it on this target instead of its own")
    add("--show", metavar="NAME", action="append", help="print a value or a buffer of code.ir")
    add_timeout(parser)
    changes = parser.add_mutually_exclusive_group().add_argument
    changes("--shrink", action="store_true", help="save a smaller failing kernel in BUNDLE/shrunk")
    changes("--source", metavar="FILE", action="append", help="build this, not what is generated")


def run(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="polyfuse-replay-") as folder:
        deaths = 0
        # Shrinking restarts after each crash of the child, and does not launch that kernel again.
        while (ending := run_apart(__name__, arguments, Path(folder))).cause and ending.note:
            if not deaths:
                print(f"FAILS: the process died ({ending.cause})", flush=True)
            if not arguments.shrink:
                return 1
            deaths += 1
            Path(folder, f"crashed-{deaths}.ir").write_text(ending.note, encoding="utf-8")
    if ending.cause:
        print(f"polyfuse: cannot replay: the process died ({ending.cause})", file=sys.stderr)
        return _CANNOT_RUN
    return ending.status


def work(arguments: argparse.Namespace) -> int:
    try:
        return int(_replay(arguments).failure is not None)
    except (PolyfuseError, OSError, UnicodeError) as error:
        print(f"polyfuse: cannot replay: {error}", file=sys.stderr)
    except Exception:  # Python's own status, 1, would blame the commit under test.
        traceback.print_exc()
    return _CANNOT_RUN


def _replay(arguments: argparse.Namespace) -> Outcome:
    import torch

    from polyfuse.core.bundles.bundle import IR_FILE, SHRUNK, load
    from polyfuse.core.bundles.crash_recorder import CrashRecorder
    from polyfuse.core.diagnose.replay import runner
    from polyfuse.core.ir.kernel import Kernel

    bundle, recorder = load(Path(arguments.bundle)), CrashRecorder(Path(arguments.note))
    crashed = {path.read_text(encoding="utf-8") for path in recorder.note.parent.glob("crashed-*")}
    torch.set_num_threads(min(bundle.facts["threads"], 1024))
    selected = runner.choose_target(bundle, arguments.target)
    if not crashed:
        print(f"was: {bundle.message}")
        how = f"{selected.status.availability.value}: {selected.status.detail}"
        print(f"now, on {selected.name} ({how}):", flush=True)
    if not isinstance(bundle.code, Kernel):
        if arguments.show or arguments.shrink or arguments.source:
            raise PolyfuseError("--show, --shrink and --source need the bundle of a kernel")
        return _printed(runner.run_program(bundle, selected, recorder))
    if arguments.source and arguments.show:
        raise PolyfuseError("--show changes the kernel, so it cannot be used with --source")
    files = [Path(name).read_bytes() for name in arguments.source or ()]
    kernel = runner.KernelReplay(bundle, selected, files, recorder, crashed)
    if not (bundle.has_data or crashed):
        print("the bundle has no data: floats are random, and integers are 0", flush=True)
    outcome = kernel.run(kernel.case, timed=not crashed)
    if not crashed and _printed(outcome).kind not in ("build", "IR"):
        for name in arguments.show or ():
            _show(kernel, name)
    if arguments.shrink and outcome.failure is not None:
        folder = kernel.shrunk(outcome).save(Path(arguments.bundle, SHRUNK), bundle.has_data)
        print(f"shrunk to {folder}:\n{(folder / IR_FILE).read_text(encoding='utf-8')}")
    return outcome


def _printed(outcome: Outcome) -> Outcome:
    verdict = "PASSES" if outcome.failure is None else f"FAILS: {outcome.failure}"
    print("\n".join(filter(None, (verdict, outcome.measures))), flush=True)
    return outcome


def _show(kernel: KernelReplay, name: str) -> None:
    for found, expected in kernel.shown(name):
        print(f"{name}, of shape {list(found.shape)}, on the device:\n{found.cpu()}")
        print(f"{name}, by the reference:\n{expected.cpu()}", flush=True)
