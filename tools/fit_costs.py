"""Fit the CUDA target's cost model to a GPU, in three steps that share a folder.

    python tools/fit_costs.py build FOLDER --seeds 10-22 --others    # needs no GPU
    python tools/fit_costs.py measure FOLDER                         # on the GPU
    python tools/fit_costs.py fit FOLDER --unseen 19-22              # rewrites rates.py

`build` compiles many schedules of each kernel of the sweep, and with `--others` of the yardstick.
For another GPU than an H100, give it `--capability` and `--processors`. The folder holds pickles,
so use only one that you made.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import lzma
import multiprocessing
import pickle
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from fitting import Measured, contents, each_workload, kernel_of, refit, run_once, seeds

import polyfuse
from polyfuse.core.build.cache import key_of
from polyfuse.core.ir.printer import to_text
from polyfuse.core.passes.flatten import fingerprint
from polyfuse.core.plugins import registry
from polyfuse.sdk import Kernel, Launch, Source
from polyfuse.targets.cuda import builder, costs, emitter, rates, schedules
from polyfuse.targets.cuda.driver import Driver
from polyfuse.targets.cuda.geometry import Tiling
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.launches import LoadedKernel
from polyfuse.targets.cuda.target import CudaTarget
from polyfuse.targets.cuda.work import Tilings, work_of

LEADERS = 3  # of each kernel's schedules are the best expected, and the rest are drawn
BATCHES, LAUNCHES = 3, 3
WIDEST_GAP = 0.02  # between two schedules' results, as a share of their norm


@dataclass(frozen=True)
class Built:
    """A launch. Its kernel is IR text, and it takes these buffers: a name, a length and a type."""

    kernel: str
    buffers: list[tuple[str, int, torch.dtype]]
    settings: dict
    source: Source
    artifact: bytes = b""

    @property
    def key(self) -> str:
        return key_of(self.source.text, self.source.facts)


@dataclass(frozen=True)
class Sample:
    """One kernel of a workload, and some of its schedules."""

    workload: str
    seed: int | None
    kernel: str
    gpu: Gpu
    schedules: list[list[Built]]


def kernels_of(build: object, gpu: Gpu) -> list[Kernel]:
    """What a workload asks the target to schedule. Its tensors are on the CPU, and nothing runs."""
    found = []

    class Planner(CudaTarget):
        is_default = False

        def __init__(self, device):
            super().__init__(device)
            self._capabilities, self._processors = [gpu.capability], gpu.processors

        def schedules(self, kernel):
            found.extend([kernel] * (not kernel.nodes and len(kernel.nests) == 1))
            return super().schedules(kernel)

        def build(self, sources, workshop):
            return [b""] * len(sources)

        def load(self, source, artifact):
            return lambda *arguments: None

        def library(self, op, buffers):
            return (lambda *args, **kwargs: None) if op.endswith(".out") else None

    # A device is not equal to its name, so the workload takes the sizes that it has for a GPU.
    with registry.supplied("planner", Planner), tempfile.TemporaryDirectory() as cache:
        compiler = functools.partial(polyfuse.compile, target="planner", cache_dir=cache)
        run_once(build, torch.device("cpu"), compiler)
    return found


def chosen(kernel: Kernel, gpu: Gpu, count: int) -> list[list[Built]]:
    ranked = schedules.ranked(kernel, gpu, variety=3)
    count = count if schedules.estimate(kernel, gpu) > 1e-5 else count // 2
    others = ranked[LEADERS : len(ranked) * 2 // 3 + count]
    drawn = random.Random(0).sample(others, min(max(count - LEADERS, 0), len(others)))
    return [[launch_of(x, gpu) for x in schedule] for schedule in ranked[:LEADERS] + drawn]


def launch_of(launch: Launch, gpu: Gpu) -> Built:
    buffers = [(x.name, x.span.hint, x.dtype.torch) for x in launch.kernel.buffers]
    source = emitter.emit(launch, gpu.overlaps)
    return Built(to_text(launch.kernel), buffers, launch.settings, source)


def artifact(source: Source, capability: int) -> bytes:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return builder.build(source.name, source.text, dict(source.facts), [capability])


def build(args: argparse.Namespace) -> None:
    gpu, seen = Gpu(args.capability, args.processors), set()
    args.folder.mkdir(exist_ok=True)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(args.jobs, context) as pool:
        for name, seed, workload in each_workload(args.seeds, args.others):
            if (file := args.folder / f"{name}.{seed}.xz").exists():
                continue
            samples = []
            for kernel in kernels_of(workload, gpu):
                if fingerprint(kernel) not in seen:
                    seen.add(fingerprint(kernel))
                    own = chosen(kernel, gpu, args.schedules)
                    samples.append(Sample(name, seed, to_text(kernel), gpu, own))
            launches = {x.key: x for sample in samples for own in sample.schedules for x in own}
            jobs = {k: pool.submit(artifact, x.source, gpu.capability) for k, x in launches.items()}
            for own in (own for sample in samples for own in sample.schedules):
                own[:] = [replace(x, artifact=jobs[x.key].result()) for x in own]
            file.write_bytes(lzma.compress(pickle.dumps(samples), preset=1))
            print(name, len(launches), "launches", flush=True)


def each_sample(folder: Path) -> Iterator[Sample]:
    for file in sorted(folder.glob("*.xz")):
        yield from pickle.loads(lzma.decompress(file.read_bytes()))


def nanoseconds(launch, arguments: list) -> float:
    """Of one of several launches in a row, which are queued while the GPU is kept waiting."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(BATCHES + 1)]
    torch.cuda._sleep(800_000)
    launch(*arguments)
    for mark in marks[:-1]:
        mark.record()
        for _ in range(LAUNCHES):
            launch(*arguments)
    marks[-1].record()
    marks[-1].synchronize()
    return min(marks[n].elapsed_time(marks[n + 1]) for n in range(BATCHES)) / LAUNCHES * 1e6


