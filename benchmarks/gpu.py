"""Race Polyfuse against Inductor on a GPU, as `yardstick/race.py` does, but compile in parallel.

    python benchmarks/gpu.py kernels models models:reduce-overhead
    python benchmarks/gpu.py kernels --workloads benchmarks/yardstick/heavy.py

A suite may be followed by `:MODE`.
"""

import argparse
import json
import sys
from pathlib import Path

import tables
import torch
import turns
from turns import floors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", help="kernels or models, with :MODE if wanted")
    parser.add_argument("--only", help="workload names, separated by commas")
    parser.add_argument(
        "--jobs", type=int, help="workloads on the GPU at once (default: by memory)"
    )
    parser.add_argument("--workloads", type=Path, help="a file of workloads to run instead")
    parser.add_argument("--profile", action="store_true", help="list Polyfuse's slowest kernels")
    parser.add_argument("--save", type=Path, help="write JSON here, and not docs/performance.md")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if any(suite.partition(":")[0] not in ("kernels", "models") for suite in args.suites):
        parser.error("a suite is `kernels` or `models`")
    jobs = {
        (suite, name): turns.Job("cuda", kind, name, (*tables.contenders(mode),), args.workloads)
        for suite in args.suites
        for kind, _, mode in [suite.partition(":")]
        for name in turns.suite(kind, args.workloads)
        if not args.only or name in args.only.split(",")
    }
    if not jobs:
        parser.error(f"no workload is called {args.only}")
    # The slowest to compile are listed last.
    found = dict(turns.run([*jobs.values()][::-1], args.jobs, args.profile))
    suites = {suite: {} for suite in args.suites}
    for (suite, name), job in jobs.items():
        suites[suite][name] = [*found[job].seconds, found[job].memory_seconds, found[job].flops]
    results = {"device": "cuda", "hardware": tables.hardware("cuda")}
    results |= {"flop_rate": floors.flop_rate("cuda"), "suites": suites}
    if args.save:
        args.save.write_text(json.dumps(results, indent=1))
    for suite in suites:
        print(f"{suite}: {tables.table(results, suite)}")
    print("| MiB at the peak | Eager | Inductor | Polyfuse |\n|---|---:|---:|---:|")
    for (suite, name), job in jobs.items():
        if ":" not in suite:
            print(f"| {name} |", *(f"{peak:,.0f} |" for peak in found[job].peaks))
    if not (args.save or args.only or args.workloads):
        tables.publish(results)
    return 0 if all(result.seconds[2] > 0 for result in found.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
