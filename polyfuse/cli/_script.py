"""The arguments of a command that runs a script."""

from __future__ import annotations

import argparse
from typing import Any


class _Script(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        namespace.script, *namespace.args = values[values[0] == "--" :]


def add_script(parser: argparse.ArgumentParser) -> None:
    """Add `script` and `args`, as one argument so that argparse keeps a `--` between them."""
    about = "the script, and its own arguments"
    parser.add_argument("script", nargs=argparse.PARSER, action=_Script, help=about)
