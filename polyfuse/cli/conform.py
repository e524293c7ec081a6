"""Test a target with the conformance suite.

Exits with 0 if no case failed, 1 if one did, and 2 if the run could not be made or was cut short.
"""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path

from polyfuse.core.errors import PolyfuseError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--target", metavar="NAME", help="an installed target, or module:Class")
    task.add_argument("--compare", nargs=2, metavar="REPORT", help="list what has changed")
    task.add_argument("--merge", nargs="+", metavar="REPORT", help="join shards into --report")
    add = parser.add_argument
    add("--report", metavar="FOLDER", help="write JSON, JUnit XML and HTML here")
    add("--device", help="the torch device (default: the target's own, or cpu if it is emulated)")
    add("--waivers", metavar="FILE", help="known failures and their reasons, in TOML")
    add("--quick", action="store_true", help="run only a small part of each level")
    add("--case", action="append", metavar="PATTERN", help="run only these, as in 'ir/scan/*'")
    add("--shard", type=_shard, default=(1, 1), metavar="I/N", help="run the I-th of N parts")
    add("--resume", action="store_true", help="keep what has not failed in --report")
    add("--kernels", type=_count, default=200, metavar="N", help="random kernels (default: 200)")
    add("--graphs", type=_count, default=30, metavar="N", help="random graphs (default: 30)")
    add("--all-samples", action="store_true", help="every sample of an operator, not three")
    add("--speed", action="store_true", help="also time each family of kernels against a copy")
    add("--timeout", type=_count, default=300, metavar="SECONDS", help="for a case (default: 300)")
    add("-k", metavar="EXPRESSION", help="as in pytest: select by words in the name")
    add("-x", action="store_true", help="as in pytest: stop at the first failure")
    add("-n", type=_count, metavar="N", help="as in pytest-xdist: use N processes")
    add("-v", action="store_true", help="print each case's name")


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("polyfuse_conformance") is None:
        raise PolyfuseError(
            "the suite is a distribution of its own, polyfuse-conformance. To install it:\n"
            "  pip install ./conformance  # in a clone of Polyfuse"
        )
    from polyfuse_conformance import records, report, session

    if (arguments.merge or arguments.resume) and not arguments.report:
        raise PolyfuseError("--merge and --resume need --report FOLDER")
    if arguments.compare:
        lines, worse = report.compare(*map(report.Report.load, arguments.compare))
        print(*lines, sep="\n")
        return int(worse)
    if arguments.merge:
        whole = report.merged([report.Report.load(place) for place in arguments.merge])
        whole.save(Path(arguments.report))
        print(*whole.summary(), sep="\n")
        return int(bool(whole.failed))
    same = "target device quick shard kernels graphs all_samples timeout waivers report resume"
    given = {name: getattr(arguments, name) for name in (*same.split(), "speed")}
    for_pytest = ["-x"] * arguments.x + ["-vv"] * arguments.v
    for_pytest += [f"-k={arguments.k}"] if arguments.k else []
    for_pytest += [f"-n={arguments.n}", "--dist=loadgroup"] if arguments.n else []
    return session.conform(records.Settings(cases=tuple(arguments.case or ()), **given), for_pytest)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shard such as 2/8")
    return int(number), int(count)
