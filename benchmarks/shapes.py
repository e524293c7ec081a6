"""Race on shapes that are drawn from seeds, with static sizes and with `dynamic=True`.

    python benchmarks/shapes.py sweep families --device cuda

`sweep` is the yardstick's, and `families` are more from real models. With the default seeds, on
which nothing was fitted or tuned, the tables go into docs/performance.md.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import tables
import torch
import turns

HERE = Path(__file__).parent
FILES = {"sweep": HERE / "yardstick" / "sweep.py", "families": HERE / "families.py"}
SEEDS = {"cuda": range(300, 305), "cpu": range(600, 605)}


def table(rows: list[tuple[str, list[float]]], hardware: str) -> str:
    """A row has a workload's name, and each contender's seconds."""
    families = defaultdict(list)
    for name, (eager, inductor, static, dynamic) in rows:
        better = min(eager, inductor)  # Inductor does not count where it is wrong.
        families[re.sub(r"(_\d+)+$", "", name)].append((better / static, dynamic / static, name))

    def figures(raced: list[tuple[float, float, str]]) -> tuple[float, float, str, float]:
        leads, dynamic, _ = zip(*raced, strict=True)
        worst, _, name = min(raced)
        return geometric_mean(leads), worst, name, geometric_mean(dynamic)

    lead, worst, _, dynamic = figures([x for raced in families.values() for x in raced])
    lines = [
        f"{len(rows)} kernels, over the better of eager and Inductor: geomean **{lead:.2f}x**, "
        f"worst {worst:.2f}x. With `dynamic=True` they take {dynamic:.2f} times as long. "
        f"{hardware}.",
        "",
        "| Family | Geomean | Worst | Its sizes | Time with `dynamic=True` |",
        "|---|---:|---:|---|---:|",
    ]
    for family, raced in sorted(families.items()):
        lead, worst, name, dynamic = figures(raced)
        sizes = name.removeprefix(f"{family}_").replace("_", ", ")
        cells = tables.ratio(lead), tables.ratio(worst), sizes, f"{dynamic:.2f}"
        lines.append(f"| {family} | {' | '.join(cells)} |")
    return "\n".join([*lines, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", choices=FILES)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--only", default="", help="families, separated by commas")
    parser.add_argument(
        "--changed", action="store_true", help="time dynamic sizes as if all of them had changed"
    )
    parser.add_argument("--save", type=Path, help="write JSON here, and not docs/performance.md")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    contenders = *tables.contenders(""), turns.CHANGED if args.changed else turns.DYNAMIC
    jobs = [
        turns.Job(args.device, "kernels", name, contenders, FILES[suite], seed)
        for suite in args.suites
        for seed in args.seeds or SEEDS[args.device]
        for name in turns.suite("kernels", FILES[suite], seed)
        if name.startswith((*args.only.split(","),))
    ]
    if not jobs:
        parser.error(f"no family is called {args.only}")
    found = dict(turns.run(jobs))
    suites = {
        suite: [(job.name, found[job].seconds) for job in jobs if job.file == FILES[suite]]
        for suite in args.suites
    }
    if args.save:
        args.save.write_text(json.dumps(suites))
    if wrong := [x.name for x in jobs if not all(time > 0 for time in found[x].seconds[2:])]:
        print("Polyfuse failed or was wrong on", ", ".join(wrong))
        return 1
    for suite, rows in filter(lambda item: item[1], suites.items()):
        print(text := table(rows, tables.hardware(args.device)))
        if not (args.seeds or args.save or args.only or args.changed):
            tables.replace_block(f"{args.device} {suite}", text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
