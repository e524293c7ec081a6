"""Run a bundle again, alone.

The exit status suits `git bisect run`: 0 if it is right, 1 if it fails, 125 if it cannot run.
"""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from polyfuse.cli._child import is_crash, run_apart
from polyfuse.core.errors import PolyfuseError

if TYPE_CHECKING:
    from polyfuse.core.diagnose.replay import KernelReplay, Outcome

_CANNOT_RUN = 125


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", help="the bundle's folder")
    add("--target", help="run it on this target instead of its own")
    add("--show", metavar="NAME", action="append", help="print a value or a buffer of code.ir")
    changes = parser.add_mutually_exclusive_group().add_argument
    changes("--shrink", action="store_true", help="save a smaller failing kernel in BUNDLE/shrunk")
    changes("--source", metavar="FILE", action="append", help="build this, not what is generated")


def run(arguments: argparse.Namespace) -> int:
    status = run_apart(__name__, arguments)
    if is_crash(status):
        print(f"FAILS: the process died ({signal.strsignal(-status)})")
        return 1
    return status if status >= 0 else 128 - status


def work(arguments: argparse.Namespace) -> int:
    try:
        outcome = _replay(arguments)
    except (PolyfuseError, OSError, UnicodeError) as error:
        print(f"polyfuse: cannot replay: {error}", file=sys.stderr)
        return _CANNOT_RUN
    return int(outcome.failure is not None)


def _replay(arguments: argparse.Namespace) -> Outcome:
    import torch

    from polyfuse.core.diagnose import replay
    from polyfuse.core.ir.kernel import Kernel
    from polyfuse.core.runtime.bundle import load

    bundle = load(Path(arguments.bundle))
    torch.set_num_threads(min(bundle.facts["threads"], 1024))
    selected = replay.choose_target(bundle, arguments.target)
    print(f"was: {bundle.message}\nnow, on {selected.name} ({selected.status.detail}):", flush=True)
    if not isinstance(bundle.code, Kernel):
        if arguments.show or arguments.shrink or arguments.source:
            raise PolyfuseError("--show, --shrink and --source need the bundle of a kernel")
        return _printed(replay.run_program(bundle, selected))
    if arguments.source and arguments.show:
        raise PolyfuseError("--show changes the kernel, so it cannot be used with --source")
    texts = [Path(name).read_text(encoding="utf-8-sig") for name in arguments.source or ()]
    kernel = replay.KernelReplay(bundle, selected, texts)
    if not bundle.has_data:
        print("the bundle has no data: floats are random, and integers are 0", flush=True)
    outcome = _printed(kernel.run(kernel.case, timed=True))
    if outcome.kind not in ("build", "IR"):
        for name in arguments.show or ():
            _show(kernel, name)
    if arguments.shrink and outcome.failure is not None:
        folder = kernel.shrunk(outcome).save(Path(arguments.bundle, "shrunk"), bundle.has_data)
        print(f"shrunk to {folder}:\n{(folder / 'code.ir').read_text(encoding='utf-8')}")
    return outcome


def _printed(outcome: Outcome) -> Outcome:
    verdict = "PASSES" if outcome.failure is None else f"FAILS: {outcome.failure}"
    print("\n".join(filter(None, (verdict, outcome.measures))), flush=True)
    return outcome


def _show(kernel: KernelReplay, name: str) -> None:
    for found, expected in kernel.shown(name):
        print(f"{name}, of shape {list(found.shape)}, on the device:\n{found.cpu()}")
        print(f"{name}, by the reference:\n{expected.cpu()}", flush=True)