def results(
    sample: Sample, driver: Driver, times: dict[str, float]
) -> Iterator[list[torch.Tensor]]:
    """Run each schedule once and give its floats, then add its launches to `times`."""
    kernel = kernel_of(sample.kernel)
    given = {buffer.name: contents(buffer, "cuda") for buffer in kernel.buffers}
    for schedule in sample.schedules:
        tensors, calls = given | {x.name: given[x.name].clone() for x in kernel.buffers}, {}
        for built in schedule:
            for name, length, dtype in (x for x in built.buffers if x[0] not in tensors):
                tensors[name] = torch.empty(length, dtype=dtype, device="cuda")
            arguments = [tensors[name].data_ptr() for name, *_ in built.buffers]
            arguments += [1] * (len(built.source.facts["types"]) - len(arguments))
            launch = LoadedKernel(driver, built.source, built.artifact)
            launch(*arguments)
            calls[built.key] = launch, arguments
        yield [tensors[name].float().nan_to_num(0, 0, 0) for name in given]
        times |= {key: nanoseconds(*call) for key, call in calls.items() if key not in times}


def measure(args: argparse.Namespace) -> None:
    """Schedules must agree with the first. Another run goes on after a kernel that crashed."""
    torch.zeros(1, device="cuda")
    driver, file = Driver(0), args.times or args.folder / "times.jsonl"
    begun = {json.loads(line).get("begun") for line in file.open()} if file.exists() else set()
    with file.open("a", buffering=1) as log:
        for sample in (x for x in each_sample(args.folder) if key_of(x.kernel) not in begun):
            print(json.dumps({"begun": key_of(sample.kernel)}), file=log)
            times, first = {}, None
            for number, got in enumerate(results(sample, driver, times)):
                first = first or got
                gaps = [
                    (g - w).norm() > WIDEST_GAP * w.norm() for g, w in zip(got, first, strict=True)
                ]
                if torch.stack(gaps).any():
                    print(
                        f"{sample.workload}: schedule {number} disagrees", sample.kernel, flush=True
                    )
            print(json.dumps({"times": times}), file=log)


def work_in(built: Built, gpu: Gpu) -> dict[str, float]:
    """The nests of a launch share the GPU, so their work adds up."""
    kernel, total = kernel_of(built.kernel), defaultdict(float)
    for nest, tiling in zip(kernel.nests, built.settings["nests"], strict=True):
        tilings = Tilings.of(nest, Tiling(**tiling), built.settings["warps"])
        work = work_of(nest, tilings, gpu, kernel.alignment, built.settings["vector"])
        for name, count in work.items():
            total[name] += float(count)
    return total | {"launches": 1}


def measured(samples: list[Sample], times: dict[str, float]) -> Measured:
    kernels = [
        [[(work_in(x, sample.gpu), times[x.key]) for x in own] for own in sample.schedules]
        for sample in samples
    ]
    return Measured(kernels, costs.nanoseconds)


def is_measured(sample: Sample, times: dict[str, float]) -> bool:
    return all(built.key in times for schedule in sample.schedules for built in schedule)


def fit(args: argparse.Namespace) -> None:
    lines = map(json.loads, (args.times or args.folder / "times.jsonl").open())
    times = {key: time for line in lines for key, time in line.get("times", {}).items()}
    samples = [x for x in each_sample(args.folder) if is_measured(x, times)]
    halves = ([x for x in samples if (x.seed in args.unseen) == kept] for kept in (0, 1))
    refit(rates, *(measured(half, times) for half in halves))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, steps = parser.add_argument, {step.__name__: step for step in (build, measure, fit)}
    add("step", choices=steps)
    add("folder", type=Path)
    add("--seeds", type=seeds, default=seeds("10-22"), help="of the sweep, as in 10-22")
    add("--others", action="store_true", help="also build the yardstick's kernels and models")
    add("--schedules", type=int, default=12, help="for each kernel")
    add("--capability", type=int, default=90)
    add("--processors", type=int, default=132)
    add("--jobs", type=int, help="builds at once (default: one for each core)")
    add("--times", type=Path, help="the measurements (default: times.jsonl in the folder)")
    add("--unseen", type=seeds, default=seeds("19-22"), help="seeds to test on, and not to fit")
    args = parser.parse_args()
    steps[args.step](args)


if __name__ == "__main__":
    main()
