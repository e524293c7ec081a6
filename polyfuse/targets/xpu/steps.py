"""What a work-item's step through a loop's body takes: instructions, and requests of memory."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polyfuse.sdk import (
    Axis,
    Buffer,
    Dot,
    Index,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Reduce,
    Role,
    Scan,
    Statement,
    Store,
    access,
    indices,
)
from polyfuse.sdk.gpu import (
    LINE,
    Footprint,
    division_cost,
    join_cost,
    operation_cost,
    share_of,
    strides_of,
)
from polyfuse.targets.xpu.indexing import ZERO
from polyfuse.targets.xpu.layout import Space
from polyfuse.targets.xpu.statements import is_harmless
from polyfuse.targets.xpu.vector_accesses import WIDEST, lane_offsets

Varying = Mapping[Any, frozenset[Axis]]
_FOR_EACH_AXIS = 4  # instructions


@dataclass(frozen=True)
class Use:
    """Accesses that are alike: what one `request` of each work-item touches, and all of them.

    The `kind` is "loaded", "stored" or "atomic".
    """

    buffer: Buffer
    kind: str
    request: Footprint
    elements: Footprint


def lanes_of(value: object, space: Space, varying: Varying) -> int:
    return space.width if space.width > 1 and space.axis in varying.get(value, ()) else 1


class Step:
    """With the vectors of `space`, in a body that sees `axes`. `loaded` counts registers."""

    def __init__(
        self,
        body: Collection[Statement],
        axes: Sequence[Axis],
        space: Space,
        varying: Varying,
        alignment: int,
    ) -> None:
        self._axes, self._space, self._varying, self._alignment = axes, space, varying, alignment
        self._lane, self._spread = Axis("%lane", space.width), dict[Axis, Index]()
        if space.width > 1:
            first = space.first_point(Axis("%unit", 1 << 30).index)
            self._spread[space.axis] = first + self._lane.index * space.vectors.spacing
        self.operations = sum(map(self._operations, body))
        self.indexing = _FOR_EACH_AXIS * max(len(space.axes), 1) + self._divisions(body)
        self.gathers = any(isinstance(x, Indirect) and isinstance(x.value, Load) for x in body)
        self.loaded, self.local_accesses = 0.0, 0
        self.requests: dict[Use, float] = defaultdict(float)
        neighbours: dict[object, list[Load | Store]] = defaultdict(list)
        for x in body:
            if isinstance(x, (IndexValue, IndexTest, Indirect)):
                self.indexing += 2 * self._lanes(x)
            elif isinstance(x, (Load, Store)) and x.buffer.role is Role.LOCAL:
                self.local_accesses += space.width
            elif isinstance(x, (Load, Store)):
                neighbours[x.buffer, _kind(x), x.address.terms, _mask(x)].append(x)
        for alike in neighbours.values():
            self._add_requests(alike)

    def _lanes(self, value: object) -> int:
        return lanes_of(value, self._space, self._varying)

    def _operations(self, x: Statement) -> float:
        if isinstance(x, Op):
            return operation_cost(x) * self._lanes(x)
        if isinstance(x, (Reduce, Scan)) and not isinstance(x, Dot):
            return join_cost(x) * self._space.width * (3 if isinstance(x, Scan) else 1)
        return 0

    def _divisions(self, body: Collection[Statement]) -> float:
        parts = {index.substitute(self._spread) for x in body for index in indices(x)}
        total = 0
        for x in {x for index in parts for x in index.compounds() if x.varies}:
            is_vector = self._lane in x.symbols or any(self._lanes(s) > 1 for s in x.symbols)
            if x.symbols != {self._lane}:
                total += (1 + division_cost(x)) * (self._space.width if is_vector else 1)
        return total

    def _add_requests(self, alike: Sequence[Load | Store]) -> None:
        """Their addresses differ by constants, so those of neighbours merge into wide requests."""
        x, space = min(alike, key=lambda x: x.address.constant), self._space
        address, size = x.address.substitute(self._spread), x.buffer.dtype.itemsize
        is_indirect = any(self._lanes(symbol) > 1 for symbol in address.symbols)
        found = None if is_indirect else lane_offsets(address, self._lane)
        is_masked = self._lanes(_mask(x)) > 1
        is_masked |= space.is_mostly_ragged and space.axis in x.address.symbols
        count, run, own = len(alike) * space.width, 1, space.width
        if found is not None:
            shifts = [other.address.constant - x.address.constant for other in alike]
            offsets = {offset + shift for offset in found[1] for shift in shifts}
            count, own, low = len(offsets), len({*found[1]}), min(offsets)
            length = next(n for n in itertools.count() if low + n not in offsets)
            if _kind(x) != "atomic" and not is_masked:
                start = access.divisor(found[0] + low) * size
                run = max(math.gcd(start, self._alignment, length * size, WIDEST) // size, 1)
        requests = count / run
        self.indexing += 2 + requests * 2 * ((found is None) + is_masked)
        if isinstance(x, Load):
            self.loaded += requests * (max(run * size / 4, 1) + (found is None))
        self.requests[self._use(x, run, own)] += requests * share_of(x.mask)

    def _use(self, x: Load | Store, run: int, own: int) -> Use:
        """A request takes `run` elements, and a work-item's neighbouring lanes `own` in all."""
        strides, size, space = strides_of(x, self._axes), x.buffer.dtype.itemsize, self._space
        corner = x.address.substitute({strides[0][0]: ZERO}) if strides else x.address
        alignment = math.gcd(access.divisor(corner) * size, LINE)
        apart = {space.axis: own} if space.width > 1 and space.vectors.spacing == 1 else {}
        moved = sorted(((a, s * apart.get(a, 1)) for a, s in strides), key=lambda pair: pair[1])
        request = Footprint(tuple(moved), run * size, max(alignment, run * size))
        return Use(x.buffer, _kind(x), request, Footprint(strides, size, alignment))


def _kind(x: Load | Store) -> str:
    if isinstance(x, Load):
        return "loaded"
    return "stored" if x.mode in ("set", "any", "last") else "atomic"


def _mask(x: Load | Store) -> object:
    return None if isinstance(x, Load) and is_harmless(x) else x.mask
