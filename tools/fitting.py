"""What fitting any GPU's cost model takes: workloads, inputs, and the search for its rates."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import torch

from polyfuse.core.ir.parser import parse
from polyfuse.sdk import Buffer, Kernel

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import shapes
import turns
from turns import race, workloads

STEPS, SOFTNESS = 500, 0.06  # The second blurs a choice, in the logarithm of a time.
INERTIA = 0.002  # It holds a rate that the measurements say little of near its last value.
SHORT = 20_000  # nanoseconds; a choice for a shorter kernel hardly matters

Timed = tuple[Mapping[str, float], float]  # a launch's work, and its nanoseconds


@functools.cache
def kernel_of(text: str) -> Kernel:
    (kernel,) = parse(text).steps
    return kernel


def seeds(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def each_workload(seeds: range, others: bool) -> Iterator[tuple[str, int | None, object]]:
    if others:
        yield from [(x, None, b) for x, b in (workloads.KERNELS | workloads.MODELS).items()]
    for file, seed in itertools.product(shapes.FILES.values(), seeds):
        yield from [(x, seed, b) for x, b in turns.suite("kernels", file, seed).items()]


def run_once(build: workloads.Builder, device: object, compiler: Callable) -> None:
    torch.compiler.reset()
    runner = race.Runner("eager", build, device)
    runner.program = compiler(runner.work.program)
    runner.step()


def contents(buffer: Buffer, device: object) -> torch.Tensor:
    """Integers are mostly indices, and are spread over a range that most tables have.

    Floats may be counts of elements, which are never under 1.
    """
    length, dtype = buffer.span.hint, buffer.dtype.torch
    if dtype.is_floating_point:
        return (torch.rand(length, device=device) + 1).to(dtype)
    return torch.randint(2 if dtype.itemsize == 1 else 4096, (length,), device=device).to(dtype)


class Measured:
    """The launches of each schedule of each kernel, as tensors.

    `model` gives the nanoseconds that some work is expected to take at some rates.
    """

    def __init__(self, kernels: Sequence[Sequence[Sequence[Timed]]], model: Callable) -> None:
        self.kernels, self.model = kernels, model
        plans = [(n, own) for n, schedules in enumerate(kernels) for own in schedules]
        launches = [(at, *x) for at, (_, own) in enumerate(plans) for x in own]
        places, works, times = zip(*launches, strict=True)
        self.work = {x: torch.tensor([work[x] for work in works]).double() for x in works[0]}
        self.times = torch.tensor(times).double()
        self.schedule = torch.tensor(places)
        self.kernel = torch.tensor([n for n, _ in plans])

    def by_schedule(self, times: torch.Tensor) -> torch.Tensor:
        return times.new_zeros(len(self.kernel)).index_add(0, self.schedule, times)

    def by_kernel(self, values: torch.Tensor, how: str) -> torch.Tensor:
        found = values.new_zeros(len(self.kernels))
        return found.scatter_reduce(0, self.kernel, values, how, include_self=False)

    def loss(self, trial: dict[str, torch.Tensor]) -> torch.Tensor:
        """The error of each time, and what a choice by the expected times would lose."""
        expected = self.model(self.work, trial)
        error = torch.nn.functional.smooth_l1_loss(expected.log(), self.times.log(), beta=0.1)
        expected, real = (self.by_schedule(x).log() for x in (expected, self.times))
        odds = (-(expected - self.by_kernel(expected, "amin")[self.kernel]) / SOFTNESS).exp()
        chosen = self.by_kernel(odds * real, "sum") / self.by_kernel(odds, "sum")
        best = self.by_kernel(real, "amin")
        return error + ((chosen - best) * best.exp() / (best.exp() + SHORT)).mean()

    def report(self, found: dict[str, float]) -> str:
        expected = self.model(self.work, found)
        error = (expected / self.times).log().abs().median().expm1()
        expected, real = self.by_schedule(expected), self.by_schedule(self.times)
        is_chosen = expected == self.by_kernel(expected, "amin")[self.kernel]
        lost = self.by_kernel(real * is_chosen, "amax") / self.by_kernel(real, "amin")
        return (
            f"{len(self.kernels)} kernels, {len(real)} schedules: median error {error:.1%}; "
            f"the choice takes {lost.log().mean().exp():.3f} of the best in geomean, "
            f"at worst {lost.max():.2f}"
        )

    def fitted(self, last: Mapping[str, float]) -> dict[str, float]:
        logs = {name: torch.tensor(math.log(x), requires_grad=True) for name, x in last.items()}
        optimiser = torch.optim.Adam(logs.values(), 0.04)
        for _ in range(STEPS):
            optimiser.zero_grad()
            moved = sum((x - math.log(last[name])) ** 2 for name, x in logs.items())
            (self.loss({name: x.exp() for name, x in logs.items()}) + INERTIA * moved).backward()
            optimiser.step()
        return {name: float(f"{x.exp():.3g}") for name, x in logs.items()}


def refit(rates: ModuleType, seen: Measured, unseen: Measured) -> None:
    """Rewrite the file of a module that holds only `RATES`."""
    found = seen.fitted(rates.RATES)
    print(f"fitted on {seen.report(found)}\nunseen: {unseen.report(found)}")
    entries = "".join(f'    "{name}": {rate},\n' for name, rate in found.items())
    Path(rates.__file__).write_text(f'"""{rates.__doc__}"""\n\nRATES = {{\n{entries}}}\n')
