"""The arguments of a command that runs a script or a module."""

from __future__ import annotations

import argparse
import os
from typing import Any

from polyfuse.core.errors import PolyfuseError


class _Script(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        namespace.script, *namespace.args = values[values[0] == "--" :]


def add_script(parser: argparse.ArgumentParser) -> None:
    """Add `script` and `args`, as one argument so that argparse keeps a `--` between them."""
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    about = "the script or the module, and its own arguments"
    parser.add_argument("script", nargs=argparse.PARSER, action=_Script, help=about)


def require_script(arguments: argparse.Namespace) -> None:
    """Call this before importing torch, which takes seconds."""
    if not arguments.is_module and not os.path.exists(arguments.script):
        raise PolyfuseError(f"there is no script {arguments.script}")
