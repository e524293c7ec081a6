"""Making an attention node of a step that sums attention's weights, or weighs values by them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Axis, Index
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Store, loaded, needed_for
from polyfuse.core.ir.nodes import with_dropout
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.scalar import Const, Load, Op, Value, const, select
from polyfuse.core.passes.analysis.dataflow import Usage
from polyfuse.core.passes.fusion.scores import PlainMatmul, Point, Scores, Sources, is_simple

F32 = DType.F32


@dataclass(frozen=True, eq=False)
class Consumer:
    """The step at `position`, whose stage sums `weight * values`, or with no `values` the weight.

    If `is_softmax`, the weights are to be a softmax whose statistics the node finds itself. If not,
    they are to be one that is recomputed from its statistics, or any function of that.
    """

    position: int
    nest: Loop
    weight: Value
    values: Load | None
    sources: Sources
    is_softmax: bool
    skips_zeros: bool = False

    @property
    def stage(self) -> Loop:
        return self.nest.stages[0]

    @property
    def axes(self) -> list[Axis]:
        """The nest's, with the columns of the values last."""
        weights = loaded(self.weight)
        assert weights is not None
        is_shared = self.values is not None
        return sorted(self.nest.axes, key=lambda x: is_shared and x not in weights.address.symbols)


def consumers(
    program: Program, usage: Usage, matmuls: Mapping[int, PlainMatmul], position: int
) -> Iterator[Consumer]:
    """The ways in which a step may be a consumer, the likeliest first."""
    step, matmul = program.steps[position], matmuls.get(position)
    ways: list[tuple[Value, Load | None, bool]] = []
    if matmul is not None:
        nest, left, right = matmul.nest, matmul.left, matmul.right
        ways = [(left, right, True), (left, right, False), (right, left, False)]
    elif isinstance(step, Kernel) and step.nests[0].stages and is_simple(step):
        (nest,) = step.nests
        (total,) = (x for x in nest.stages[0].body if isinstance(x, Reduce))
        if total.combiner.op == "add" and total.values[0].dtype is F32:
            ways = [(total.values[0], None, False)]
    skips_zeros = matmul is not None and matmul.skips_zeros
    for weight, values, is_softmax in ways:
        weights, keys = loaded(weight), nest.stages[0].extent
        # With no keys, the result is 0 and not 0 / 0.
        if weights is not None and keys.interval[0] >= 1 and keys != 1:
            sources = Sources(program, usage, matmuls, weights.buffer.numel, keys, is_softmax)
            if sources.is_scored(weights.buffer) and sources.has_exponential:
                yield Consumer(position, nest, weight, values, sources, is_softmax, skips_zeros)


@dataclass(frozen=True)
class Node:
    """`chain` are the steps that the kernel repeats. It could also store those in `storable`."""

    kernel: Kernel
    chain: frozenset[int]
    storable: frozenset[Buffer]


def node_of(consumer: Consumer, stored: Collection[Buffer] = ()) -> Node | None:
    """The consumer as attention, which also stores these results of its chain."""
    nest, stage, axes = consumer.nest, consumer.stage, consumer.axes
    (total,), store = (x for x in stage.body if isinstance(x, Reduce)), nest.body[-1]
    assert isinstance(store, Store)
    builder = NestBuilder([axis.extent for axis in axes], total.origin)
    copier = Copier(builder, dict(zip(axes, builder.at, strict=True)))
    copier.copy(nest.body[: nest.body.index(stage)])
    rows = builder.at[: None if consumer.values is None else -1]
    with builder.stage([stage.extent]) as (key,):
        # A gradient recomputes the scores, and must round them just as the forward pass did.
        scores = Scores(consumer.sources, builder, key, bool(stored) or not consumer.is_softmax)
        copier.symbols[stage.axes[0]] = key
        expander = scores.copier(copier.symbols)
        expander.copy(needed_for([consumer.weight], nest.statements()))
        weight, values = expander.value(consumer.weight), None
        if consumer.values is not None:
            copier.copy([consumer.values])
            values = copier.value(consumer.values)
        if consumer.is_softmax:
            assert values is not None
            # Halves that were only widened, for a result in f32, are multiplied as they were.
            narrow = scores.narrowed(values)
            if narrow.dtype is scores.narrowed(consumer.weight).dtype:
                values = narrow
            found = _attended(scores, weight, values, consumer.skips_zeros)
        else:
            found = _weighed(scores, weight, values, stored, [*rows, key])
    if found is None:
        return None
    result, others = found
    copier.values[total.results[0]] = builder.place(result)
    copier.copy(nest.body[nest.body.index(stage) + 1 :])
    for buffer, (place, value) in others.items():
        if consumer.is_softmax and buffer in stored:
            if not _covers(buffer, place, rows):
                return None
            builder.store(buffer, place, value.to(buffer.dtype), mode="any")
    kernel = Kernel(f"{store.buffer.name}__attention", (builder.finish(),))
    return Node(kernel, frozenset(scores.chain), frozenset(others))


