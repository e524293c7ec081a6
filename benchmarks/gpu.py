"""Race Polyfuse against Inductor on a GPU, as `yardstick/race.py` does, but compile in parallel.

    python benchmarks/gpu.py kernels models models:reduce-overhead

Each workload has a process. All of them compile and warm up at once; when the last is ready they
are timed one at a time, while the others sleep. A suite may be followed by `:MODE`.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).with_name("yardstick")))
import race
import workloads

ROUNDS, ROUND_SECONDS, ERROR_LIMIT = 7, 0.05, 5e-2


def contenders(mode: str) -> list[str]:
    return ["eager", *(f"{name}:{mode}".rstrip(":") for name in ("inductor", "polyfuse"))]


def warmed_up(builder: workloads.Builder, mode: str) -> tuple[list[race.Runner], list[bool]]:
    """The contenders, and whether each gives eager's results."""
    with torch.device("cuda"):  # Drawing a model's weights on the CPU takes longer than the race.
        runners = [race.Runner(name, builder, "cuda") for name in contenders(mode)]
    want, right = runners[0].outcome(), [True]
    for runner in runners[1:]:
        torch.cuda.empty_cache()  # The other workloads need the room while this one compiles.
        runner.first_call()
        runner.seconds(3)
        right.append(race.agrees(runner.outcome(), want, ERROR_LIMIT, runner.work.train))
    return runners, right


def median_seconds(runners: list[race.Runner]) -> list[float]:
    calls = []
    for runner in runners:
        runner.seconds(3)
        calls.append(max(1, round(ROUND_SECONDS / runner.seconds(2))))
    rounds = [[r.seconds(n) for r, n in zip(runners, calls, strict=True)] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def serve(suite: str, name: str, parent: Connection) -> None:
    """Say when the workload is ready, wait for its turn, and send its times; NaN means wrong."""
    kind, _, mode = suite.partition(":")
    try:
        runners, right = warmed_up(getattr(workloads, kind.upper())[name], mode)
        torch.cuda.empty_cache()
        parent.send(None)
        parent.recv()
        parent.send(
            [t if ok else math.nan for t, ok in zip(median_seconds(runners), right, strict=True)]
        )
    except Exception:
        print(f"{suite} {name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)


def receive(child: Connection) -> list[float] | None:
    try:
        return child.recv()
    except EOFError:
        return [math.nan] * 3


def run(jobs: list[tuple[str, str]]) -> dict[tuple[str, str], list[float]]:
    context, children = multiprocessing.get_context("spawn"), {}
    for job in jobs:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(*job, theirs))
        process.start()
        theirs.close()
        children[job] = process, ours
    times = {job: receive(child) for job, (_, child) in children.items()}
    for job, (_, child) in children.items():
        if times[job] is None:
            child.send("go")
            times[job] = receive(child)
    for process, _ in children.values():
        process.join()
    return times


def report(suite: str, times: dict[str, list[float]]) -> bool:
    """Print a suite's table, and say whether Polyfuse was right on all of it."""
    print(f"\n{suite + ', ms a call':34}{'eager':>10}{'Inductor':>10}{'Polyfuse':>10}{'ratio':>8}")
    for name, row in times.items():
        cells = "".join(f"{t * 1e3:10.4f}" if t > 0 else f"{'FAILED':>10}" for t in row)
        print(f"{name:34}{cells}{row[1] / row[2]:8.2f}")
    if ratios := [row[1] / row[2] for row in times.values() if row[1] / row[2] > 0]:
        mean = statistics.geometric_mean(ratios)
        print(
            f"Inductor / Polyfuse over {len(ratios)}: geomean {mean:.3f}x, worst {min(ratios):.2f}x"
        )
    return all(row[2] > 0 for row in times.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", help="kernels or models, with :MODE if wanted")
    parser.add_argument("--only", help="workload names, separated by commas")
    parser.add_argument(
        "--jobs", type=int, help="workloads on the GPU at once (default: by memory)"
    )
    parser.add_argument("--save", type=Path, help="also write the seconds here, as JSON")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if any(suite.partition(":")[0] not in ("kernels", "models") for suite in args.suites):
        parser.error("a suite is `kernels` or `models`")
    jobs = [
        (suite, name)
        for suite in args.suites
        for name in getattr(workloads, suite.partition(":")[0].upper())
        if not args.only or name in args.only.split(",")
    ]
    if not jobs:
        parser.error(f"no workload is called {args.only}")
    gpu = torch.cuda.get_device_properties(0)
    at_once = max(args.jobs or gpu.total_memory // (7 << 30), 1)
    builders = str(max(2 * (os.cpu_count() or 1) // min(at_once, len(jobs)), 2))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", builders)
    os.environ.setdefault("POLYFUSE_BUILD_JOBS", builders)
    times = {}
    for start in range(0, len(jobs), at_once):
        times |= run(jobs[start : start + at_once])
    print(f"{gpu.name}, torch {torch.__version__}")
    tables = {
        s: {name: row for (suite, name), row in times.items() if suite == s} for s in args.suites
    }
    if args.save:
        args.save.write_text(json.dumps(tables, indent=1))
    outcomes = [report(suite, table) for suite, table in tables.items()]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
