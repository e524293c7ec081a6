"""Find for each query of an attention the first and last key that its mask leaves, beforehand.

These become the node's bounds, outside which a target skips whole blocks. Attention that is written
out lets a NaN through its mask (as 0 * NaN, or as NaN - inf), so there the bounds are the whole row
wherever an operand is not of an ordinary size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.core.ir import combiners
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Axis, Index
from polyfuse.core.ir.kernel import (
    Attend,
    Bounds,
    Dot,
    Kernel,
    Statement,
    dependencies,
    indices,
    needed_for,
)
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import FALSE, Const, Load, Op, Value, index_value, load, select
from polyfuse.core.passes.context import Context
from polyfuse.core.target.attention import StridedAttention

I32, F32 = DType.I32, DType.F32
# Below this size, the keys that are skipped do not pay for the extra launches.
_FEWEST_KEYS = 192
# Products of such elements, and of a few such scales, are far from overflowing an f32.
_ORDINARY, _ORDINARY_SCALE, _MOST_SCALES = 1e10, 1e3, 4


def skip_masked_keys(program: Program, context: Context) -> Program:
    names = {step.name for step in program.steps if isinstance(step, Kernel)}
    steps: list[Step] = []
    for step in program.steps:
        # Text of version 1 has its window in the score, and not as bounds.
        if isinstance(step, Kernel) and f"{step.name}__window" not in names and not step.checks:
            found = StridedAttention.of(step.nests[0])
            is_open = found is not None and found.attend.bounds is None
            if found and is_open and _FEWEST_KEYS <= found.key.extent.hint < I32.highest // 2:
                steps += _with_window(step, found)
                continue
        steps.append(step)
    return program.with_steps(steps)


class _Mask:
    """Finds where a score is -inf whatever `q . k` is, in terms of the values in `used`."""

    def __init__(self, attention: StridedAttention) -> None:
        self.used: list[Value] = []
        self.needs_finite_product = False
        self._score = attention.score
        self._product = attention.dot.results[0]
        self._scored: set[object] = {self._product}
        for statement in attention.scoring:
            if not self._scored.isdisjoint(dependencies(statement)):
                self._scored.add(statement)

    def hidden(self, translated: Callable[[Value], Value] = lambda value: value) -> Value:
        def use(value: Value) -> Value:
            self.used.append(value)
            return translated(value)

        def hides(score: Value) -> Value:
            if score not in self._scored:
                return use(score).to(F32).eq(F32.lowest) if score.dtype.is_float else FALSE
            match score:
                case Op("cast", (inner,)) if inner.dtype.lowest == score.dtype.lowest == F32.lowest:
                    return hides(inner)
                case Op("select", (condition, a, b)) if condition not in self._scored:
                    return (use(condition) & hides(a)) | (~use(condition) & hides(b))
                case Op("add", (a, b)):
                    for ours, other in ((a, b), (b, a)):
                        if other not in self._scored and self._is_finite(ours, _MOST_SCALES):
                            self.needs_finite_product = True
                            return hides(other)
            return FALSE

        return hides(self._score)

    def _is_finite(self, value: Value, scales: int) -> bool:
        match value:
            case Op("cast", (inner,)) if value.dtype in (F32, DType.BF16):
                return self._is_finite(inner, scales)
            case Op("mul" | "div", (inner, Const(scale))) if scales:
                fits = 1 / _ORDINARY_SCALE <= abs(scale) <= _ORDINARY_SCALE
                return fits and self._is_finite(inner, scales - 1)
        return value is self._product


def _with_window(kernel: Kernel, attention: StridedAttention) -> list[Kernel]:
    nest, mask = attention.nest, _Mask(attention)
    if isinstance(mask.hidden(), Const):
        return [kernel]
    window = _window(f"{kernel.name}__window", attention, mask)
    operands = [attention.v, *([attention.q, attention.k] if mask.needs_finite_product else [])]
    operands = [] if attention.attend.skips_hidden else operands
    tests = [_ordinary(f"{kernel.name}__finite{n}", attention, x) for n, x in enumerate(operands)]
    builder = NestBuilder(axis.extent for axis in nest.axes)
    copier = _Windowed(builder, dict(zip(nest.axes, builder.at, strict=True)), attention)
    first, last = copier.results_of(*window)
    for test in tests:
        (ordinary,) = copier.results_of(*test)
        first = select(ordinary, first, 0)
        last = select(ordinary, last, index_value(attention.key.extent - 1, I32))
    copier.window = builder.place(first), builder.place(last + 1)
    copier.copy(nest.body)
    return [window[0], *(test[0] for test in tests), replace(kernel, nests=(builder.finish(),))]


def _stored(
    name: str, builder: NestBuilder, results: Sequence[Value], rows: Sequence[Axis]
) -> Kernel:
    for number, result in enumerate(results):
        buffer = Buffer.dense(f"{name}_{number}", result.dtype, [axis.extent for axis in rows])
        builder.store(buffer, builder.at, result)
    return Kernel(name, (builder.finish(),))


def _window(name: str, attention: StridedAttention, mask: _Mask) -> tuple[Kernel, list[Axis]]:
    """A kernel for the first and the last key that are not hidden, and the axes of its results."""
    statements = needed_for(mask.used, [*attention.nest.body, *attention.stage.body])
    used = {symbol for s in statements for index in _indices(s) for symbol in index.symbols}
    rows = [axis for axis in attention.nest.axes if axis in used]
    builder = NestBuilder([axis.extent for axis in rows], attention.attend.origin)
    copier = Copier(builder, dict(zip(rows, builder.at, strict=True)))
    with builder.stage([attention.key.extent]) as (key,):
        copier.symbols[attention.key] = key
        copier.copy(statements)
        skipped, position = mask.hidden(copier.value), index_value(key, I32)
        (first,) = builder.reduce(
            combiners.simple("min", I32), [select(skipped, I32.highest, position)]
        )
        (last,) = builder.reduce(combiners.simple("max", I32), [select(skipped, -1, position)])
    return _stored(name, builder, [first, last], rows), rows


def _indices(statement: Statement) -> Sequence[Index]:
    return statement.index if isinstance(statement, Load) else indices(statement)


def _ordinary(name: str, attention: StridedAttention, operand: Load) -> tuple[Kernel, list[Axis]]:
    """A kernel that says for each batch whether all of an operand is of an ordinary size."""
    used = {symbol for index in operand.index for symbol in index.symbols}
    rows = [axis for axis in attention.batches if axis in used]
    every = (*attention.nest.axes, attention.key, attention.depth)
    inner = [axis for axis in every if axis in used and axis not in rows]
    builder = NestBuilder([axis.extent for axis in rows], attention.attend.origin)
    with builder.stage(axis.extent for axis in inner) as at:
        copier = Copier(builder, dict(zip([*rows, *inner], [*builder.at, *at], strict=True)))
        copier.copy([operand])
        small = abs(copier.value(operand).to(F32)) < _ORDINARY
        results = builder.reduce(combiners.simple("and", DType.BOOL), [small])
    return _stored(name, builder, results, rows), rows


class _Windowed(Copier):
    window: tuple[Value, Value]

    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Any, Index], attention: StridedAttention
    ) -> None:
        super().__init__(builder, symbols)
        self.attention = attention

    def results_of(self, kernel: Kernel, rows: Sequence[Axis]) -> list[Value]:
        return [load(buffer, [self.symbols[axis] for axis in rows]) for buffer in kernel.writes]

    def node_sum(self, old: Dot | Attend) -> Sequence[Value]:
        if not isinstance(old, Attend):
            return super().node_sum(old)
        bounds = Bounds(index_value(self.symbols[self.attention.key], I32), *self.window)
        return self.builder.attend(
            self.value(old.score), self.value(old.value), bounds, old.skips_hidden
        )
