"""Join two nests into one with the same rows, by lining up their accesses to a buffer."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.index import Index, as_indices, exact_quotient, nonnegative, product
from polyfuse.core.ir.kernel import Loop
from polyfuse.core.passes.analysis.loops import Piece, in_order, joined, whole

_MOST_UNROLLED = 8


@dataclass
class _Side:
    """A nest's axes as digits of an address, the fastest last."""

    nest: Loop
    digits: list[tuple[Index, Piece]] = field(default_factory=list)
    unmatched: list[Piece] = field(default_factory=list)

    def take(self, extent: Index) -> Piece | None:
        """The fastest `extent` iterations of the fastest digit, if they divide it."""
        stride, piece = self.digits[-1]
        outer = exact_quotient(piece.extent, extent)
        if outer is None:
            return None
        self.digits.pop()
        slow, fast = piece.cut(extent, outer)
        if outer != 1:
            self.digits.append((stride * extent, slow))
        return fast

    def skip_below(self, stride: Index) -> None:
        """Give up the part of the fastest digit that moves less than `stride`."""
        extent = exact_quotient(stride, self.digits[-1][0])
        piece = None if extent is None or extent == 1 else self.take(extent)
        self.unmatched.append(piece or self.digits.pop()[1])


def _side(nest: Loop, address: Index) -> _Side:
    side = _Side(nest)
    for piece in whole(nest.axes):
        stride = address.stride(piece.axis)
        if stride is None or stride == 0 or not nonnegative(stride):
            side.unmatched.append(piece)
        else:
            side.digits.append((stride, piece))
    side.digits.sort(key=lambda digit: -digit[0].hint)
    return side


def _match(first: _Side, second: _Side) -> list[tuple[Piece, Piece]]:
    """Pairs of pieces that step through the shared buffer alike."""
    pairs = []
    while first.digits and second.digits:
        (stride, piece), (other_stride, other) = first.digits[-1], second.digits[-1]
        if stride != other_stride:
            if stride.hint <= other_stride.hint:
                first.skip_below(other_stride)
            else:
                second.skip_below(stride)
            continue
        for extent in (piece.extent, other.extent):
            if all(exact_quotient(p.extent, extent) is not None for p in (piece, other)):
                ours, theirs = first.take(extent), second.take(extent)
                assert ours is not None and theirs is not None
                pairs.append((ours, theirs))
                break
        else:
            break
    for side in (first, second):
        side.unmatched += [piece for _, piece in side.digits]
    return pairs


@dataclass(frozen=True)
class Alignment:
    """For each of two nests, the pieces that become the rows, and those that become a stage.

    If it `unrolls`, the few iterations of those last pieces are written out instead.
    """

    rows: tuple[list[Piece], list[Piece]]
    staged: tuple[list[Piece], list[Piece]]
    unrolls: bool


def align(first: Loop, second: Loop, addresses: tuple[Index, Index]) -> Alignment | None:
    """Rows in which the two addresses move together, if the nests have any such."""
    sides = _side(first, addresses[0]), _side(second, addresses[1])
    pairs = _match(*sides)
    left = [in_order(side.nest, side.unmatched) for side in sides]
    if [piece.extent for piece in left[0]] == [piece.extent for piece in left[1]]:
        pairs, left = pairs + list(zip(*left, strict=True)), [[], []]
    # Only a nest without stages can have its spare axes made into one, under the other's rows.
    if (left[0] and (first.stages or left[1])) or (left[1] and second.stages):
        return None
    spare = product(piece.extent for piece in left[0] + left[1])
    unrolls = spare != 1 and not first.stages and not second.stages
    if unrolls and not 0 < (spare.static or 0) <= _MOST_UNROLLED:
        return None
    lead = 1 if second.stages and not first.stages else 0
    order = in_order(sides[lead].nest, [pair[lead] for pair in pairs])
    pairs.sort(key=lambda pair: order.index(pair[lead]))
    return Alignment(([p[0] for p in pairs], [p[1] for p in pairs]), (left[0], left[1]), unrolls)


def join(first: Loop, second: Loop, alignment: Alignment) -> Loop:
    """One nest that runs, for each row, the first's part and then the second's."""
    builder = NestBuilder(piece.extent for piece in alignment.rows[0])
    for nest, rows, staged in zip((first, second), alignment.rows, alignment.staged, strict=True):
        if not staged or alignment.unrolls:
            for point in itertools.product(*(range(piece.extent.constant) for piece in staged)):
                places = joined([*rows, *staged], [*builder.at, *as_indices(point)])
                Copier(builder, places).copy(nest.body)
            continue
        with builder.stage(piece.extent for piece in staged) as at:
            Copier(builder, joined([*rows, *staged], [*builder.at, *at])).copy(nest.body)
    return builder.finish()