_Found = tuple[Value, dict[Buffer, tuple[Point, Value]]]  # the sum, and what else could be stored


def _attended(scores: Scores, weight: Value, values: Value, skips: bool) -> _Found | None:
    """For weights of the form exp(x - max x) / sum exp(x - max x), perhaps after a dropout."""
    match weight := _unrounded(weight, values.dtype):
        case Op("mul", (Op("mul", (rest, Op("cast", (kept,)))), scale)) if kept.dtype.is_bool:
            if not (scores.is_scored(kept) or scores.is_scored(scale)):
                weight, values = _unrounded(rest, values.dtype), with_dropout(values, kept, scale)
    tested = None
    match weight:  # A safe softmax gives zeros for a row with nothing but -inf.
        case Op("select", (Op("eq", (top, Const(F32.lowest))), Const(0), rest)):
            tested, weight = top, rest
    match weight:
        case Op("mul", (power, Op("div", (Const(1), total)))) | Op("div", (power, total)):
            match power:
                case Op("exp", (Op("sub", (score, top)),)) if tested in (None, top):
                    pair = [scores.statistics.get(x) for x in (top, total)]
                    if [x and (x.op, x.term) for x in pair] == [("max", score), ("add", power)]:
                        mean, _, top, total = scores.builder.attend(score, values, None, skips)
                        is_empty = top.eq(F32.lowest)
                        results = top, select(is_empty, math.nan, total)
                        others = {
                            x.buffer: (x.place, y) for x, y in zip(pair, results, strict=True) if x
                        }
                        return select(is_empty, math.nan, mean) if tested is None else mean, others
    return None


def _unrounded(weight: Value, dtype: DType) -> Value:
    """A weight from before it was rounded to the values' type, which the node may do or not."""
    while isinstance(weight, Op) and weight.op == "cast" and weight.args[0].dtype.is_float:
        if weight.dtype not in (F32, dtype):
            break
        weight = weight.args[0]
    return weight


def _weighed(
    scores: Scores, weight: Value, values: Value | None, stored: Collection[Buffer], at: list[Index]
) -> _Found | None:
    if not _recomputes_softmax(scores, weight, set()):
        return None
    others = {}
    for (buffer, place), value in scores.elements.items():
        if value is not None and values is not None and buffer not in others:
            if buffer not in stored or _covers(buffer, place, at):
                others[buffer] = place, value
                if buffer in stored:
                    scores.builder.store(buffer, place, value, mode="any")
    if not others.keys() >= set(stored):
        return None
    return scores.builder.dot(weight, const(1, F32) if values is None else values), others


def _recomputes_softmax(scores: Scores, value: Value, seen: set[Value]) -> bool:
    """Whether it comes from exp(x - statistic). Other pairs of matmuls are left alone."""
    match value:
        case Op("exp", (Op("sub", (_, shift)),)) if not scores.is_scored(shift):
            return scores.is_scored(value)
        case Op(_, args) if value not in seen:
            seen.add(value)
            return any(_recomputes_softmax(scores, arg, seen) for arg in args)
    return False


def _covers(buffer: Buffer, place: Point, at: Collection[Index]) -> bool:
    """Whether `place` names each element of the buffer once, as these coordinates vary."""
    axes = tuple(x.atom for x in at if isinstance(x.atom, Axis))
    store = Store(buffer, place, const(0, buffer.dtype), None, "set", buffer.address(place))
    trial = Loop(axes, (store,))
    return trial.extent == buffer.numel and nest_data_race(trial) is None
