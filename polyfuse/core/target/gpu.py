"""What is true of any GPU, for a cost model: sectors touched, filling the device, when to split.

Extents and counts may be NumPy arrays, with an entry for each schedule that is being considered.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ZERO, Axis, Compound, Index
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Scan, Store, dependencies, indices
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.scalar import IndexTest, Indirect, Load, Op, Value, conjuncts
from polyfuse.core.target import access
from polyfuse.core.target.reductions import split_reduction
from polyfuse.core.target.scans import split_scan
from polyfuse.core.target.writer import Names

Array = Any  # of NumPy, or a number that stands for all schedules
SECTOR, LINE = 32, 128  # bytes
_FAR = 1000  # the rows that a gather is taken to move by at each step
_DIVISION, _DIVISION_BY_A_SIZE = 3, 20  # instructions, for an index
_LONGEST_JOIN = 12  # instructions, since targets have short cuts for the long combiners
_SCAN_GRANULE, _REDUCTION_GRANULE = 128, 16
_COLUMNS_AT_ONCE, _SHORTEST_PART = 128, 16


def power_above(number: float) -> int:
    return 1 << max(math.ceil(number) - 1, 0).bit_length()


def power_below(number: float) -> int:
    return 1 << max(int(number), 1).bit_length() - 1


def typical(extent: Index) -> int:
    """The extent to plan for. A symbolic one counts as at least 16, since it may grow."""
    return max(extent.hint, 1 if extent.static is not None else 16)


@dataclass(frozen=True)
class Footprint:
    """Where an access's elements lie. Its `strides` are in bytes, and ascend.

    A run of neighbouring elements starts at a multiple of `alignment` bytes.
    """

    strides: tuple[tuple[Axis, int], ...]
    itemsize: int
    alignment: int

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for axis, _ in self.strides)

    def touched(self, extents: Mapping[Axis, Array]) -> tuple[Array, Array, Array]:
        """The sectors, lines and separate runs under a box of elements with these extents."""
        run: Array = self.itemsize
        count: Array = 1
        for axis, stride in self.strides:
            joins = stride <= np.maximum(run, SECTOR)
            run = run + joins * stride * (extents[axis] - 1)
            count = count * np.where(joins, 1, extents[axis])
        start = np.minimum(self.alignment, run)
        sectors, lines = (count * ((run - np.minimum(start, n)) / n + 1) for n in (SECTOR, LINE))
        return sectors, lines, count


def strides_of(touch: Load | Store, axes: Sequence[Axis]) -> tuple[tuple[Axis, int], ...]:
    """Those of the axes that an access moves along, for a `Footprint`."""
    itemsize = touch.buffer.dtype.itemsize
    strides = [(axis, _stride(touch.address, axis) * itemsize) for axis in axes]
    return tuple(sorted((x for x in strides if x[1]), key=lambda x: x[1]))


def _stride(address: Index, axis: Axis) -> int:
    """Positions that are only computed, as a resampling's are, count as moving by one."""
    if (step := access.step(address, axis)) is not None:
        return abs(step) or (axis in address.symbols)
    gathers = [x for x in address.symbols if isinstance(x, Indirect)]
    strides = [
        _FAR if factor.varies else abs(factor.hint) * (_FAR if _is_loaded(x.value) else 1)
        for x in gathers
        if _moves(x, axis)
        for factor in [address.split(x)[0]]
    ]
    rest = access.step(address.substitute(dict.fromkeys(gathers, ZERO)), axis)
    return max([*strides, abs(rest or 1)])


def _moves(indirect: Indirect, axis: Axis) -> bool:
    """Whether a position changes at most steps of an axis, and not only with a quotient of it."""
    waiting: list[Any] = [indirect]
    seen: set[object] = {indirect}
    while waiting:
        item = waiting.pop()
        for index in indices(item):
            gathers = {x: ZERO for x in index.symbols if isinstance(x, Indirect)}
            if access.step(index.substitute(gathers), axis) != 0:
                return True
        waiting += (new := set(dependencies(item)) - seen)
        seen |= new
    return False


def _is_loaded(value: Value, depth: int = 6) -> bool:
    parts = value.args if isinstance(value, Op) and depth else ()
    return isinstance(value, Load) or any(_is_loaded(x, depth - 1) for x in parts)


def share_of(mask: Value | None) -> float:
    """Roughly how often a mask holds, by its bounds on single axes, such as those of a border."""
    spans: dict[Axis, tuple[float, float]] = {}
    for part in () if mask is None else conjuncts(mask):
        if isinstance(part, IndexTest) and len(part.index.symbols) == 1:
            (axis,) = part.index.symbols
            if type(axis) is Axis and (step := access.step(part.index, axis)):
                low, high = spans.get(axis, (0, typical(axis.extent)))
                edge = -part.index.constant / step
                spans[axis] = (max(low, edge), high) if step > 0 else (low, min(high, edge + 1))
    return math.prod(max(high - low, 0) / typical(x.extent) for x, (low, high) in spans.items())


def words(dtype: DType) -> int:
    """The 32-bit registers that a value takes."""
    return max(dtype.itemsize // 4, 1)


def operation_cost(op: Op) -> float:
    """In instructions, as are the next two."""
    return OPERATIONS[op.op].cost * max(words(x.dtype) for x in (op, *op.args)) ** 2


def join_cost(join: Reduce | Scan) -> float:
    return min(sum(map(operation_cost, join.combiner.body)), _LONGEST_JOIN)


def division_cost(compound: Compound) -> int:
    divisor = compound.right.static
    if compound.op in ("min", "max") or (divisor and divisor.bit_count() == 1):
        return 1
    return _DIVISION if divisor else _DIVISION_BY_A_SIZE


def waves(groups: Array, resident: Array) -> Array:
    """How often a device that holds `resident` work-groups at once is filled to run so many.

    Groups that end early make room for the next, so a last wave costs only part of its time.
    """
    return (groups / resident + np.ceil(groups / resident)) / 2


def splits(kernel: Kernel, nest: Loop, groups: Iterable[int], names: Names) -> Iterator[list[Loop]]:
    """A nest of the kernel as two, with its only stage shared among about so many work-groups."""
    if len(nest.stages) != 1 or nest.locals:
        return
    (stage,), tiles = nest.stages, typical(nest.extent)
    tiles = math.ceil(tiles / _COLUMNS_AT_ONCE) if access.is_column_reduction(nest) else tiles
    counts = {min(wish // tiles, typical(stage.extent) // _SHORTEST_PART) for wish in groups}
    kernel = replace(kernel, nests=(nest,))
    for parts in sorted(count for count in counts if count > 1):
        if stage.kind == "scan":
            halves = split_scan(kernel, parts, _SCAN_GRANULE, names)
        else:
            halves = split_reduction(kernel, parts, _REDUCTION_GRANULE, names)
        if halves is not None:
            yield [half.nests[0] for half in halves]
