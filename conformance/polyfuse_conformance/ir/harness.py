"""Runs one kernel on the target, between guard bands, and compares it with the reference."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.build.builds import build_all
from polyfuse.core.build.emitting import emit
from polyfuse.core.errors import BuildError
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.kernel import Kernel, operands
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.verifier import verify_kernel
from polyfuse.core.passes.flatten import FlatKernel, flatten
from polyfuse.core.reference.interpreter import run_kernel
from polyfuse.core.target.interface import Launcher, Schedule, Source
from polyfuse.core.target.plain_loops import schedules_of
from polyfuse_conformance.bench import Bench, Case, Unsupported, Wrong
from polyfuse_conformance.ir import data

GUARD_BYTES = 1024
POISON = 0xA5
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in floats. With none, all bits must agree but for a NaN's.

    `ulps` are the result's own, `per_ln_unit` more for each factor of e that it is away from 1.
    """

    ulps: float = 0
    per_ln_unit: float = 0
    absolute: float = 0
    either_zero: bool = False


@dataclass(frozen=True, eq=False)
class KernelTest:
    """A kernel that is built once, and run with each of `calls` as its sizes and arguments."""

    text: str
    calls: Sequence[Mapping[str, Any]] = ({},)
    fillers: Mapping[str, data.Filler] = field(default_factory=dict)
    tolerance: Tolerance = Tolerance()
    # The variant that the core builds for odd addresses and huge sizes.
    general: bool = False
    every_schedule: bool = False
    # A field of Capabilities that must be true.
    needs: str | None = None
    # It tests the edges of a target's own tiles, and would take long in plain loops.
    is_for_own_code: bool = False

    def case(self, name: str, quick: bool = False) -> Case:
        return Case(f"ir/{name}", self.run, quick, self.sources)

    @cached_property
    def kernel(self) -> Kernel:
        (kernel,) = parse(self.text).steps
        assert isinstance(kernel, Kernel)
        verify_kernel(kernel)
        return kernel

    def sources(self, bench: Bench) -> list[Source]:
        schedules = self._plan(bench)[1]
        return [source for schedule in schedules for source in emit(bench.target, schedule)]

    def run(self, bench: Bench) -> None:
        flat, schedules = self._plan(bench)
        for number, schedule in enumerate(schedules):
            launchers = _built(bench, schedule)
            for numbers in self.calls:
                try:
                    self._compare(bench, flat, list(zip(schedule, launchers, strict=True)), numbers)
                except Wrong as wrong:
                    facts = [f"{name} = {value}" for name, value in numbers.items()]
                    facts += [f"schedule {number}"] * (len(schedules) > 1)
                    where = f" ({', '.join(facts)})" if facts else ""
                    raise Wrong(f"{wrong}{where}\n\n{self.text}") from None

    def _plan(self, bench: Bench) -> tuple[FlatKernel, Sequence[Schedule]]:
        kernel, able = self.kernel, bench.capabilities
        used = [x.dtype for statement in kernel.statements() for x in operands(statement)]
        bench.require([*used, *(buffer.dtype for buffer in kernel.buffers)])
        local_bytes = sum(x.span.constant * x.dtype.itemsize for x in kernel.locals)
        if local_bytes > able.local_bytes or len(kernel.nests) > able.max_nests:
            raise Unsupported("the kernel exceeds the target's local_bytes or max_nests")
        if self.needs and not getattr(able, self.needs):
            raise Unsupported(f"the target does not claim {self.needs}")
        flat = flatten(kernel, able, not self.general)
        if self.is_for_own_code and not bench.target.generates(flat.kernel):
            raise Unsupported("the target has no code of its own for this node")
        schedules = schedules_of(bench.target, flat.kernel) if flat.kernel.nests else []
        return flat, schedules if self.every_schedule else schedules[:1]

    def _compare(
        self, bench: Bench, flat: FlatKernel, launches: list[Any], numbers: Mapping[str, Any]
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        roots = dict.fromkeys(buffer.root for buffer in self.kernel.buffers)
        before = {root: self._contents(root, numbers, generator) for root in roots}
        # As bytes, because copying a bool would turn its poison into True.
        wanted = {r: x.view(torch.uint8).clone().view(x.dtype) for r, x in before.items()}
        run_kernel(self.kernel, wanted, numbers, wide=self.tolerance.ulps > 0)
        guarded = {root: _Guarded(bench, x, self.general) for root, x in before.items()}
        for launch, launcher in launches:
            parameters: list[Any] = []
            for buffer in launch.kernel.buffers:
                if (root := flat.roots.get(buffer, buffer)) not in guarded:
                    guarded[root] = _Guarded(bench, _poisoned(root, numbers), False)
                tensor = guarded[root].inside.view(buffer.dtype.torch)
                parameters.append(
                    tensor.data_ptr() if bench.capabilities.takes_addresses else tensor
                )
            named = (*launch.kernel.sizes, *launch.kernel.arguments)
            launcher(*parameters, *(numbers[item.name] for item in named))
        bench.target.synchronize()
        for root, memory in guarded.items():
            memory.check_guards(root.name)
        for root, want in wanted.items():
            got = guarded[root].inside.cpu().view(root.dtype.torch)
            if (at := first_difference(got, want, self.tolerance)) is not None:
                alike = [(b, x) for b, x in before.items() if b.role is Role.INPUT]
                given = [f"{b.name}[{at}] = {x[at].item()}" for b, x in alike if len(x) == len(got)]
                unwritten = set(got[at : at + 1].view(torch.uint8).tolist()) == {POISON}
                raise Wrong(
                    f"element {at} of {root.name} is {got[at].item()}"
                    f"{' (never written)' * unwritten}, and should be {want[at].item()}"
                    + "".join(f"; {fact}" for fact in given)
                )

    def _contents(self, root: Buffer, numbers: Any, generator: torch.Generator) -> Tensor:
        if root.role is not Role.INPUT:
            return _poisoned(root, numbers)
        filler = self.fillers.get(root.name, data.spread)
        elements = _poisoned(root, numbers)
        return elements.copy_(filler(root.dtype, len(elements), generator))


def _built(bench: Bench, schedule: Schedule) -> list[Launcher]:
    sources, launchers = emit(bench.target, schedule), []
    for built in build_all(bench.selected, sources, bench.options):
        if isinstance(built, BuildError):
            raise Wrong(f"the build failed: {built}")
        launchers.append(built)
    return launchers


def _poisoned(buffer: Buffer, numbers: Any) -> Tensor:
    elements = torch.empty(buffer.span.evaluate(numbers), dtype=buffer.dtype.torch)
    elements.view(torch.uint8).fill_(POISON)
    return elements


class _Guarded:
    """A copy of some elements on the device, with poison on both sides."""

    def __init__(self, bench: Bench, contents: Tensor, misaligned: bool) -> None:
        size = contents.element_size()
        length, alignment = contents.numel() * size, max(bench.capabilities.alignment, 8)
        room = -(-(2 * GUARD_BYTES + 2 * alignment + length) // 8) * 8
        self.whole = bench.target.allocator()((room,), (1,), torch.uint8).fill_(POISON)
        self.start = GUARD_BYTES + -(self.whole.data_ptr() + GUARD_BYTES) % alignment
        self.start += size * misaligned
        self.inside = self.whole[self.start : self.start + length]
        if length:
            self.inside.copy_(contents.view(torch.uint8))

    def check_guards(self, name: str) -> None:
        whole = self.whole.cpu()
        if (whole[: self.start] != POISON).any():
            raise Wrong(f"memory before the start of {name} was written")
        if (whole[self.start + len(self.inside) :] != POISON).any():
            raise Wrong(f"memory past the end of {name} was written")


def first_difference(got: Tensor, want: Tensor, tolerance: Tolerance) -> int | None:
    bits = _SIGNED[want.element_size()]
    same = got.view(bits) == want.view(bits)
    if want.is_floating_point():
        same |= got.isnan() & want.isnan()
        if tolerance.either_zero:
            same |= got == want
        if tolerance.ulps or tolerance.absolute:
            same |= _within(got.double(), want.double(), torch.finfo(want.dtype), tolerance)
    return None if same.all() else int((~same).nonzero()[0])


def _within(got: Tensor, want: Tensor, info: torch.finfo, tolerance: Tolerance) -> Tensor:
    size = want.abs().clamp(info.tiny, info.max)
    ulp = torch.exp2(size.log2().floor().clamp(max=math.frexp(info.max)[1] - 1)) * info.eps
    allowed = ulp * (tolerance.ulps + tolerance.per_ln_unit * size.log().abs()) + tolerance.absolute
    zeros_differ = (got == 0) & (want == 0) & (not tolerance.either_zero)
    # Infinity is as good as the float just past the largest.
    error = got.clamp(-info.max, info.max) - want.clamp(-info.max, info.max)
    return (error.abs() <= allowed) & ~zeros_differ


def kernel_text(inputs: str, outputs: str, body: str) -> str:
    """A kernel, given its body with any common indentation."""
    lines = [line for line in body.splitlines() if line.strip()]
    margin = min(len(line) - len(line.lstrip()) for line in lines)
    header = f"kernel tested({inputs}){f' -> ({outputs})' if outputs else ''}:"
    return "\n".join([header, *(f"  {line[margin:]}" for line in lines)])
