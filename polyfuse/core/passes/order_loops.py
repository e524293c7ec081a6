"""Make each kernel walk memory in order.

Axes are cut where that removes a division, then sorted by stride. A temporary whose layout nobody
can see takes the order of the loops that fill it, so a layout spreads from a convolution or an
input through all that follows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.index import Axis, Index, exact_quotient, nonnegative, ravel, row_major
from polyfuse.core.ir.kernel import Kernel, Loop, Store, indices
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import Indirect
from polyfuse.core.passes.analysis.dataflow import BufferSwap, Usage, swap_buffers
from polyfuse.core.passes.analysis.loops import (
    Access,
    Piece,
    fastest_axis,
    footprint,
    joined,
    whole,
)
from polyfuse.core.passes.context import Context
from polyfuse.core.target.access import dependence
from polyfuse.core.target.attention import BlockAttention

# A contiguous loop shorter than this wastes more of a vector than a division costs.
_SHORTEST_INNER_LOOP = 8
_MOST_CUTS = 8


def order_loops(program: Program, context: Context) -> Program:
    usage = Usage(program)
    pinned = usage.viewed | usage.called | program.returned
    relaid: dict[Buffer, Buffer] = {}

    def current(buffer: Buffer) -> Buffer:
        return relaid.get(buffer, buffer)

    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Kernel):
            own = (b for b in step.writes if b.role is Role.TEMPORARY and b not in pinned)
            free = {buffer for buffer in own if len(usage.writes[buffer]) == 1}
            step = swap_buffers(step, current)
            nests = [_ordered(nest, free, relaid, current) for nest in step.nests]
            if nests != list(step.nests):
                step = swap_buffers(replace(step, nests=tuple(nests)), current)
        steps.append(step)
    return program.with_steps(steps)


def _ordered(
    nest: Loop, free: set[Buffer], relaid: dict[Buffer, Buffer], swap: Callable[[Buffer], Buffer]
) -> Loop:
    if any(isinstance(access, Store) and access.mode == "last" for access in nest.accesses):
        return nest  # Which store is the last depends on the order.
    if nest.nodes:
        return _with_heads_apart(nest)
    for _ in range(_MOST_CUTS):
        if not (cuts := _cuts(nest, free)):
            break
        nest = _relooped(nest, cuts, lambda buffer: buffer)
    walks = _walks(nest)
    orders = {loop: _sorted_axes(loop, free, walks) for loop in (nest, *nest.stages)}
    changed = any(order != list(loop.axes) for loop, order in orders.items())
    for loop in (nest, *nest.stages):
        order = orders[nest] if loop is nest else orders[nest] + orders[loop]
        for store in (s for s in loop.body if isinstance(s, Store) and s.buffer in free):
            if loop is not nest:
                order = _sorted_axes(Loop(tuple(order), loop.body), free, walks)
            if (buffer := _laid_out(store, order)) is not store.buffer:
                relaid[store.buffer], changed = buffer, True
            free.discard(store.buffer)
    return _relooped(nest, {k: whole(v) for k, v in orders.items()}, swap) if changed else nest


def _batches_cut(attention: BlockAttention) -> list[Piece]:
    return _cut(attention.nest, lambda axis, _: axis in attention.batches)


def _with_heads_apart(nest: Loop) -> Loop:
    """Cut attention's batches, so that heads share the loads of their keys, and one mask."""
    for _ in range(_MOST_CUTS):
        if (attention := BlockAttention.of(nest)) is None:
            break
        pieces = _batches_cut(attention)
        if len(pieces) == len(nest.axes):
            break
        nest = _relooped(nest, {nest: pieces}, lambda buffer: buffer)
    return nest


def _walks(nest: Loop) -> dict[Access, Index]:
    """Each access's address, with data-dependent indices taken to increase along their axes.

    If they were ignored, a gather along rows would seem to walk down the columns.
    """
    walks = {access: access.address for access in nest.accesses}
    if not any(isinstance(statement, Indirect) for statement in nest.statements()):
        return walks
    sources, axes = dependence(nest), [a for loop in (nest, *nest.stages) for a in loop.axes]
    for access, address in walks.items():
        places = {}
        for picked in (symbol for symbol in address.symbols if isinstance(symbol, Indirect)):
            own = [a for a in axes if a in sources[picked] and a not in address.symbols]
            places[picked] = ravel(own)
        walks[access] = address.substitute(places)
    return walks


