"""Judging one kernel on one set of inputs, against the reference.

An output that the IR defines to the bit must match to the bit. Any other is compared in float64,
and an element is wrong if rounding cannot explain it: it is neither within a few units in the last
place, nor among the results that inputs a few such units away would give. The second test allows
for cancellation, and for comparisons that rounding can tip either way.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from polyfuse.core.bundles.cases import Case, Tensors, bits, computable, poison_bits
from polyfuse.core.bundles.guard_bands import Guarded, launch_before_guard_page
from polyfuse.core.diagnose.verify import probes
from polyfuse.core.diagnose.verify.tolerance import may_pick_either_zero, output_tolerances
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import ACCUMULATIONS, Store
from polyfuse.core.ir.scalar import Op, Origin
from polyfuse.core.passes.analysis.float8 import reused_float8s
from polyfuse.core.target.interface import Launcher, Target

_LAUNCHES = 3
_SAMPLES = 8
_UNITS = {8: 1, 16: 2, 32: 64, 64: 64}  # of error, for a float of so many bits
_MOST_AMPLIFIED = 1e-3
_CHUNK = 1 << 16  # elements, few enough that temporaries stay in the cache


@dataclass(frozen=True)
class Mismatch:
    """What a kernel did wrong, and the operator that the wrong store came from.

    `kind` is "result", "stray" for a write outside its outputs, or "launch" for an exception.
    """

    message: str
    origin: Origin | None = None
    kind: str = "result"


class Trial:
    def __init__(self, case: Case, target: Target) -> None:
        """Raises `WildAccess` if the IR itself reaches outside a buffer."""
        self.case, self._target, self._tolerances = case, target, output_tolerances(case.kernel)
        self.expected = (
            case.interpreted(wide=True) if any(self._tolerances.values()) else self._plain
        )
        self.outputs: Tensors = {}
        self._perturbed: list[Tensors] = []

    def judge(self, launch: Launcher, may_die: bool = False) -> Mismatch | None:
        """With `may_die`, a read past the end of a buffer on the host kills the process."""
        guarded = Guarded(self.case, self._target)
        for number in range(_LAUNCHES):
            try:
                earlier, self.outputs = self.outputs, guarded.launch(launch)
            except Exception as error:
                return Mismatch(f"its launch failed: {error}", kind="launch")
            if number != 1 and (stray := guarded.stray_write()) is not None:
                return Mismatch(stray, kind="stray")
            for buffer, got in self.outputs.items():
                if earlier and torch.equal(bits(got), bits(earlier[buffer])):
                    continue
                if earlier and (found := self._varying(buffer, got, earlier[buffer])):
                    return found
                if (found := self._wrong(buffer, got)) is not None:
                    return found
        if may_die and self.case.device.type == "cpu":
            launch_before_guard_page(self.case, launch, self._target)
        return None

    def largest_error(self) -> float:
        """The largest error of the last launch, among the finite floats."""
        errors = [
            (got.double() - self.expected[buffer].double()).abs().nan_to_num(0, 0).max().item()
            for buffer, got in self.outputs.items()
            if buffer.dtype.is_float and len(got)
        ]
        return max(errors, default=0.0)

    def _wrong(self, buffer: Buffer, got: Tensor) -> Mismatch | None:
        allowed = self._tolerances[buffer]
        if allowed:
            at = self._unexplained(buffer, got)
            if len(at) or allowed == math.inf:
                return self._described(buffer, got, self.expected[buffer], at)
        at = self._defined_by_ir(buffer, got, self._beyond_tolerance(buffer, got))
        return self._described(buffer, got, self._plain[buffer], at)

    def _unexplained(self, buffer: Buffer, got: Tensor) -> Tensor:
        """The elements that are further from float64's results than rounding can take them."""
        expected = self.expected[buffer]
        if not buffer.dtype.is_float:
            at = (bits(got) != bits(expected)).nonzero().flatten()
        else:
            at = _apart(got, expected, self._rounding(buffer), self._typical(buffer))
        at = self._defined_by_ir(buffer, got, at)
        if len(at):
            tolerance = self._amplified_rounding(buffer)
            for nearby in self._nearby():
                if not len(at := at[self._outside(buffer, got, at, nearby, tolerance)]):
                    break
        return at

    def _beyond_tolerance(self, buffer: Buffer, got: Tensor) -> Tensor:
        plain, allowed = self._plain[buffer], self._tolerances[buffer]
        if torch.equal(bits(got), bits(plain)):
            return got.new_empty(0, dtype=torch.int64)
        if allowed:
            # Near underflow and overflow, no relative bound holds.
            at, least = _apart(got, plain, allowed, 0.0), torch.finfo(got.dtype).tiny ** 0.5
            return at[(plain[at].abs() > least) & (plain[at].abs() < 1 / least)]
        differs = bits(got) != bits(plain)
        if buffer.dtype.is_float:
            got, plain = computable(got), computable(plain)
            differs &= ~(got.isnan() & plain.isnan())
            if may_pick_either_zero(self.case.kernel):
                differs &= got != plain
        return differs.nonzero().flatten()

    def _defined_by_ir(self, buffer: Buffer, got: Tensor, at: Tensor) -> Tensor:
        """The elements among `at` whose value the IR specifies."""
        if len(at) and self._any_store_may_win(buffer):
            at = at[~probes.collisions(self.case, buffer)[at] | self._is_poison(got)[at]]
        return at[:0] if len(at) and probes.casts_out_of_range(self.case) else at

    def _described(
        self, buffer: Buffer, got: Tensor, expected: Tensor, at: Tensor
    ) -> Mismatch | None:
        if not len(at):
            return None
        errors = (_numbers(got, at).double() - _numbers(expected, at).double()).abs()
        worst = int(at[errors.nan_to_num(torch.inf).argmax()])
        found = f"is {_shown(got[worst])}"
        if self._is_poison(got)[worst]:
            # Arithmetic propagates a NaN's bits, so they may have been read from a guard band.
            found = "was not written" + ", or came from outside a buffer" * buffer.dtype.is_float
            found += ", or is NaN" * (buffer.dtype is DType.F8E4M3)
        wanted = _shown(expected[worst])
        if self._is_poison(expected)[worst] and buffer not in self.case.tensors:
            wanted = "left alone"
        return self._mismatch(
            buffer,
            f"{buffer.name}[{worst}] {found}, and should be {wanted}; "
            f"{len(at)} of {len(got)} elements are wrong, the first at {int(at[0])}",
        )

    @staticmethod
    def _is_poison(tensor: Tensor) -> Tensor:
        return bits(tensor) == poison_bits(tensor.dtype)

    def _varying(self, buffer: Buffer, got: Tensor, earlier: Tensor) -> Mismatch | None:
        if any(store.mode in ACCUMULATIONS for store in self._stores(buffer)):
            return None
        differs = bits(got) != bits(earlier)
        differs &= ~(computable(got).isnan() & computable(earlier).isnan())
        if self._any_store_may_win(buffer):
            differs &= ~probes.collisions(self.case, buffer)
        if not differs.any():
            return None
        at = int(differs.nonzero()[0])
        both = f"{earlier[at].item()!r} and then {got[at].item()!r}"
        return self._mismatch(buffer, f"its result varies: {buffer.name}[{at}] was {both}")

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
            torch.finfo(dtype.torch).eps * _UNITS[dtype.bits]
            for dtype in {*self._computes_floats, buffer.dtype}
        )

    def _amplified_rounding(self, buffer: Buffer) -> float:
        """The rounding error allowed, plus what the reference loses without float64."""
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
        return {x for x in dtypes if x.is_float and not x.is_float8} | reused_float8s(
            self.case.kernel
        )

    @cached_property
    def _plain(self) -> Tensors:
        return self.case.interpreted()

    def _nearby(self) -> Iterator[list[Tensors]]:
        """Growing lists of results that rounding could give. Each costs a run of the reference."""
        for count in range(_SAMPLES + 1):
            if count > len(self._perturbed):
                generator = torch.Generator().manual_seed(count)
                tensors = {b: perturbed(x, generator) for b, x in self.case.tensors.items()}
                self._perturbed.append(replace(self.case, tensors=tensors).interpreted())
            yield [self.expected, self._plain, *self._perturbed[:count]]

    def _stores(self, buffer: Buffer) -> list[Store]:
        return [s for s in self.case.kernel.accesses if isinstance(s, Store) and s.buffer is buffer]

    def _any_store_may_win(self, buffer: Buffer) -> bool:
        loose = ("any",) if self._target.capabilities().ordered_scatter else ("any", "last")
        return any(store.mode in loose for store in self._stores(buffer))

    def _mismatch(self, buffer: Buffer, message: str) -> Mismatch:
        return Mismatch(message, self._stores(buffer)[0].origin)


