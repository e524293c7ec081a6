"""Cutting loop axes into pieces, and measuring how accesses move along them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from polyfuse.core.ir.index import ONE, ZERO, Axis, Index, Size, product, recombine, unravel
from polyfuse.core.ir.kernel import Loop, Store
from polyfuse.core.ir.scalar import Load

Access = Load | Store

# Below this many iterations, saving a launch matters more than the order of accesses.
SMALL_WORK = 1 << 14
# A contiguous run of fewer elements fills vectors and cache lines poorly.
SHORT_RUN = 128


@dataclass(frozen=True)
class Piece:
    """A loop of `extent` iterations, each of which moves `axis` on by `step`."""

    axis: Axis
    extent: Index
    step: Index = ONE

    def cut(self, inner: Index, outer: Index) -> tuple[Piece, Piece]:
        """The slow and the fast part, where `inner * outer` is the extent."""
        return Piece(self.axis, outer, self.step * inner), Piece(self.axis, inner, self.step)


def whole(axes: Iterable[Axis]) -> list[Piece]:
    return [Piece(axis, axis.extent) for axis in axes]


def joined(pieces: Sequence[Piece], at: Sequence[Index]) -> dict[Axis, Index]:
    """Each axis in terms of the coordinates of its pieces."""
    places: dict[Axis, Index] = {}
    for piece, coordinate in zip(pieces, at, strict=True):
        places[piece.axis] = places.get(piece.axis, ZERO) + coordinate * piece.step
    return places


def in_order(nest: Loop, pieces: Iterable[Piece]) -> list[Piece]:
    """Pieces of the nest's axes, from the slowest to the fastest."""
    return sorted(pieces, key=lambda piece: (nest.axes.index(piece.axis), -piece.step.hint))


def typical_stride(address: Index, axis: Axis) -> int:
    """About how many elements the address moves for a step of `axis`."""
    if axis not in address.symbols:
        return 0
    if (stride := address.stride(axis)) is not None:
        return abs(stride.hint)
    # In the middle of each range, away from the edges where padding clamps and reflects.
    at = {s.name: s.extent.hint // 3 for s in address.symbols if isinstance(s, Axis)}
    at |= {s.name: s.hint for s in address.symbols if isinstance(s, Size)}
    here = address.evaluate(at)
    # One step misses a division, and many steps may wrap around a modulo.
    moves = [
        abs(address.evaluate({**at, axis.name: at[axis.name] + steps}) - here) // steps
        for steps in (1, max(axis.extent.hint // 2, 2))
    ]
    return max(moves[1] or moves[0], 1)


def footprint(access: Access) -> int:
    """About how many distinct bytes an access touches in the whole kernel."""
    axes = (symbol for symbol in access.address.symbols if isinstance(symbol, Axis))
    elements = min(product(axis.extent for axis in axes).hint, access.buffer.numel.hint)
    return elements * access.buffer.dtype.itemsize


def fastest_axis(axes: Sequence[Axis], weighted: Iterable[tuple[Index, float]]) -> Axis:
    """The axis along which the most weight of addresses moves least; on a tie, the last."""
    votes = dict.fromkeys(axes, 0.0)
    for address, weight in weighted:
        strides = [
            (stride, -i) for i, a in enumerate(axes) if (stride := typical_stride(address, a))
        ]
        if strides:
            votes[axes[-min(strides)[1]]] += weight
    return max(reversed(axes), key=votes.__getitem__)


def by_position(stage: Loop, index: Index) -> Index:
    """`index` in terms of the stage's row-major position, so that stages can be compared."""
    position = Axis("position", stage.extent).index
    places = unravel(position, [axis.extent for axis in stage.axes])
    return recombine(index.substitute(dict(zip(stage.axes, places, strict=True))))
