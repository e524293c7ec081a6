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
import itertools
import json
import lzma
import math
import multiprocessing
import pickle
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import polyfuse
from polyfuse.core.build.cache import key_of
from polyfuse.core.ir.parser import parse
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

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import shapes
import turns
from turns import race, workloads

LEADERS = 3  # of each kernel's schedules are the best expected, and the rest are drawn
STEPS, SOFTNESS = 500, 0.06  # The second blurs a choice, in the logarithm of a time.
INERTIA = 0.002  # It holds a rate that the measurements say little of near its last value.
SHORT = 20_000  # nanoseconds; a choice for a shorter kernel hardly matters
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


@functools.cache
def kernel_of(text: str) -> Kernel:
    (kernel,) = parse(text).steps
    return kernel


def kernels_of(build: workloads.Builder, gpu: Gpu) -> list[Kernel]:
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

    torch.compiler.reset()
    # A device is not equal to its name, so the workload takes the sizes that it has for a GPU.
    runner = race.Runner("eager", build, torch.device("cpu"))
    with registry.supplied("planner", Planner), tempfile.TemporaryDirectory() as cache:
        runner.program = polyfuse.compile(runner.work.program, target="planner", cache_dir=cache)
        runner.step()
    return found


def each_workload(seeds: range, others: bool) -> Iterator[tuple[str, int | None, object]]:
    if others:
        yield from [(x, None, b) for x, b in (workloads.KERNELS | workloads.MODELS).items()]
    for file, seed in itertools.product(shapes.FILES.values(), seeds):
        yield from [(x, seed, b) for x, b in turns.suite("kernels", file, seed).items()]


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


def contents(buffer) -> torch.Tensor:
    """Integers are mostly indices, and are spread over a range that most tables have.

    Floats may be counts of elements, which are never under 1.
    """
    length, dtype = buffer.span.hint, buffer.dtype.torch
    if dtype.is_floating_point:
        return (torch.rand(length, device="cuda") + 1).to(dtype)
    return torch.randint(2 if dtype.itemsize == 1 else 4096, (length,), device="cuda").to(dtype)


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
    given = {buffer.name: contents(buffer) for buffer in kernel.buffers}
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


class Measured:
    """Samples as tensors: the work and the time of each launch, and whose launch it is."""

    def __init__(self, samples: list[Sample], times: dict[str, float]) -> None:
        self.samples = samples
        plans = [(n, own) for n, sample in enumerate(samples) for own in sample.schedules]
        launches = [(at, samples[n].gpu, x) for at, (n, own) in enumerate(plans) for x in own]
        works = [work_in(built, gpu) for _, gpu, built in launches]
        self.work = {x: torch.tensor([work[x] for work in works]).double() for x in works[0]}
        self.times = torch.tensor([times[built.key] for *_, built in launches]).double()
        self.schedule = torch.tensor([at for at, *_ in launches])
        self.kernel = torch.tensor([n for n, _ in plans])

    def by_schedule(self, times: torch.Tensor) -> torch.Tensor:
        return times.new_zeros(len(self.kernel)).index_add(0, self.schedule, times)

    def by_kernel(self, values: torch.Tensor, how: str) -> torch.Tensor:
        found = values.new_zeros(len(self.samples))
        return found.scatter_reduce(0, self.kernel, values, how, include_self=False)

    def loss(self, trial: dict[str, torch.Tensor]) -> torch.Tensor:
        """The error of each time, and what a choice by the expected times would lose."""
        expected = costs.nanoseconds(self.work, trial)
        error = torch.nn.functional.smooth_l1_loss(expected.log(), self.times.log(), beta=0.1)
        expected, real = (self.by_schedule(x).log() for x in (expected, self.times))
        odds = (-(expected - self.by_kernel(expected, "amin")[self.kernel]) / SOFTNESS).exp()
        chosen = self.by_kernel(odds * real, "sum") / self.by_kernel(odds, "sum")
        best = self.by_kernel(real, "amin")
        return error + ((chosen - best) * best.exp() / (best.exp() + SHORT)).mean()

    def report(self, found: dict[str, float]) -> str:
        expected = costs.nanoseconds(self.work, found)
        error = (expected / self.times).log().abs().median().expm1()
        expected, real = self.by_schedule(expected), self.by_schedule(self.times)
        is_chosen = expected == self.by_kernel(expected, "amin")[self.kernel]
        lost = self.by_kernel(real * is_chosen, "amax") / self.by_kernel(real, "amin")
        return (
            f"{len(self.samples)} kernels, {len(real)} schedules: median error {error:.1%}; "
            f"the choice takes {lost.log().mean().exp():.3f} of the best in geomean, "
            f"at worst {lost.max():.2f}"
        )


def fitted(measured: Measured) -> dict[str, float]:
    logs = {name: torch.tensor(math.log(x), requires_grad=True) for name, x in rates.RATES.items()}
    optimiser = torch.optim.Adam(logs.values(), 0.04)
    for _ in range(STEPS):
        optimiser.zero_grad()
        moved = sum((x - math.log(rates.RATES[name])) ** 2 for name, x in logs.items())
        (measured.loss({name: x.exp() for name, x in logs.items()}) + INERTIA * moved).backward()
        optimiser.step()
    return {name: float(f"{x.exp():.3g}") for name, x in logs.items()}


def is_measured(sample: Sample, times: dict[str, float]) -> bool:
    return all(built.key in times for schedule in sample.schedules for built in schedule)


def fit(args: argparse.Namespace) -> None:
    lines = map(json.loads, (args.times or args.folder / "times.jsonl").open())
    times = {key: time for line in lines for key, time in line.get("times", {}).items()}
    samples = [x for x in each_sample(args.folder) if is_measured(x, times)]
    seen, unseen = (
        Measured([x for x in samples if (x.seed in args.unseen) == kept], times) for kept in (0, 1)
    )
    found, file = fitted(seen), Path(rates.__file__)
    print(f"fitted on {seen.report(found)}\nunseen: {unseen.report(found)}")
    entries = "".join(f'    "{name}": {rate},\n' for name, rate in found.items())
    file.write_text(f'"""{rates.__doc__}"""\n\nRATES = {{\n{entries}}}\n')


def seeds(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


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
