"""Merge kernels that share data, those that save the most bytes first.

Each kernel is tried against the few that wrote or last read its buffers, so the work grows
linearly with the program.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.index import product
from polyfuse.core.ir.kernel import Kernel, Loop, Store
from polyfuse.core.ir.program import Program, Refusal, Step
from polyfuse.core.ir.scalar import Load
from polyfuse.core.passes.analysis.loops import (
    SHORT_RUN,
    SMALL_WORK,
    Access,
    fastest_axis,
    footprint,
    in_order,
    typical_stride,
)
from polyfuse.core.passes.analysis.step_graph import REACH, Node, StepGraph, writes_input
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.fusion.join_nests import Alignment, align, join
from polyfuse.core.passes.fusion.merge_stages import merge_stages
from polyfuse.core.target.interface import Capabilities, Target

_MOST_STATEMENTS = 600
_READERS_TRIED, _PARTNERS_TRIED, _LINKS_TRIED = 4, 6, 3
# Siblings must share this fraction of the smaller one's bytes: a common bias is not enough.
_SHARED_PART = 0.2
# Neighbouring rows that a reduction down columns takes at once, to read whole cache lines.
_COLUMNS_AT_ONCE = 64
_SHORTEST_EPILOGUE_RUN = 16
# An estimate takes time, and is rough. It is asked for above these many elements, in all and a row.
_FEWEST_TO_ESTIMATE, _SURE_TO_STAY_CLOSE, _CLEARLY_SLOWER = 1 << 21, 1 << 14, 1.1


def fuse(program: Program, context: Context, held_back: Collection[Step] = ()) -> Program:
    """Fuse the program's kernels, except those in `held_back`."""
    graph = StepGraph()
    refusals: dict[tuple[Node, Node], str] = {}
    for step in program.steps:
        node: Node | None = graph.add(step, sealed=step in held_back)
        while node is not None and _is_fusible(node):
            node = _merge_with_best(graph, node, context, refusals)
    apart = {(a.current, b.current): reason for (a, b), reason in refusals.items()}
    notes = [
        Refusal(a.step.origins, b.step.origins, reason)
        for (a, b), reason in apart.items()
        if a is not b and isinstance(a.step, Kernel) and isinstance(b.step, Kernel)
    ]
    return replace(graph.program(program), refusals=tuple(notes))


def _is_fusible(node: Node) -> bool:
    return isinstance(node.step, Kernel) and len(node.step.nests) == 1 and not node.sealed


def _merge_with_best(
    graph: StepGraph, node: Node, context: Context, refusals: dict[tuple[Node, Node], str]
) -> Node | None:
    for partner in partners(graph, node):
        first, second = sorted((node, partner), key=lambda n: n.position)
        assert isinstance(first.step, Kernel) and isinstance(second.step, Kernel)
        if (first, second) in refusals:
            continue
        reason = "another step must run between them"
        if second.position - first.position > REACH:
            reason = "they are too far apart"
        elif (between := graph.between(first, second)) is not None:
            result = fused(first.step, second.step, context)
            if isinstance(result, Kernel):
                return graph.merge(first, second, result, between)
            reason = result
        refusals[first, second] = reason
    return None


def _bytes_by_root(kernel: Kernel) -> dict[Buffer, int]:
    sizes: dict[Buffer, int] = {}
    for access in kernel.accesses:
        root = access.buffer.root
        sizes[root] = max(sizes.get(root, 0), footprint(access))
    return sizes


def partners(graph: StepGraph, node: Node) -> list[Node]:
    """The kernels that share data with this one, by the bytes that fusing would save."""
    assert isinstance(node.step, Kernel)
    ours = _bytes_by_root(node.step)
    saved: dict[Node, int] = defaultdict(int)
    for root, size in ours.items():
        for other in dict.fromkeys(graph.neighbours(root, _READERS_TRIED)):
            if other is not node and _is_fusible(other):
                saved[other] += size * (2 if root in other.step.writes else 1)
    needed = {need.current for need in node.needs}
    total = sum(ours.values())

    def pays(other: Node) -> bool:
        if other in needed or saved[other] >= _SHARED_PART * total:
            return True
        assert isinstance(other.step, Kernel)
        return saved[other] >= _SHARED_PART * sum(_bytes_by_root(other.step).values())

    return sorted(filter(pays, saved), key=lambda n: (-saved[n], -n.position))[:_PARTNERS_TRIED]


def links(first: Kernel, second: Kernel) -> list[tuple[Access, Access]]:
    """Pairs of accesses to one buffer: those with a store first, then the largest."""
    by_root = defaultdict(list)
    for access in first.accesses:
        by_root[access.buffer.root].append(access)
    pairs = {
        (a.address, b.address): (a, b) for b in second.accesses for a in by_root[b.buffer.root]
    }

    def rank(pair: tuple[Access, Access]) -> tuple[bool, int]:
        return any(a.buffer.root in first.writes for a in pair), min(map(footprint, pair))

    return sorted(pairs.values(), key=rank, reverse=True)[:_LINKS_TRIED]


