"""A flat kernel as a SPIR-V module with one entry point."""

from __future__ import annotations

from polyfuse.sdk import DType, Index, Kernel, Loop, Source
from polyfuse.targets.xpu import formulas
from polyfuse.targets.xpu.arithmetic import Arithmetic, memory_type, value_type
from polyfuse.targets.xpu.function import Function
from polyfuse.targets.xpu.grammar import BuiltIn, Storage
from polyfuse.targets.xpu.indexing import ZERO, Indexing
from polyfuse.targets.xpu.layout import Layout, Settings, choose_layout
from polyfuse.targets.xpu.module import I64
from polyfuse.targets.xpu.nest import NestEmitter
from polyfuse.targets.xpu.reductions import Team
from polyfuse.targets.xpu.statements import Statements
from polyfuse.targets.xpu.vector_accesses import Array, VectorAccesses

_LISTED_ORIGINS = 12


def emit(kernel: Kernel, settings: Settings) -> Source:
    """Each nest gets a range of the work-groups of a one-dimensional grid."""
    # The prefix keeps the entry point from being taken for one of OpenCL's built-in functions.
    function = Function(f"polyfuse_{kernel.name}")
    arithmetic = Arithmetic(function, own_exp=settings.group_size == 1)
    index = Indexing(arithmetic, DType.I32 if kernel.narrow else DType.I64)
    statements = _declare_parameters(kernel, index)
    group = index.symbol(function.built_in(BuiltIn.WorkgroupId))
    groups = ZERO
    for nest in kernel.nests:
        layout = choose_layout(nest, settings)
        first, groups = groups, groups + layout.groups
        inside = None
        if len(kernel.nests) > 1:
            started = index.less(first - 1, group)
            inside = arithmetic.both(started, index.less(group, groups))
        function.comment(_describe(nest, layout))
        function.release_local_arrays()
        with function.when(inside):
            team = _team(index, layout, settings)
            NestEmitter(statements, nest, layout, team).emit(index.symbol(group - first))
    module = function.finish(settings.group_size, settings.subgroup_size)
    module.comments += map(str, kernel.origins[:_LISTED_ORIGINS])
    scalars = [DType.I64] * len(kernel.sizes) + [argument.dtype for argument in kernel.arguments]
    facts = {
        "entry": function.name,
        "buffers": len(kernel.buffers),
        "sizes": len(kernel.sizes),
        "scalars": [str(dtype) for dtype in scalars],
        "group_size": settings.group_size,
        "groups": formulas.encode(groups, kernel.sizes),
        "capabilities": [capability.name for capability in sorted(module.capabilities)],
    }
    return Source(kernel.name, module.listing(), module.binary(), facts)


def _declare_parameters(kernel: Kernel, index: Indexing) -> Statements:
    function, arrays = index.function, {}
    for buffer in kernel.buffers:
        pointer = function.parameter(buffer.name, memory_type(buffer.dtype), Storage.CrossWorkgroup)
        length = None if buffer.root in kernel.writes else buffer.numel
        arrays[buffer] = Array(pointer, buffer.dtype, kernel.alignment, length)
    for size in kernel.sizes:
        index.values[size] = index.arithmetic.resize(function.parameter(size.name, I64), index.type)
    arguments = {
        (argument.name, argument.dtype): function.parameter(
            argument.name, value_type(argument.dtype)
        )
        for argument in kernel.arguments
    }
    return Statements(VectorAccesses(index), arrays, arguments)


def _team(index: Indexing, layout: Layout, settings: Settings) -> Team:
    function, size, teams = index.function, layout.team_size, layout.teams
    cluster = 1 if layout.across_rows else min(size, settings.subgroup_size)
    item: Index = ZERO
    lane: Index = ZERO
    if cluster > 1:
        # Numbered by subgroup, since nothing promises how local ids are mapped to subgroups.
        width = settings.subgroup_size
        lane = index.symbol(function.built_in(BuiltIn.SubgroupLocalInvocationId), width)
        subgroup = index.symbol(function.built_in(BuiltIn.SubgroupId), size * teams // width)
        item = subgroup * width + lane
    elif size * teams > 1:
        item = index.symbol(function.built_in(BuiltIn.LocalInvocationId), size * teams)
    if layout.across_rows:
        return Team(index, size, item // teams, teams, item % teams, cluster, lane)
    return Team(index, size, item % size, teams, item // size, cluster, lane)


def _describe(nest: Loop, layout: Layout) -> str:
    rows = " x ".join(str(axis.extent) for axis in nest.axes) or "1"
    width = max(layout.rows.width, layout.stage_width)
    text = f"{rows} rows; {layout.teams} teams of {layout.team_size} in a group; vectors of {width}"
    return text + (f"; tiles of {layout.tile}" if layout.tile else "")
