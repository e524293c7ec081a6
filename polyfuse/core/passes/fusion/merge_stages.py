"""Within a nest, run stages of equal length as one loop wherever no result comes between them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.index import Index, dot, exact_quotient, row_major, unravel
from polyfuse.core.ir.kernel import Loop, Reduce, Statement, Store, dependencies
from polyfuse.core.ir.scalar import Indirect, Load
from polyfuse.core.passes.analysis.loops import Access, by_position


def merge_stages(nest: Loop) -> Loop:
    if len({stage.extent for stage in nest.stages}) == len(nest.stages):
        return nest
    groups, before = _plan(nest)
    if len(groups) == len(nest.stages):
        return nest
    builder = NestBuilder(axis.extent for axis in nest.axes)
    copier = Copier(builder, dict(zip(nest.axes, builder.at, strict=True)))
    for slot, group in enumerate(groups):
        copier.copy(before[slot])
        extents = _common_extents(group)
        assert extents is not None
        with builder.stage(extents) as at:
            position = dot(at, row_major(extents))
            for stage in group:
                own = [axis.extent for axis in stage.axes]
                places = at if own == extents else unravel(position, own)
                copier.symbols.update(zip(stage.axes, places, strict=True))
                copier.copy(stage.body)
    copier.copy(before[len(groups)])
    return builder.finish()


def _plan(nest: Loop) -> tuple[list[list[Loop]], dict[int, list[Statement]]]:
    """Groups of stages, and the row's own statements that go before each group."""
    groups: list[list[Loop]] = []
    before: dict[int, list[Statement]] = defaultdict(list)
    ready: dict[object, int] = {}
    touched: dict[Buffer, list[tuple[Access, Loop | None, int]]] = defaultdict(list)
    for statement in nest.body:
        stage = statement if isinstance(statement, Loop) else None
        parts = [statement] if stage is None else stage.body
        accesses = [part for part in parts if isinstance(part, (Load, Store))]
        slot = max((ready.get(need, 0) for part in parts for need in dependencies(part)), default=0)
        for access in accesses:
            for earlier, its_stage, its_slot in touched[access.buffer.root]:
                if isinstance(access, Store) or isinstance(earlier, Store):
                    alongside = its_stage is None or _in_step(earlier, its_stage, access, stage)
                    slot = max(slot, its_slot + (not alongside))
        if stage is None:
            before[slot].append(statement)
            ready[statement] = slot
        else:
            fitting = (n for n in range(slot, len(groups)) if _common_extents([*groups[n], stage]))
            slot = next(fitting, len(groups))
            groups[slot : slot + 1] = [[*(groups[slot] if slot < len(groups) else ()), stage]]
            for reduction in (part for part in parts if isinstance(part, Reduce)):
                ready.update(dict.fromkeys(reduction.results, slot + 1))
        for access in accesses:
            touched[access.buffer.root].append((access, stage, slot))
    return groups, before


def _in_step(first: Access, first_stage: Loop, second: Access, second_stage: Loop | None) -> bool:
    """Whether the two touch the same element in iterations with the same position."""
    if second_stage is None or first_stage.extent != second_stage.extent:
        return False
    if any(isinstance(a, Store) and a.mode != "set" for a in (first, second)):
        return False
    if any(isinstance(symbol, Indirect) for symbol in first.address.symbols):
        return False
    if first_stage.axes == second_stage.axes:
        return first.address == second.address
    return by_position(first_stage, first.address) == by_position(second_stage, second.address)


def _common_extents(stages: Sequence[Loop]) -> list[Index] | None:
    """Axes fine enough to stand for those of every stage, if the stages can be one."""
    kinds = {stage.kind for stage in stages}
    if len({stage.extent for stage in stages}) > 1 or {"scan", "reduce"} <= kinds:
        return None
    if len(stages) == 1:
        return [axis.extent for axis in stages[0].axes]
    cuts = {stages[0].extent}
    cuts.update(s for stage in stages for s in row_major([axis.extent for axis in stage.axes]))
    ordered = sorted(cuts, key=lambda cut: (-cut.hint, str(cut)))
    extents = [exact_quotient(a, b) for a, b in itertools.pairwise(ordered)]
    known = [extent for extent in extents if extent is not None]
    if len(known) < len(extents) or ("scan" in kinds and len(known) > 1):
        return None
    return known