def fused(first: Kernel, second: Kernel, context: Context) -> Kernel | str:
    """The two as one kernel, or the reason why not."""
    capabilities = context.capabilities
    if sum(1 for kernel in (first, second) for _ in kernel.statements()) > _MOST_STATEMENTS:
        return "the kernel would be too long"
    if len({b.root for b in (*first.buffers, *second.buffers)}) > capabilities.max_buffers:
        return "the kernel would take more buffers than the target allows"
    if (first.checks or second.checks) and (writes_input(first) or writes_input(second)):
        return "indices are checked before any input is changed"
    for kernel, other in ((first, second), (second, first)):
        for store in (a for a in kernel.accesses if isinstance(a, Store) and a.mode != "set"):
            if store.mode == "last" or any(b.root is store.buffer.root for b in other.buffers):
                return f"a scatter into {store.buffer.root.name} must run on its own"
    nests = first.nests[0], second.nests[0]
    if nests[0].nodes or nests[1].nodes:
        return _with_epilogue(first, second, context.target)
    reason = "their loops do not line up"
    for ours, theirs in links(first, second):
        if (alignment := align(*nests, (ours.address, theirs.address))) is None:
            continue
        if alignment.unrolls and (alignment.staged[0] or ours.buffer.root not in first.writes):
            continue
        if _is_written_out(nests[0], ours, alignment):
            alignment = replace(alignment, unrolls=True)
        elif _changes_direction(nests, alignment):
            reason = "they walk memory in different directions"
            continue
        nest = join(*nests, alignment)
        if (data_race := nest_data_race(nest)) is not None:
            reason = data_race
            continue
        nest = merge_stages(nest)
        if len(nest.stages) > 1 and _underfills_device(nest, capabilities):
            return "with so few rows, separate kernels use more of the device"
        merged = Kernel(second.name if _says_more(second, first) else first.name, (nest,))
        if _is_slower(merged, (first, second), context):
            return "the target expects separate kernels to be faster"
        return merged
    return reason


def _with_epilogue(first: Kernel, second: Kernel, target: Target) -> Kernel | str:
    """A node takes on pointwise work that goes along the rows of its result."""
    node, after = first.nests[0], second.nests[0]
    reason = "a matmul or attention is joined only by pointwise work that follows its rows"
    if after.stages or any(isinstance(a, Store) and a.mode != "set" for a in after.accesses):
        return reason
    factors = {access.buffer.root for stage in node.stages for access in stage.accesses}
    if not factors.isdisjoint(second.writes):
        return reason
    for ours, theirs in links(first, second):
        alignment = align(node, after, (ours.address, theirs.address))
        is_result = isinstance(ours, Store) and ours.mode == "set"
        if not is_result or alignment is None or any(alignment.staged):
            continue
        nest = join(node, after, alignment)
        if not nest.axes or not target.generates(Kernel(first.name, (nest,))):
            continue
        along = nest.axes[-1]
        stores = [
            x for x in nest.accesses if isinstance(x, Store) and x.buffer.root in second.writes
        ]
        if (
            along.extent.hint >= min(_SHORTEST_EPILOGUE_RUN, node.axes[-1].extent.hint)
            and all(store.address.stride(along) == 1 for store in stores)
            and all(typical_stride(a.address, along) <= 1 for a in nest.body if isinstance(a, Load))
        ):
            return nest_data_race(nest) or Kernel(first.name, (nest,))
    return reason


def _says_more(second: Kernel, first: Kernel) -> bool:
    """Whether to name the fused kernel after `second`: a reduction wins, else the last part."""
    return not first.nests[0].stages and not second.checks


def runs_down_columns(nest: Loop) -> bool:
    """Whether the longest stage finds its data contiguous across rows, not along itself."""
    stage = max(nest.stages, key=lambda loop: loop.extent.hint)
    weighted = [(access.address, footprint(access)) for access in stage.accesses]
    return fastest_axis([*nest.axes, *stage.axes], weighted) in nest.axes


def _is_written_out(first: Loop, link: Access, alignment: Alignment) -> bool:
    """Whether each of a row's stores has one iteration of the consumer, which can follow it."""
    stores = sum(isinstance(x, Store) and x.buffer.root is link.buffer.root for x in first.body)
    return bool(alignment.staged[1]) and product(x.extent for x in alignment.staged[1]) == stores


def _changes_direction(nests: tuple[Loop, Loop], alignment: Alignment) -> bool:
    for number, staged in enumerate(alignment.staged):
        pointwise, other = nests[number], nests[1 - number]
        if staged and other.stages and pointwise.extent.hint > SMALL_WORK:
            # The pieces that the stage would walk before a row's piece interrupts them.
            rows = alignment.rows[number]
            order = in_order(pointwise, [*rows, *staged])
            run = list(itertools.takewhile(staged.__contains__, reversed(order)))
            length = math.prod(piece.extent.hint for piece in run)
            along_stage = len(run) == len(staged) or length >= SHORT_RUN
            return along_stage == runs_down_columns(other)
    return False


def _underfills_device(nest: Loop, capabilities: Capabilities) -> bool:
    """Whether a nest that is parallel only over its rows would leave most of the device idle."""
    rows, length = nest.extent.hint, max(stage.extent.hint for stage in nest.stages)
    if runs_down_columns(nest):
        together = max(min(rows, _COLUMNS_AT_ONCE), 1)
        rows, length = rows // together, length * together
    return rows < capabilities.busy_rows and length > capabilities.long_stage


def _is_slower(merged: Kernel, parts: Collection[Kernel], context: Context) -> bool:
    """Stages that follow each other cannot be split, and long ones gain nothing from the cache."""
    (nest,) = merged.nests
    length = max((stage.extent.hint for stage in nest.stages), default=0)
    if len(nest.stages) < 2 or nest.extent.hint * length < _FEWEST_TO_ESTIMATE:
        return False
    if length * (_COLUMNS_AT_ONCE if runs_down_columns(nest) else 1) <= _SURE_TO_STAY_CLOSE:
        return False
    together, *apart = map(context.estimate, (merged, *parts))
    return together is not None and together > _CLEARLY_SLOWER * sum(filter(None, apart))
