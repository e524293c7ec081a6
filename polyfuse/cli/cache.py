"""Show or empty the cache of built kernels."""

from __future__ import annotations

import argparse

from polyfuse.core.build.cache import Cache
from polyfuse.core.errors import PolyfuseError
from polyfuse.core.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=("info", "clear"),
        help="`info` gives its folder and size, and `clear` empties it",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        cache = Cache(Options.resolve().cache_dir)
    except ValueError as error:
        raise PolyfuseError(str(error)) from None
    usage = cache.usage()
    if arguments.action == "info":
        print(f"folder:  {cache.folder}")
        print(f"entries: {usage.entries}")
        print(f"size:    {usage.bytes / 2**20:.1f} MiB of at most {cache.limit >> 20} MiB")
        return 0
    problem = cache.clear() or "another process is adding them"
    if left := cache.usage().entries:
        raise PolyfuseError(f"{left} entries in {cache.folder} could not be removed: {problem}")
    print(f"removed {usage.entries} entries ({usage.bytes / 2**20:.1f} MiB) from {cache.folder}")
    return 0