def perturbed(tensor: Tensor, generator: torch.Generator, step: float = 0.0) -> Tensor:
    """Floats moved at random by a few units in the last place, or by about `step` if larger.

    8-bit floats stay: their least step is an eighth or more, which would excuse any error.
    """
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor
    limits = torch.finfo(tensor.dtype)
    step = max(step, limits.eps * (1 if tensor.itemsize <= 2 else 4))
    change = torch.randint(-1, 2, tensor.shape, generator=generator, dtype=torch.int8)
    moved = tensor + tensor * (change.to(tensor) * step)
    return torch.where(moved.isfinite(), moved, tensor)


def _apart(got: Tensor, expected: Tensor, tolerance: float, floor: float) -> Tensor:
    """The floats that differ by more than `tolerance` of their size plus `floor`."""
    found, dtype = [], torch.float64 if got.dtype is torch.float64 else torch.float32
    step = _CHUNK if got.is_cpu else len(got) + 1
    for start in range(0, len(got), step):
        mine, theirs = got[start : start + step].to(dtype), expected[start : start + step].to(dtype)
        excess = (mine - theirs).abs_().sub_(theirs.abs(), alpha=tolerance)
        if excess.max() <= tolerance * floor:
            continue
        same = (excess <= tolerance * floor) | (mine == theirs) | (mine.isnan() & theirs.isnan())
        found.append((~same).nonzero().flatten() + start)
    return torch.cat([got.new_empty(0, dtype=torch.int64), *found])


def _numbers(tensor: Tensor, at: Tensor) -> Tensor:
    chosen = bits(tensor)[at]
    return chosen.view(tensor.dtype).double() if tensor.is_floating_point() else chosen.long()


def _shown(element: Tensor) -> str:
    digits = 17 if element.itemsize == 8 else 9
    return f"{element.item():.{digits}g}" if element.is_floating_point() else str(element.item())
