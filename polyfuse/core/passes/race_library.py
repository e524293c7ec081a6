"""Put a kernel in the place of a library's product, together with the work around it.

That kernel also does the pointwise work that follows, or the other products of the same operand.
Whether it is faster than the library is for a measurement to say.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.index import ZERO
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.products import convolution_rows, convolve, matrix_sum, plain_geometry
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.races import nest_race
from polyfuse.core.ir.scalar import Value, load
from polyfuse.core.passes.analysis.dataflow import Usage, numbers_used, with_role
from polyfuse.core.passes.fuse import fused
from polyfuse.core.passes.prove_bounds import unproved_dimensions
from polyfuse.core.passes.remove_dead import without_unused_stores
from polyfuse.core.target.interface import Capabilities

_MATRIX_PRODUCTS = ("aten.mm.out", "aten.addmm.out", "aten.bmm.out", "aten.baddbmm.out")
# A library multiplies perhaps a fifth faster. Past this many multiplications that decides, unless
# the sums are so short that a pass over the result costs more.
_MOST_MULTIPLICATIONS, _LONGEST_SUM = 1 << 32, 2304
_MOST_SIBLINGS, _SIBLINGS_REACH = 4, 8


@dataclass(frozen=True, eq=False)
class Offer:
    """`kernel` can do the work of `steps`, in the place of `anchor`, which is one of them."""

    steps: tuple[Step, ...]
    anchor: Step
    kernel: Kernel

    @property
    def results(self) -> list[Buffer]:
        """What the library allocates, and the program must if it takes the offer."""
        return [root for root in self.kernel.writes if root.role is Role.RESULT]


Judge = Callable[[Offer], bool]


def race_library(
    program: Program, capabilities: Capabilities, accepts: Judge | None = None
) -> Program:
    if accepts is None:
        return program
    offers = {offer.anchor: offer for offer in _Survey(program, capabilities).offers()}
    # In the program's order, the kernels that are tuned here are those that will be built.
    taken = [offers[step] for step in program.steps if step in offers and accepts(offers[step])]
    gone = {step for offer in taken for step in offer.steps}
    kernels = {offer.anchor: offer.kernel for offer in taken}
    steps = [kernels.get(s, s) for s in program.steps if s in kernels or s not in gone]
    results = [root for offer in taken for root in offer.results]
    return with_role(program.with_steps(steps), results, Role.TEMPORARY)


class _Survey:
    def __init__(self, program: Program, capabilities: Capabilities) -> None:
        self._program, self._capabilities, self._usage = program, capabilities, Usage(program)

    def offers(self) -> Iterator[Offer]:
        """No two of them have a step in common."""
        steps, followers = self._program.steps, set()
        alone: dict[int, Kernel] = {}
        for at, call in reversed(list(enumerate(steps))):
            if (kernel := _as_kernel(call, self._capabilities)) is None:
                continue
            offer = self._with_epilogue(at, kernel)
            if offer is not None and offer.anchor not in followers:
                followers.add(offer.anchor)
                # No sibling may start before this result, which may now come later.
                (out,) = kernel.writes
                bisect.insort(self._usage.writes[out], self._usage.touches[out][1])
                yield offer
            elif self._is_promising(kernel):
                alone[at] = kernel
        while alone:
            first = next(reversed(alone))
            group = [first, *self._siblings(first, alone)]
            kernels = [alone.pop(at) for at in group]
            kernel = Kernel(kernels[0].name, tuple([k.nests[0] for k in kernels]))
            yield Offer(tuple([steps[at] for at in group]), steps[first], kernel)

    def _is_promising(self, kernel: Kernel) -> bool:
        nest = kernel.nests[0]
        run = nest.stages[0].axes[-1].extent.hint * nest.matrices[0].dtype.itemsize
        is_small = nest.extent.hint * nest.stages[0].extent.hint <= _MOST_MULTIPLICATIONS
        return is_small or run < self._capabilities.matrix_alignment

    def _with_epilogue(self, at: int, kernel: Kernel) -> Offer | None:
        """The product waits for the first step that reads it, and joins that."""
        (out,), usage, steps = kernel.writes, self._usage, self._program.steps
        if usage.touches[out][0] != at or len(usage.touches[out]) < 2:
            return None
        later = usage.touches[out][1]
        after = steps[later]
        if not isinstance(after, Kernel) or len(after.nests) != 1 or after.checks:
            return None
        is_short = kernel.nests[0].stages[0].extent.hint <= _LONGEST_SUM
        if not (is_short or self._is_promising(kernel)) or self._is_disturbed(kernel, at, later):
            return None
        if isinstance(both := fused(kernel, after, self._capabilities), str):
            return None
        needed = set(after.writes)
        if len(usage.touches[out]) > 2 or out in self._program.returned:
            needed.add(out)
        return Offer((steps[at], after), after, without_unused_stores(both, needed))

    def _siblings(self, first: int, alone: dict[int, Kernel]) -> Sequence[int]:
        """Products soon after this one, of the same operand, that can as well start with it."""
        lead, found = alone[first], []
        for at in range(first + 1, first + 1 + _SIBLINGS_REACH):
            if (kernel := alone.get(at)) is None or self._is_disturbed(kernel, first - 1, at):
                continue
            left, own = (k.nests[0].matrices[0] for k in (lead, kernel))
            shares = left.buffer.root is own.buffer.root and left.address == own.address
            is_new = all(self._usage.touches[root][0] == at for root in kernel.writes)
            is_own = all(root.role is not Role.INPUT for root in kernel.writes)
            if shares and is_new and is_own and numbers_used(kernel) <= numbers_used(lead):
                found.append(at)
        return found[: min(_MOST_SIBLINGS, self._capabilities.max_nests) - 1]

    def _is_disturbed(self, kernel: Kernel, start: int, end: int) -> bool:
        """Whether a step between these two writes something that the kernel reads."""
        writes = (self._usage.writes[root] for root in kernel.reads)
        return any(bisect.bisect_right(at, start) < bisect.bisect_left(at, end) for at in writes)


def _as_kernel(call: Step, capabilities: Capabilities) -> Kernel | None:
    if not isinstance(call, Call):
        return None
    if call.op in _MATRIX_PRODUCTS:
        builder = _matrix_product(call)
    elif call.op == "aten.convolution.default":
        builder = _convolution(call)
    else:
        return None
    if builder is None or any(x.numel == 0 or x.device is not None for x in call.buffers):
        return None
    nest, dtypes = builder.finish(), {buffer.dtype for buffer in call.buffers}
    if len(dtypes) > 1 or not dtypes <= capabilities.tuned_products or len(nest.matrices) != 2:
        return None
    if any(map(unproved_dimensions, nest.accesses)) or nest_race(nest) is not None:
        return None
    kernel = Kernel(f"{call.writes[0].name}__product", (nest,))
    return kernel if set(kernel.reads).isdisjoint(kernel.writes) else None


def _matrix_product(call: Call) -> NestBuilder | None:
    (*bias, a, b), scales = call.args, dict(call.kwargs)
    out = scales.pop("out")
    if not a.dtype.is_float or not all(isinstance(x, (int, float)) for x in scales.values()):
        return None

    def scaled(value: Value, name: str) -> Value:
        return value if scales.get(name, 1) == 1 else value * float(scales[name])

    builder = NestBuilder(out.shape, call.origin)
    total = scaled(matrix_sum(builder, a, b), "alpha")
    for x in bias if scales.get("beta", 1) != 0 else ():
        places = zip(x.shape, builder.at[len(out.shape) - len(x.shape) :], strict=True)
        term = load(x, [ZERO if extent == 1 else at for extent, at in places])
        total += scaled(term.to(total.dtype), "beta")
    builder.store(out, builder.at, total.to(out.dtype))
    return builder


def _convolution(call: Call) -> NestBuilder | None:
    (x, weight, bias, *settings), (out,) = call.args, call.results
    geometry = plain_geometry(len(x.shape), settings)
    if not isinstance(out, Buffer) or not out.dtype.is_float or geometry is None:
        return None
    if bias is not None or out.strides[1] != 1:
        return None
    builder = NestBuilder(convolution_rows(out), call.origin)
    convolve(builder, x, weight, out, geometry)
    return builder
