"""A flat kernel as a SPIR-V module with one entry point."""

from __future__ import annotations

from collections import Counter
from typing import Any

from polyfuse.sdk import DType, Kernel, Launch, Source, product
from polyfuse.targets.xpu import formulas
from polyfuse.targets.xpu.arithmetic import Arithmetic, memory_type, value_type
from polyfuse.targets.xpu.function import Function
from polyfuse.targets.xpu.grammar import BuiltIn, Storage
from polyfuse.targets.xpu.indexing import ZERO, Indexing
from polyfuse.targets.xpu.layout import Layout
from polyfuse.targets.xpu.limits import Limits
from polyfuse.targets.xpu.module import I64
from polyfuse.targets.xpu.nest import NestEmitter
from polyfuse.targets.xpu.nodes.attention import AttentionEmitter, AttentionShape
from polyfuse.targets.xpu.nodes.decoding import DecodingEmitter, DecodingShape
from polyfuse.targets.xpu.nodes.matmul import MatmulEmitter, MatmulShape
from polyfuse.targets.xpu.reductions import WorkGroup
from polyfuse.targets.xpu.statements import Statements
from polyfuse.targets.xpu.vector_accesses import Array, VectorAccesses

_LISTED_ORIGINS = 12
_EMITTERS: dict[Any, Any] = {
    Layout: NestEmitter,
    MatmulShape: MatmulEmitter,
    AttentionShape: AttentionEmitter,
    DecodingShape: DecodingEmitter,
}
_SHAPES = {shape.__name__: shape for shape in _EMITTERS} | {Layout.__name__: Layout.of}


def emit(launch: Launch, limits: Limits) -> Source:
    """Each nest gets a range of the work-groups of a one-dimensional grid."""
    kernel, subgroup_size = launch.kernel, launch.settings["subgroup_size"]
    shapes = [_SHAPES[kind](**fields) for kind, fields in launch.settings["nests"]]
    # The prefix keeps the entry point from being taken for one of OpenCL's built-in functions.
    function = Function(f"polyfuse_{kernel.name}")
    arithmetic = Arithmetic(function, not limits.is_gpu, limits.converts_bf16)
    index = Indexing(arithmetic, DType.I32 if kernel.narrow else DType.I64)
    statements = _declare_parameters(kernel, index, shapes[0].group_size)
    group = WorkGroup(index, shapes[0].group_size, subgroup_size)
    number, groups = index.symbol(function.built_in(BuiltIn.WorkgroupId)), ZERO
    for nest, shape in zip(kernel.nests, shapes, strict=True):
        count = product(shape.blocks(nest))
        first, groups = groups, groups + count
        inside = None
        if len(kernel.nests) > 1:
            inside = arithmetic.both(index.less(first - 1, number), index.less(number, groups))
        function.comment(f"{' x '.join(str(axis.extent) for axis in nest.axes) or 1} rows: {shape}")
        with function.when(inside), function.local_scope():
            emitter = _EMITTERS[type(shape)](statements, nest, shape, group)
            emitter.emit(index.symbol(number - first, count))
    module = function.finish(group.size, subgroup_size)
    module.comments += map(str, kernel.origins[:_LISTED_ORIGINS])
    scalars = [DType.I64] * len(kernel.sizes) + [argument.dtype for argument in kernel.arguments]
    facts = {
        "entry": function.name,
        "buffers": len(kernel.buffers),
        "sizes": len(kernel.sizes),
        "scalars": [str(dtype) for dtype in scalars],
        "group_size": group.size,
        "local_bytes": function.local_bytes,
        "groups": formulas.encode(groups, kernel.sizes),
        "capabilities": [capability.name for capability in sorted(module.capabilities)],
    }
    return Source(kernel.name, module.listing(), module.binary(), facts)


def _declare_parameters(kernel: Kernel, index: Indexing, group_size: int) -> Statements:
    function, arrays = index.function, {}
    staged = Counter(x.buffer for nest in kernel.nests if nest.stages for x in nest.accesses)
    for buffer in kernel.buffers:
        is_written = buffer.root in kernel.writes
        # A compiler may move an access across a barrier, if nothing else is said to reach it.
        is_exchanged = is_written and group_size > 1 and staged[buffer] > 1
        type = memory_type(buffer.dtype)
        pointer = function.parameter(buffer.name, type, Storage.CrossWorkgroup, not is_exchanged)
        length = None if is_written else buffer.numel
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
