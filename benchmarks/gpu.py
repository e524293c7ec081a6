"""Race Polyfuse against Inductor on a GPU, as `yardstick/race.py` does, but compile in parallel.

    python benchmarks/gpu.py kernels models models:reduce-overhead
    python benchmarks/gpu.py kernels --workloads benchmarks/yardstick/heavy.py

Each workload has a process, and several compile at once. When one is ready, the others are
suspended while it is checked and timed. A suite may be followed by `:MODE`.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

sys.path.insert(0, str(Path(__file__).with_name("yardstick")))
import floors
import race
import tables
import workloads

ROUNDS, ROUND_SECONDS, ERROR_LIMIT = 7, 0.05, 5e-2
DRAIN_SECONDS = 0.1  # for the kernels that the others had already queued
LONGEST_TURN_SECONDS = 60
PROFILED_KERNELS = 16

Job = tuple[str, str]


def compiled(builder: workloads.Builder, mode: str) -> list[race.Runner]:
    with torch.device("cuda"):  # Drawing a model's weights on the CPU takes longer than the race.
        runners = [race.Runner(name, builder, "cuda") for name in tables.contenders(mode)]
    for runner in runners[1:]:
        torch.cuda.empty_cache()  # The other workloads need the room while this one compiles.
        runner.first_call()
    return runners


def checked(runners: list[race.Runner]) -> list[bool]:
    """Whether each contender gives eager's results."""
    want = runners[0].outcome()
    return [True, *(race.agrees(r.outcome(), want, ERROR_LIMIT, r.work.train) for r in runners[1:])]


def median_seconds(runners: list[race.Runner]) -> list[float]:
    calls = []
    for runner in runners:
        runner.seconds(3)
        calls.append(max(1, round(ROUND_SECONDS / runner.seconds(2))))
    rounds = [[r.seconds(n) for r, n in zip(runners, calls, strict=True)] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def peak_mebibytes(runner: race.Runner) -> float:
    """The most that one step allocates. A recording's own pool is not counted."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    runner.step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def profile(runner: race.Runner) -> str:
    """The kernels that take most of one step's time on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        runner.seconds(1)
    kernels = [event for event in recorded.key_averages() if event.device_time_total]
    kernels.sort(key=lambda event: -event.device_time_total)
    lines = [f"{runner.contender}: {sum(k.device_time_total for k in kernels):.0f} us in kernels"]
    for kernel in kernels[:PROFILED_KERNELS]:
        lines.append(f"{kernel.device_time_total:9.1f} us {kernel.count:4} x {kernel.key[:70]}")
    return "\n".join(lines)


def use(file: Path | None) -> None:
    """Put a file's workloads in the place of the yardstick's."""
    if file is not None:
        workloads.KERNELS.clear()
        workloads.MODELS.clear()
        race.register(file)


def serve(suite: str, name: str, file: Path | None, profiles: bool, parent: Connection) -> None:
    """Say when the workload is ready, wait for its turn, and send its times, work and peaks.

    A time is NaN if the results are wrong.
    """
    kind, _, mode = suite.partition(":")
    builders = "1" if kind == "kernels" else "4"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", builders)
    os.environ.setdefault("POLYFUSE_BUILD_JOBS", builders)
    try:
        use(file)
        runners = compiled(getattr(workloads, kind.upper())[name], mode)
        # Other workloads skip masked blocks and parts of caches, which no floor here counts.
        size, flops = (0, 0) if file else floors.work_of(name, runners[0])
        work = floors.memory_seconds(size, "cuda"), flops
        torch.cuda.empty_cache()
        parent.send("ready")
        parent.recv()
        seconds, peaks = median_seconds(runners), [*map(peak_mebibytes, runners)]
        if profiles:
            print(suite, name, profile(runners[-1]), file=sys.stderr, flush=True)
        pairs = zip(seconds, checked(runners), strict=True)
        parent.send([*(taken if right else math.nan for taken, right in pairs), *work, *peaks])
    except Exception:
        print(f"{suite} {name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)


def receive(child: Connection) -> Any:
    try:
        return child.recv() if child.poll(LONGEST_TURN_SECONDS) else None
    except EOFError:
        return None


def signal_all(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def alone(pid: int) -> Iterator[None]:
    """Suspend all that this program has started, but for one process and its children."""
    chosen = psutil.Process(pid)
    spared = {chosen, *chosen.children(recursive=True)}
    others = [p for p in psutil.Process().children(recursive=True) if p not in spared]
    try:
        signal_all(others, signal.SIGSTOP)
        time.sleep(DRAIN_SECONDS)
        yield
    finally:
        signal_all(others, signal.SIGCONT)


def run(
    jobs: list[Job], file: Path | None, at_once: int, profiles: bool
) -> Iterator[tuple[Job, list[float]]]:
    """Each job's times, as they come. One that fails, perhaps for want of memory, is run again."""
    context, waiting, failed = multiprocessing.get_context("spawn"), list(jobs), set()
    running: dict[Any, tuple[Job, Any]] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            job, (ours, theirs) = waiting.pop(0), context.Pipe()
            running[ours] = job, context.Process(target=serve, args=(*job, file, profiles, theirs))
            running[ours][1].start()
            theirs.close()
        child = wait(list(running))[0]
        (job, process), times = running.pop(child), None
        if receive(child) == "ready":
            with alone(process.pid):
                child.send("go")
                times = receive(child)
        with contextlib.suppress(psutil.NoSuchProcess):
            own = psutil.Process(process.pid)
            signal_all([*own.children(recursive=True), own], signal.SIGKILL)
        if times is None and job not in failed:
            failed.add(job)
            waiting.append(job)
        else:
            print(*job, times, file=sys.stderr, flush=True)  # A long run may be cut short.
            yield job, times or [math.nan] * 3 + [0] * 5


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
    use(args.workloads)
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
    # The slowest to compile are listed last.
    times = dict(run(jobs[::-1], args.workloads, at_once, args.profile))
    suites = {
        s: {name: times[s, name][:5] for suite, name in jobs if suite == s} for s in args.suites
    }
    results = {"device": "cuda", "hardware": f"{gpu.name}, torch {torch.__version__}"}
    results |= {"flop_rate": floors.flop_rate("cuda"), "suites": suites}
    if args.save:
        args.save.write_text(json.dumps(results, indent=1))
    for suite in suites:
        print(f"{suite}: {tables.table(results, suite)}")
    print("| MiB at the peak | Eager | Inductor | Polyfuse |\n|---|---:|---:|---:|")
    for suite, name in (job for job in jobs if ":" not in job[0]):
        print(f"| {name} |", *(f"{peak:,.0f} |" for peak in times[suite, name][5:]))
    if not (args.save or args.only or args.workloads):
        tables.publish(results)
    return 0 if all(row[2] > 0 for row in times.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
