"""Compute two matmuls inside the pointwise kernel that joins them, as a gate and its up projection.

They may also be two halves of one result, as in a rotary embedding. The dots then share a stage,
and so their loads. Where scatters are unordered, one may end the kernel, as a cache's update does.
Such a kernel takes on a lone matmul too, which fusion would leave apart.
"""

from __future__ import annotations

from collections.abc import Mapping

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.index import matched
from polyfuse.core.ir.kernel import Kernel, Loop, Store, dependencies
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Load
from polyfuse.core.passes.analysis.dataflow import Usage, defining_store
from polyfuse.core.passes.context import Context, Offer
from polyfuse.core.target.interface import Route
from polyfuse.core.target.matmul import Matmul


def join_matmuls(program: Program, context: Context) -> Program:
    usage = Usage(program)
    joined: dict[Step, Step] = {}
    gone: set[Step] = set()
    for position, step in enumerate(program.steps):
        if not isinstance(step, Kernel) or not context.has_plain_stores(step):
            continue
        if offer := _offer(program, usage, position, step):
            if _is_better(offer, context):
                joined[step] = offer.kernel
                gone.update(offer.steps[:-1])
    return program.with_steps([joined.get(s, s) for s in program.steps if s not in gone])


def _is_better(offer: Offer, context: Context) -> bool:
    if not context.target.generates(offer.kernel):
        return False
    route, replaces_calls = context.target.route(offer.kernel), isinstance(offer.steps[0], Call)
    if context.is_faster is not None and replaces_calls and route is not Route.LIBRARY:
        return context.is_faster(offer)
    return route is Route.GENERATE


def _offer(program: Program, usage: Usage, position: int, kernel: Kernel) -> Offer | None:
    if len(kernel.nests) != 1 or (nest := kernel.nests[0]).stages or kernel.checks:
        return None
    loads = (x for x in nest.accesses if isinstance(x, Load))
    found = {x: m for x in loads if (m := _matmul_of(program, usage, x.buffer, position))}
    is_lone = len(found) == 1 and any(getattr(x, "mode", None) == "last" for x in nest.accesses)
    if not (len(found) == 2 or is_lone) or not _walks_rows(nest, found):
        return None
    results = list(dict.fromkeys(x.buffer for x in found))
    if any(result.numel * len(results) != nest.extent * len(found) for result in results):
        return None
    first, *others = found.values()
    if any(first.stage.axes != other.stage.axes for other in others):
        return None
    kept = {x for x in results if len(usage.touches[x]) > 2 or x in program.returned}
    both = _joined(nest, found, kept)
    matmuls = Matmul.all_of(both)
    if not matmuls or matmuls[0].extents[0] != first.extents[0] or nest_data_race(both):
        return None
    steps: list[Step] = [program.steps[at] for at in sorted(usage.writes[x][0] for x in results)]
    return Offer((*steps, kernel), kernel, Kernel(kernel.name, (both,)))


def _matmul_of(program: Program, usage: Usage, result: Buffer, read_at: int) -> Matmul | None:
    """The matmul that makes this result, if it can wait until its first reader."""
    if result.role is not Role.TEMPORARY or len(writes := usage.writes[result]) != 1:
        return None
    step = program.steps[writes[0]]
    kernel = step.definition if isinstance(step, Call) else step
    if kernel is None or not kernel.nodes or usage.touches[result][:2] != [writes[0], read_at]:
        return None
    if usage.is_clobbered(kernel, writes[0] - 1, read_at + 1):
        return None
    return Matmul.of(kernel.nests[0]) if defining_store(kernel) is not None else None


def _walks_rows(nest: Loop, results: Mapping[Load, Matmul]) -> bool:
    """Whether it plainly reads the results, through no view, and writes whole rows."""
    roots, stores = {x.buffer for x in results}, [x for x in nest.accesses if isinstance(x, Store)]
    if not nest.axes or any(x.buffer.root in roots and x not in results for x in nest.accesses):
        return False
    if any(map(dependencies, results)):
        return False
    return all(x.address.stride(nest.axes[-1]) == 1 for x in stores)


def _joined(nest: Loop, results: Mapping[Load, Matmul], kept: set[Buffer]) -> Loop:
    builder = NestBuilder(axis.extent for axis in nest.axes)
    reader = Copier(builder, dict(zip(nest.axes, builder.at, strict=True)))
    copiers = {}
    for load, matmul in results.items():
        *body, store = matmul.nest.body
        assert isinstance(store, Store)
        copiers[load] = Copier(builder, matched(store.index, [*map(reader.index, load.index)]))
        copiers[load].copy(body[: body.index(matmul.stage)])
    with builder.stage(axis.extent for axis in matmul.stage.axes) as at:
        for load, matmul in results.items():
            copiers[load].symbols.update(zip(matmul.stage.axes, at, strict=True))
            copiers[load].copy(matmul.stage.body)
    for load, matmul in results.items():
        *body, store = matmul.nest.body
        assert isinstance(store, Store)
        copiers[load].copy(body[body.index(matmul.stage) + 1 :] + [store] * (load.buffer in kept))
        reader.values[load] = copiers[load].value(store.value)
    reader.copy(statement for statement in nest.body if statement not in results)
    return builder.finish()
