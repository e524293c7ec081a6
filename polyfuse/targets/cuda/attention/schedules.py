"""From a kernel of attention to launches: its tiles, lists of blocks, and a split of keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from polyfuse.sdk import (
    BlockAttention,
    BlockStates,
    Buffer,
    DType,
    Indirect,
    Kernel,
    Launch,
    Load,
    Loop,
    Names,
    NestBuilder,
    Schedule,
    Store,
    Value,
    access,
    combiners,
    index_value,
    load,
    product,
    split_keys,
    unused_names,
)
from polyfuse.sdk.gpu import power_above, power_below
from polyfuse.targets.cuda import schedules as plain
from polyfuse.targets.cuda.attention.writer import whole
from polyfuse.targets.cuda.geometry import SMALLEST_DOT, WARP, Tiling
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.routing import FEW_QUERIES


@dataclass(frozen=True)
class Shape:
    """`stages` is the depth of the pipeline, and `parts` programs share a block's keys."""

    rows: int
    keys: int
    warps: int
    stages: int
    parts: int = 1


# The first that fits is the default. With blocks of 64, two programs share a processor, and one's
# softmax overlaps the other's matmuls. Wide heads leave room for that only with two stages.
_NARROW_HEADS = Shape(64, 64, 4, 3), Shape(128, 64, 8, 3), Shape(128, 64, 4, 3), Shape(64, 64, 4, 2)
_WIDE_HEADS = Shape(64, 64, 4, 2), Shape(128, 64, 8, 3), Shape(128, 128, 8, 2), Shape(64, 32, 8, 3)
_SMALL = Shape(64, 32, 4, 2), Shape(64, 16, 4, 2), Shape(32, 32, 4, 2), Shape(32, 16, 4, 1)
_DECODING = Shape(64, 64, 4, 3), Shape(64, 128, 4, 2), Shape(64, 32, 2, 3), Shape(64, 64, 4, 2)
_PLAINEST = Shape(16, 16, 2, 1)
_MOST_SUMS = 200  # that a thread keeps in registers, with a block's products
_GROWN_KEYS = 2048  # to plan for, if there are few at first but there may be any number
_DECODING_PROGRAMS, _MOST_PARTS = 6, 64  # for each processor, and for each batch


