"""Writing a loop's iterations out, so that each has registers and addresses of its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.index import Axis, Index, as_index, as_indices, ceil_divide
from polyfuse.core.ir.kernel import Loop, Reduce, Scan, Store, indices
from polyfuse.core.ir.scalar import TRUE, Load, Value, at_least, const, load, select

_LONGEST_PERIOD, _MOST_RESIDUES = 3, 9


def unroll_stages(nest: Loop, widths: Sequence[int]) -> Loop:
    """The nest with each stage cut into runs of its width, which one stage of that width joins.

    A ragged last run is masked. Stages must be static, and have one axis unless their width is 1.
    So must the width of a scan be.
    """
    return rewrite(nest, _Unroller, dict(zip(nest.stages, widths, strict=True)))


class _Unroller(Copier):
    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Any, Index], widths: Mapping[Loop, int]
    ) -> None:
        super().__init__(builder, symbols)
        self._widths = widths
        self._states: dict[Reduce | Scan, Sequence[Value]] = {}
        self._locals: dict[tuple[Buffer, int], Value | Buffer] = {}
        self._run, self._lane, self._width = 0, as_index(0), 1
        self._inside: Value = TRUE

    def stage(self, old: Loop) -> None:
        self._width = self._widths[old]
        *outer, last = (axis.extent.constant for axis in old.axes)
        starts = itertools.product(*map(range, outer), range(0, last, self._width))
        with self.builder.stage([self._width]) as (self._lane,):
            for self._run, (*others, start) in enumerate(starts):
                place = [*as_indices(others), self._lane + start]
                self.symbols.update(zip(old.axes, place, strict=True))
                self._inside = at_least(last - 1, place[-1])
                self.guard = None if self._inside is TRUE else self._inside
                self.copy(old.body)
            self.guard = None
            for reduction in (x for x in old.body if isinstance(x, Reduce)):
                totals = self.builder.reduce(reduction.combiner, self._states[reduction])
                self.values.update(zip(reduction.results, totals, strict=True))

    def reduction(self, old: Reduce | Scan, values: list[Value]) -> Sequence[Value]:
        pairs = zip(values, old.combiner.identity, strict=True)
        state: Sequence[Value] = [
            select(self._inside, value, identity) for value, identity in pairs
        ]
        if old in self._states:
            state = old.combiner(self._states[old], state)
        elif isinstance(old, Scan):
            state = self.builder.scan(old.combiner, state)
        self._states[old] = [*map(self.builder.place, state)]
        return self._states[old]

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        if old.buffer.role is not Role.LOCAL:
            return super().load(old, index, mask)
        kept = self._locals[old.buffer, self._run]
        value = load(kept, [self._lane]) if isinstance(kept, Buffer) else kept
        return (
            value if old.mask is None else select(self.value(old.mask), value, const(0, old.dtype))
        )

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        if old.buffer.role is not Role.LOCAL:
            super().store(old, index, value, mask)
        elif self._width == 1:
            self._locals[old.buffer, self._run] = value
        else:
            name, shape = f"{old.buffer.name}{self._run}", (as_index(self._width),)
            part = self._locals[old.buffer, self._run] = replace(old.buffer, name=name, shape=shape)
            self.builder.store(part, [self._lane], value)


def unroll_residues(nest: Loop) -> Loop | None:
    """The nest with a whole period in each row, if its indices divide axes by 2 or 3.

    Those divisions go, and neighbours that read the same element read it once.
    """
    if nest.stages or any(isinstance(x, Store) and x.mode != "set" for x in nest.accesses):
        return None
    periods = {axis: _period(nest, axis) for axis in nest.axes}
    if not 1 < math.prod(periods.values()) <= _MOST_RESIDUES:
        return None
    builder = NestBuilder(ceil_divide(axis.extent, period) for axis, period in periods.items())
    for residues in itertools.product(*map(range, periods.values())):
        steps = zip(periods.items(), builder.at, residues, strict=True)
        places = {axis: at * period + residue for (axis, period), at, residue in steps}
        inside: Value = TRUE
        for axis, place in places.items():
            inside = inside & at_least(axis.extent - 1, place)
        Copier(builder, places, None if inside is TRUE else inside).copy(nest.body)
    return builder.finish()


def _period(nest: Loop, axis: Axis) -> int:
    compounds = (c for s in nest.body for index in indices(s) for c in index.compounds())
    divisions = (c for c in compounds if c.op in ("//", "%") and c.left.stride(axis) in (1, -1))
    return math.lcm(*(n for c in divisions if 1 < (n := c.right.static or 0) <= _LONGEST_PERIOD))
