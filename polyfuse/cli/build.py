"""Make a C library of an exported model, which needs neither Python nor PyTorch.

It writes libNAME.so, NAME.h and NAME.weights.
"""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from pathlib import Path

from polyfuse.core.errors import PolyfuseError
from polyfuse.core.options import Options

# A C program links these by name, and would find ours first.
_SYSTEM_LIBRARIES = {"c", "m", "dl", "rt", "pthread", "gcc", "gcc_s"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a file from polyfuse.export")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument(
        "--name", help="the start of the files' and the functions' names (default: the file's)"
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="KIND",
        help="build for this kind of hardware alone, such as avx2; it may be repeated",
    )
    parser.add_argument("--target", help="the target that writes it (default: that of the CPU)")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name or re.sub(r"\W+", "_", arguments.file.stem, flags=re.ASCII)
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise PolyfuseError(f"{name!r} cannot start the name of a C function; choose a --name")
    if name in _SYSTEM_LIBRARIES:
        raise PolyfuseError(f"lib{name}.so would hide the system's own; choose a --name")
    try:
        options = Options.resolve()
    except ValueError as error:
        raise PolyfuseError(str(error)) from None

    from polyfuse.core.build import progress
    from polyfuse.core.c_library.building import build

    options = replace(options, target=arguments.target)
    try:
        with progress.doing("building"):
            files = build(arguments.file, arguments.output, name, arguments.only, options)
    except OSError as error:
        raise PolyfuseError(str(error)) from None
    for file in files:
        print(f"{file}  {file.stat().st_size:,} bytes")
    return 0