def shapes(a: BlockAttention, gpu: Gpu) -> list[Shape]:
    """The first is meant to fit the GPU's shared memory."""
    is_wide = max(whole(axis) for axis in (a.column, *(x.depth for x in a.products))) > 64
    listed = _DECODING if _is_decoding(a) else _WIDE_HEADS if is_wide else _NARROW_HEADS
    rows, keys = (
        max(power_above(min(x.interval[1], 1024)), SMALLEST_DOT) for x in (a.queries, a.key.extent)
    )
    batches, found = product(axis.extent for axis in a.batches).hint, []
    for shape in *listed, *_SMALL:
        shape = replace(shape, rows=min(shape.rows, rows), keys=min(shape.keys, keys))
        is_busy = shape.rows <= 64 or batches * (a.queries.hint // shape.rows) >= gpu.processors
        if is_busy and _fits(a, shape, gpu):
            found.append(replace(shape, parts=_parts(a, shape, gpu) if _is_decoding(a) else 1))
    return list(dict.fromkeys([*(found[:5] or [_SMALL[-1]]), _PLAINEST]))


def _is_decoding(a: BlockAttention) -> bool:
    is_few = a.attend is not None and a.queries.interval[1] <= FEW_QUERIES
    return is_few and a.key.extent.interval[1] > 2 * FEW_QUERIES


def _parts(a: BlockAttention, shape: Shape, gpu: Gpu) -> int:
    if any(isinstance(statement, Store) for statement in a.stage.body):
        return 1
    keys = a.key.extent.static or max(a.key.extent.hint, _GROWN_KEYS)
    batches = max(product(axis.extent for axis in a.batches).hint, 1)
    wanted = power_above(_DECODING_PROGRAMS * gpu.processors / batches)
    return min(wanted, power_below(max(keys // shape.keys, 1)), _MOST_PARTS)


def _fits(a: BlockAttention, shape: Shape, gpu: Gpu) -> bool:
    """Whether the sums fit in registers, and the operands in shared memory."""
    width, varying = whole(a.column), access.dependence(a.nest)
    sums = shape.rows * (len(a.sums) * width + len(a.products) * shape.keys)
    resident = sum(shape.rows * whole(x.depth) * x.queries.dtype.itemsize for x in a.products)
    streamed = {_source(x.keys): whole(x.depth) * x.keys.dtype.itemsize for x in a.products}
    streamed |= {
        _source(x.values): width * x.values.dtype.itemsize for x in a.sums if x.values is not None
    }
    step = shape.keys * sum(streamed.values())
    # Triton also loads the score's biases and masks ahead, through shared memory.
    biases = sum(
        shape.keys * (shape.rows if a.query in varying[x] else 1) * x.dtype.itemsize
        for x in a.scoring
        if isinstance(x, Load) and a.key in varying[x]
    )
    shared = resident + max(shape.stages - 1, 1) * (step + biases)
    # Older tensor cores take the weights from there, and newer ones keep one more step in it.
    shared += step if gpu.multiplies_in_shared_memory else 2 * shape.rows * shape.keys
    if a.operands[0].dtype is DType.F32:  # Each operand is multiplied as two.
        shared, sums = shared + resident + 2 * step, 2 * sums
    return sums <= _MOST_SUMS * shape.warps * WARP and shared <= gpu.shared_bytes


def _source(operand: object) -> object:
    """A gradient multiplies by the same block twice."""
    return operand.buffer if isinstance(operand, Load) else operand


class Schedules(Sequence[Schedule]):
    """Each is made only once it is asked for."""

    def __init__(self, kernel: Kernel, attention: BlockAttention, gpu: Gpu) -> None:
        self._kernel, self._attention, self._gpu = kernel, attention, gpu
        self._shapes = shapes(attention, gpu)

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, at: Any) -> Any:
        found = self._shapes[at]
        return list(map(self._schedule, found)) if isinstance(at, slice) else self._schedule(found)

    def _schedule(self, shape: Shape) -> Schedule:
        a, names = self._attention, unused_names(self._kernel)
        has_bytes = any(x.dtype.itemsize == 1 for x in a.body_of(a.operands) if isinstance(x, Load))
        settings: dict[str, Any] = {"warps": shape.warps, "vector": 16 if has_bytes else 8}
        nest, before, after = a.nest, dict[str, Loop](), list[Loop]()
        # A block that stores its scores must run even if none of its terms is needed.
        if a.conditions and not any(isinstance(s, Store) for s in a.stage.body):
            if _is_decoding(a):
                settings["searches"] = True
            else:
                before, nest, lists = _with_lists(BlockStates(a, shape.rows, shape.keys), names)
                settings["lists"] = lists.name
        if shape.parts > 1:
            nest, *after = split_keys(a, shape.parts, shape.keys, names)
            settings["parts"] = shape.parts
        form = BlockAttention.of(nest)
        assert form is not None
        blocks = {form.query: shape.rows, form.column: whole(form.column)}
        tiling = Tiling([blocks.get(axis, 1) for axis in nest.axes], [[shape.keys, shape.rows]])
        settings |= {"stages": shape.stages, "nests": [asdict(tiling)]}
        return [
            *(x for step in before.items() for x in self._plain(*step)),
            Launch(replace(self._kernel, nests=(nest,)), settings),
            *(x for final in after for x in self._plain("final", final)),
        ]

    def _plain(self, suffix: str, nest: Loop) -> Schedule:
        kernel = replace(self._kernel, name=f"{self._kernel.name}_{suffix}", nests=(nest,))
        return plain.schedule(kernel, self._gpu)


def _with_lists(states: BlockStates, names: Names) -> tuple[dict[str, Loop], Loop, Buffer]:
    """Nests that find the states and list the blocks, and the attention with a load of its list.

    A line of the lists has the numbers of partly and of wholly seen blocks, and then room for each.
    """
    finding, table = (None, None) if states.is_tabled else states.table(names)
    length, stride = states.length, 2 + 2 * states.length
    lists = Buffer.dense(names.fresh("lists"), DType.I32, [states.lines * stride])
    builder, add = NestBuilder([states.lines]), combiners.simple("add", DType.I32)
    (line,) = builder.at
    counts: list[Value] = []
    with builder.stage([length]) as (block,):
        own = (
            states.state(builder, line, block)
            if table is None
            else load(table, [line * length + block])
        )
        for n, state in enumerate((states.PARTLY_SEEN, states.WHOLLY_SEEN)):
            is_listed = own.eq(state)
            (so_far,) = builder.scan(add, [is_listed.to(DType.I32)])
            place = line * stride + 2 + n * length + Indirect("k", length, so_far - 1).index
            builder.store(lists, [place], index_value(block, DType.I32), is_listed, "any")
            counts += builder.reduce(add, [is_listed.to(DType.I32)])
    for n, count in enumerate(counts):
        builder.store(lists, [line * stride + n], count, mode="any")
    nest = states.attention.nest
    first = load(lists, [states.line({axis: axis.index for axis in nest.axes}) * stride])
    assert isinstance(first, Load)
    before = ({} if finding is None else {"states": finding}) | {"lists": builder.finish()}
    return before, Loop(nest.axes, (first, *nest.body)), lists