def _weighted(
    loop: Loop, free: set[Buffer], walks: Mapping[Access, Index]
) -> list[tuple[Index, float]]:
    """Weights for the accesses.

    A buffer that can be laid out afresh only breaks ties, and a store outweighs an equal load.
    """
    return [
        (walks[a], 1e-3 if a.buffer in free else footprint(a) * (1 + isinstance(a, Store) / 8))
        for a in loop.accesses
    ]


def _sorted_axes(loop: Loop, free: set[Buffer], walks: Mapping[Access, Index]) -> list[Axis]:
    if len(loop.axes) < 2:
        return list(loop.axes)
    weighted = _weighted(loop, free, walks)
    fixed = [walks[access] for access in loop.accesses if access.buffer not in free]
    left = [axis for axis in loop.axes if any(axis in address.symbols for address in fixed)]
    order: list[Axis] = []
    while left:
        order.insert(0, fastest_axis(left, weighted))
        left.remove(order[0])
    # An axis that only repeats what is read stays behind the one that it followed.
    for before, axis in zip((None, *loop.axes), loop.axes, strict=False):
        if axis not in order:
            order.insert(0 if before is None else order.index(before) + 1, axis)
    return order


def _cuts(nest: Loop, free: set[Buffer]) -> dict[Loop, list[Piece]]:
    cuts, walks = {}, functools.cache(lambda: _walks(nest))
    for loop in (x for x in (nest, *nest.stages) if x.kind != "scan"):

        def is_worth_it(axis: Axis, inner: Index, loop: Loop = loop) -> bool:
            return inner.hint >= _SHORTEST_INNER_LOOP or axis is not fastest_axis(
                loop.axes, _weighted(loop, free, walks())
            )

        if len(pieces := _cut(loop, is_worth_it)) > len(loop.axes):
            cuts[loop] = pieces
    return cuts


def _cut(loop: Loop, is_wanted: Callable[[Axis, Index], bool]) -> list[Piece]:
    """The axes, with one cut in each that is divided by a factor of its extent, if it is wanted."""
    parts = [index for s in loop.statements() for index in indices(s)]
    divisions = [c for part in parts for c in part.compounds() if c.op in ("//", "%")]
    pieces: list[Piece] = []
    for piece in whole(loop.axes):
        for division in divisions:
            stride = division.left.stride(piece.axis)
            inner = stride is not None and exact_quotient(division.right, stride)
            if not isinstance(inner, Index) or not nonnegative(inner) or inner == 1:
                continue
            outer = exact_quotient(piece.extent, inner)
            if outer is not None and outer != 1 and is_wanted(piece.axis, inner):
                pieces += piece.cut(inner, outer)
                break
        else:
            pieces.append(piece)
    return pieces


def _laid_out(store: Store, order: Sequence[Axis]) -> Buffer:
    """The stored buffer, dense, with its dimensions in the order of the axes that index them."""
    buffer = store.buffer
    ranks = [
        max((i for i, a in enumerate(order) if a in p.symbols), default=-1) for p in store.index
    ]
    dimensions = sorted(range(len(ranks)), key=ranks.__getitem__)
    dense = dict(zip(dimensions, row_major([buffer.shape[d] for d in dimensions]), strict=True))
    strides = tuple([dense[dimension] for dimension in range(len(ranks))])
    if all(n == 1 or a == b for n, a, b in zip(buffer.shape, strides, buffer.strides, strict=True)):
        return buffer
    return replace(buffer, strides=strides)


class _Relooper(BufferSwap):
    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        swap: Callable[[Buffer], Buffer],
        plan: Mapping[Loop, list[Piece]],
    ) -> None:
        super().__init__(builder, symbols, swap)
        self.plan = plan

    def stage(self, old: Loop) -> None:
        if old not in self.plan or old.extent == 0:
            super().stage(old)
            return
        with self.builder.stage([piece.extent for piece in self.plan[old]]) as at:
            self.symbols.update(joined(self.plan[old], at))
            self.copy(old.body)


def _relooped(
    nest: Loop, plan: Mapping[Loop, list[Piece]], swap: Callable[[Buffer], Buffer]
) -> Loop:
    rows = plan.get(nest, whole(nest.axes))
    builder = NestBuilder(piece.extent for piece in rows)
    _Relooper(builder, joined(rows, builder.at), swap, plan).copy(nest.body)
    return builder.finish()
