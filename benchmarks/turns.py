"""Races whose workloads compile in parallel processes, and then take turns.

When one is ready, the others are suspended while it is checked and timed.
"""

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

sys.path.insert(0, str(Path(__file__).with_name("yardstick")))
import floors
import race
import workloads

import polyfuse

ROUNDS, ROUND_SECONDS = 7, 0.025
DRAIN_SECONDS = 0.1  # for the kernels that the others had already queued
LONGEST_TURN_SECONDS = 60
PROFILED_KERNELS = 16
# Contenders with `dynamic=True`, and as Polyfuse is once every size has changed.
DYNAMIC, CHANGED = "polyfuse:dynamic", "polyfuse:changed"


@dataclass(frozen=True)
class Job:
    """A workload of a file, whose shapes may be drawn from a seed. Eager is the first contender."""

    device: str
    kind: str
    name: str
    contenders: tuple[str, ...]
    file: Path | None = None
    seed: int | None = None

    def runners(self) -> list[race.Runner]:
        torch.compiler.reset()
        builder = suite(self.kind, self.file, self.seed)[self.name]
        return [runner_of(name, builder, self.device) for name in self.contenders]


@dataclass(frozen=True)
class Result:
    """For each contender, seconds (NaN if it is wrong) and MiB. Then the floor's two parts."""

    seconds: list[float]
    peaks: list[float]
    memory_seconds: float = 0
    flops: int = 0


def suite(kind: str, file: Path | None, seed: int | None = None) -> dict[str, workloads.Builder]:
    """The "kernels" or "models" of a file, or else the yardstick's."""
    own = getattr(workloads, kind.upper())
    if file is None:
        return own
    usual = [(table, dict(table)) for table in (workloads.KERNELS, workloads.MODELS)]
    own.clear()
    if seed is not None:
        os.environ["SWEEP_SEED"] = str(seed)
    if file.stem in sys.modules:
        importlib.reload(sys.modules[file.stem])
    else:
        race.register(file)
    found = dict(own)
    for table, entries in usual:
        table.clear()
        table.update(entries)
    return found


def runner_of(contender: str, builder: workloads.Builder, device: str) -> race.Runner:
    if contender not in (DYNAMIC, CHANGED):
        return race.Runner(contender, builder, device)
    runner, dynamic = race.Runner("eager", builder, device), contender == DYNAMIC or None
    for x in runner.work.inputs if contender == CHANGED else ():
        torch._dynamo.maybe_mark_dynamic(x, [*range(x.dim())])
    # With the static contender's very settings, it would be given that one's compiled code.
    options = {"dynamic": dynamic, "strict": True, "fullgraph": True}
    runner.program = polyfuse.compile(runner.work.program, **options)
    return runner


def compiled(job: Job) -> list[race.Runner]:
    with torch.device(job.device):  # Drawing a GPU's weights on the CPU takes longer than the race.
        runners = job.runners()
    for runner in runners[1:]:
        torch.cuda.empty_cache()  # The other workloads need the room while this one compiles.
        runner.first_call()
    return runners


def checked(runners: list[race.Runner]) -> list[bool]:
    """Whether each contender gives eager's results."""
    want = runners[0].outcome()
    return [
        True,
        *(race.agrees(r.outcome(), want, r.error_limit, r.work.train) for r in runners[1:]),
    ]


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


def take_turn(job: Job, profiles: bool, parent: Connection) -> Result:
    runners = compiled(job)
    # Other workloads skip masked blocks and parts of caches, which no floor here counts.
    has_floor = job.device == "cuda" and (job.file is None or job.seed is not None)
    size, flops = floors.work_of(job.name, runners[0]) if has_floor else (0, 0)
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()
    seconds = median_seconds(runners)
    peaks = [*map(peak_mebibytes, runners)] if job.device == "cuda" else []
    if profiles and job.device == "cuda":
        print(job.name, profile(runners[-1]), file=sys.stderr, flush=True)
    pairs = zip(seconds, checked(runners), strict=True)
    seconds = [taken if right else math.nan for taken, right in pairs]
    return Result(seconds, peaks, floors.memory_seconds(size, job.device), flops)


def serve(job: Job, profiles: bool, parent: Connection) -> None:
    """Do this job, and then each that the parent sends."""
    builders = "1" if job.kind == "kernels" else "4"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", builders)
    os.environ.setdefault("POLYFUSE_BUILD_JOBS", builders)
    try:
        while True:
            parent.send(take_turn(job, profiles, parent))
            job = parent.recv()
            gc.collect()
    except Exception:
        print(f"{job.name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)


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


def run(jobs: list[Job], at_once: int = 0, profiles: bool = False) -> Iterator[tuple[Job, Result]]:
    """Each job's result, as it comes. One that fails, perhaps for want of memory, is run again.

    By default, as many are under way at once as the GPU's memory allows, or as there are cores.
    """
    if not at_once and jobs[0].device == "cuda":
        at_once = max(torch.cuda.get_device_properties(0).total_memory // (7 << 30), 1)
    at_once = at_once or torch.get_num_threads()
    context, waiting, failed = multiprocessing.get_context("spawn"), list(jobs), set()
    running: dict[Any, tuple[Job, Any]] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            job, (ours, theirs) = waiting.pop(0), context.Pipe()
            running[ours] = job, context.Process(target=serve, args=(job, profiles, theirs))
            running[ours][1].start()
            theirs.close()
        child = wait(list(running))[0]
        (job, process), result = running.pop(child), None
        if receive(child) == "ready":
            with alone(process.pid):
                child.send("go")
                result = receive(child)
        # A process takes longer to start than a kernel does to race. A profiler slows it for good.
        if result and not profiles and waiting and job.kind == waiting[0].kind == "kernels":
            running[child] = waiting[0], process
            child.send(waiting.pop(0))
        else:
            with contextlib.suppress(psutil.NoSuchProcess):
                own = psutil.Process(process.pid)
                signal_all([*own.children(recursive=True), own], signal.SIGKILL)
        if result is None and job not in failed:
            failed.add(job)
            waiting.append(job)
        else:
            print(job.name, result, file=sys.stderr, flush=True)  # A long run may be cut short.
            count = len(job.contenders)
            yield job, result or Result([math.nan] * count, [0] * count)
