"""Judging one kernel on one set of inputs, against the reference in float64.

An element is wrong if rounding cannot explain it: it is neither within a few units in the last
place of the reference, nor among the results that inputs a few such units away would give. The
second test allows for cancellation, and for comparisons that rounding can tip either way.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from polyfuse.core.diagnose import probes
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import ACCUMULATIONS, Store
from polyfuse.core.ir.scalar import Op, Origin
from polyfuse.core.runtime.cases import Case, Tensors, bits
from polyfuse.core.target.interface import Launcher, Target

_LAUNCHES = 3
_NUDGES = 8
_UNITS, _HALF_UNITS = 64, 2  # of error, for a result of single or double precision and of half
_MOST_AMPLIFIED = 1e-3


@dataclass(frozen=True)
class Departure:
    """What a kernel did wrong, and the operator that the wrong store came from."""

    message: str
    origin: Origin | None = None


class Trial:
    def __init__(self, case: Case, target: Target) -> None:
        """Raises `WildAccess` if the IR itself reaches outside a buffer."""
        self.case, self._target = case, target
        self.expected = case.interpreted(wide=True)
        self.outputs: Tensors = {}

    def judge(self, launch: Launcher) -> Departure | None:
        for _ in range(_LAUNCHES):
            outputs, stray = self.case.launched(launch, self._target)
            earlier, self.outputs = self.outputs, outputs
            if stray is not None:
                return Departure(stray)
            for buffer, got in outputs.items():
                if earlier and torch.equal(bits(got), bits(earlier[buffer])):
                    continue
                if (found := self._wrong(buffer, got)) is not None:
                    return found
                if earlier and (found := self._varying(buffer, got, earlier[buffer])):
                    return found
        return None

    def largest_error(self) -> float:
        """Of the last launch, among the finite floats."""
        errors = [
            (got.double() - self.expected[buffer].double()).abs().nan_to_num(0, 0).max().item()
            for buffer, got in self.outputs.items()
            if buffer.dtype.is_float and len(got)
        ]
        return max(errors, default=0.0)

    def _wrong(self, buffer: Buffer, got: Tensor) -> Departure | None:
        expected = self.expected[buffer]
        at = (bits(got) != bits(expected)).nonzero().flatten()
        if len(at) and buffer.dtype.is_float:
            at = at[self._outside(buffer, got, at, [self.expected], self._rounding(buffer))]
        if len(at) and self._any_store_may_win(buffer):
            at = at[~probes.collisions(self.case, buffer)[at]]
        if len(at) and self._computes_floats:
            nearby = [self.expected, self._plain, *self._nudged]
            at = at[self._outside(buffer, got, at, nearby, self._amplified_rounding(buffer))]
        if not len(at):
            return None
        errors = (_numbers(got, at).double() - _numbers(expected, at).double()).abs()
        worst = int(at[errors.nan_to_num(torch.inf).argmax()])
        unwritten = bits(got)[worst] == bits(self.case.initial(buffer))[worst]
        found = "was not written" if unwritten else f"is {_shown(got[worst])}"
        return self._departure(
            buffer,
            f"{buffer.name}[{worst}] {found}, and should be {_shown(expected[worst])}; "
            f"{len(at)} of {len(got)} elements are wrong, the first at {int(at[0])}",
        )

    def _varying(self, buffer: Buffer, got: Tensor, earlier: Tensor) -> Departure | None:
        if any(store.mode in ACCUMULATIONS for store in self._stores(buffer)):
            return None
        differs = (bits(got) != bits(earlier)) & ~((got != got) & (earlier != earlier))
        if self._any_store_may_win(buffer):
            differs &= ~probes.collisions(self.case, buffer)
        if not differs.any():
            return None
        at = int(differs.nonzero()[0])
        both = f"{earlier[at].item()!r} and then {got[at].item()!r}"
        return self._departure(buffer, f"its result varies: {buffer.name}[{at}] was {both}")

    def _outside(
        self, buffer: Buffer, got: Tensor, at: Tensor, results: Iterable[Tensors], tolerance: float
    ) -> Tensor:
        """Which of these elements lie outside the range of the results, somewhat widened."""
        mine = _numbers(got, at)
        theirs = torch.stack([_numbers(result[buffer], at) for result in results])
        if not buffer.dtype.is_float:
            return (theirs != mine).all(0)
        matched = ((theirs == mine) | (theirs.isnan() & mine.isnan())).any(0)
        low = torch.where(theirs.isfinite(), theirs, torch.inf).amin(0)
        high = torch.where(theirs.isfinite(), theirs, -torch.inf).amax(0)
        slack = high - low + tolerance * (high.abs() + self._typical(buffer))
        return ~(matched | ((mine >= low - slack) & (mine <= high + slack) & mine.isfinite()))

    def _typical(self, buffer: Buffer) -> float:
        """The size of an ordinary result. Not the largest: masks are stored as huge numbers."""
        expected = self.expected[buffer]
        sample = expected[:: len(expected) // 4099 + 1].double().abs()
        sample = sample[(sample > 0) & (sample < torch.finfo(expected.dtype).max / 4)]
        return max(sample.median().item() if len(sample) else 0.0, torch.finfo(expected.dtype).tiny)

    def _rounding(self, buffer: Buffer) -> float:
        return max(
            torch.finfo(dtype.torch).eps * (_HALF_UNITS if dtype.is_half else _UNITS)
            for dtype in {*self._computes_floats, buffer.dtype}
        )

    def _amplified_rounding(self, buffer: Buffer) -> float:
        """With what the reference itself loses when it does not use float64."""
        if not buffer.dtype.is_float:
            return 0.0
        wide, plain = self.expected[buffer].double(), self._plain[buffer].double()
        lost = ((plain - wide).abs() / (wide.abs() + self._typical(buffer))).nan_to_num(0, 0)
        return self._rounding(buffer) + min(8 * lost.max().item(), _MOST_AMPLIFIED)

    @cached_property
    def _computes_floats(self) -> set[DType]:
        """The float types that are rounded to."""
        made = [s for s in self.case.kernel.statements() if isinstance(s, Op)]
        dtypes = {op.dtype for op in made if op.op != "select"}
        for statement in self.case.kernel.statements():
            combiner = getattr(statement, "combiner", None)
            body = combiner.body if combiner and combiner.op not in ("min", "max") else ()
            dtypes.update(op.dtype for op in body if op.op != "select")
            if isinstance(statement, Store) and statement.mode in ("add", "mul"):
                dtypes.add(statement.buffer.dtype)
        return {dtype for dtype in dtypes if dtype.is_float}

    @cached_property
    def _plain(self) -> Tensors:
        return self.case.interpreted()

    @cached_property
    def _nudged(self) -> list[Tensors]:
        generator, results = torch.Generator().manual_seed(0), []
        for _ in range(_NUDGES):
            tensors = {b: nudged(x, generator) for b, x in self.case.tensors.items()}
            results.append(replace(self.case, tensors=tensors).interpreted())
        return results

    def _stores(self, buffer: Buffer) -> list[Store]:
        return [s for s in self.case.kernel.accesses if isinstance(s, Store) and s.buffer is buffer]

    def _any_store_may_win(self, buffer: Buffer) -> bool:
        loose = ("any",) if self._target.capabilities().ordered_scatter else ("any", "last")
        return any(store.mode in loose for store in self._stores(buffer))

    def _departure(self, buffer: Buffer, message: str) -> Departure:
        return Departure(message, self._stores(buffer)[0].origin)


def nudged(tensor: Tensor, generator: torch.Generator, step: float = 0.0) -> Tensor:
    """Floats moved at random by a few units in the last place, or by about `step` if larger."""
    if not tensor.is_floating_point():
        return tensor
    limits = torch.finfo(tensor.dtype)
    step = max(step, limits.eps * (1 if tensor.itemsize <= 2 else 4))
    change = torch.randint(-1, 2, tensor.shape, generator=generator, dtype=torch.int8)
    moved = tensor + tensor * (change.to(tensor) * step)
    return torch.where(moved.isfinite(), moved, tensor)


def _numbers(tensor: Tensor, at: Tensor) -> Tensor:
    return tensor[at].double() if tensor.is_floating_point() else bits(tensor)[at].long()


def _shown(element: Tensor) -> str:
    return f"{element.item():.9g}" if element.is_floating_point() else str(element.item())
