"""Run a script, and write a page about all that it compiles.

Calls of polyfuse.compile are watched, and so are calls of torch.compile that would use Polyfuse or
Inductor. The exit status is the script's.
"""

from __future__ import annotations

import argparse
import os
import sys

from polyfuse.cli._script import add_script, require_script
from polyfuse.core.errors import PolyfuseError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        default="polyfuse-report.html",
        help="the page to write (default: %(default)s)",
    )
    add_script(parser)


def run(arguments: argparse.Namespace) -> int:
    require_script(arguments)
    output = os.path.abspath(arguments.output)
    if os.path.isdir(output) or not os.access(os.path.dirname(output), os.W_OK):
        raise PolyfuseError(f"cannot write the page to {output}")
    if os.path.realpath(output) == os.path.realpath(arguments.script):
        raise PolyfuseError(f"the page would replace the script {output}; choose another with -o")

    from polyfuse.api.scripts import run_script
    from polyfuse.core.diagnose.explain.collector import Collector

    def finish(status: int) -> int:
        report = collector.report()
        report.save(output)
        print(f"polyfuse: {report.headlines()}\n\npolyfuse: wrote {output}", file=sys.stderr)
        return status

    collector = Collector(timed=True)
    return run_script(arguments.script, arguments.is_module, arguments.args, collector, finish)
