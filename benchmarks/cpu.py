"""Race on the CPU with `yardstick/race.py`, and put the tables in docs/performance.md.

    python benchmarks/cpu.py kernels models models:freezing

A suite may be followed by `:MODE`.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("yardstick")))
import floors
import race
import tables
import workloads


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", help="kernels or models, with :MODE if wanted")
    suites = parser.parse_args().suites
    if any(suite.partition(":")[0] not in ("kernels", "models") for suite in suites):
        parser.error("a suite is `kernels` or `models`")
    right, flop_rate = True, 0.0
    for suite in suites:
        kind, _, mode = suite.partition(":")
        rows = {}
        for name, builder in getattr(workloads, kind.upper()).items():
            times = list(race.race(builder, tables.contenders(mode), "cpu").values())
            size, flops = floors.work_of(name, race.Runner("eager", builder, "cpu"))
            # A shared machine's speed changes by the minute, so both are measured beside the race.
            rows[name] = [*times, floors.memory_seconds(size, "cpu"), flops]
            flop_rate = max(flop_rate, floors.flop_rate("cpu"))
            print(f"{name:24}", *(f"{seconds * 1e3:12.4f}" for seconds in times), flush=True)
            right &= times[2] > 0
        results = {"device": "cpu", "hardware": tables.hardware("cpu"), "flop_rate": flop_rate}
        results["suites"] = {suite: rows}
        print(tables.table(results, suite))
        tables.publish(results)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
