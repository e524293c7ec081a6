"""The `polyfuse` command.

Each module here that is not private is a subcommand. Its docstring is its help, and it defines
`add_arguments(parser)` and `run(arguments) -> int`. It imports torch only inside `run`.
"""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib import metadata

from polyfuse.core.errors import PolyfuseError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="polyfuse", description="A compiler for PyTorch models.")
    parser.add_argument("--version", action="version", version=metadata.version("polyfuse"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            text = module.__doc__ or ""
            command = commands.add_parser(found.name, help=text.split("\n")[0], description=text)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except PolyfuseError as error:
        print(f"polyfuse: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
