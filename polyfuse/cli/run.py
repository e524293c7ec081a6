"""Run an unchanged program, with Polyfuse wherever it would use Inductor.

That holds in the processes that it starts too. The exit status is the program's.
"""

from __future__ import annotations

import argparse
import os
import sys
from importlib import metadata

from polyfuse.api.default import VARIABLE
from polyfuse.cli._script import add_script, require_script
from polyfuse.core.errors import PolyfuseError

_SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script(parser)


def run(arguments: argparse.Namespace) -> int:
    require_script(arguments)
    if os.environ.get(_SWITCH, "1") != "1":
        advice = "unset it, or call polyfuse.make_default() in the program"
        raise PolyfuseError(f"{_SWITCH} keeps torch from loading Polyfuse; {advice}")
    if not metadata.entry_points(group="torch.backends", name="polyfuse"):
        raise PolyfuseError("this install has no entry point for torch; install Polyfuse again")
    command = [sys.executable, "-m" if arguments.is_module else "--", arguments.script]
    os.execve(sys.executable, [*command, *arguments.args], {**os.environ, VARIABLE: "1"})
