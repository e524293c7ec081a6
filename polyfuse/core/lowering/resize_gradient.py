"""The gradient of a resize along one dimension, as a gather.

Exact arithmetic gives a range of outputs that includes all those that read an input. The forward
rule, with its rounding, then says which of them do, and with what weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index, as_index, ceil_divide
from polyfuse.core.ir.scalar import FALSE, Value, const, in_range, index_value, select
from polyfuse.core.lowering.common import replaced
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.reduction_loops import reduce_rows, simple
from polyfuse.core.lowering.tensor import Point, Tensor

# A centre that is computed in f32 is off by less than this share of the extent.
_CENTRE_ERROR = Fraction(1, 1 << 22)
_MOST_UNROLLED = 12


@dataclass(frozen=True)
class Readers:
    """Input `i` is read by at most `count` outputs, from number `ceil(i * step + start)` on."""

    step: Fraction
    start: Fraction
    count: int

    @staticmethod
    def of(inputs: int, ratio: Fraction, origin: Fraction, below: Fraction, above: int) -> Readers:
        """Output `o` has its centre at `origin + o * ratio`, and reads input `i` only if that
        centre is from `i - below` to `i + above`."""
        step, error = 1 / ratio, inputs * _CENTRE_ERROR / ratio
        start, end = (-below - origin) * step, (above - origin) * step
        # Rounding can carry an output over the edge only if one may lie that close to it.
        if error * math.lcm(step.denominator, start.denominator, end.denominator) >= 1:
            start, end = start - math.ceil(error), end + math.ceil(error)
        is_regular = step.denominator == 1
        span = math.floor(end) - math.ceil(start) if is_regular else math.floor(end - start)
        return Readers(step, start, span + 1)

    def output(self, position: Index, k: Index) -> Index:
        scale = math.lcm(self.step.denominator, self.start.denominator)
        scaled = position * int(self.step * scale) + int(self.start * scale)
        return ceil_divide(scaled, as_index(scale)) + k


def gathered(
    graph: Graph,
    grad: Tensor,
    dim: int,
    readers: Readers,
    taps: Callable[[Index], Sequence[tuple[Index, Value]]],
    dtype: DType,
) -> Tensor:
    """`grad`, with `dim` at the input's extent. `taps` gives an output's inputs and weights."""
    inputs, outputs = graph.result.shape[dim], grad.shape[dim]

    def weight(at: Point) -> Value:
        """NaN for an output that does not read the input: a weight of 0 would pass a NaN on."""
        k, position = at
        output = readers.output(position, k)
        total: Value = const(0, dtype)
        is_read: Value = FALSE
        for source, share in taps(output):
            hits = index_value(source, DType.I64).eq(index_value(position, DType.I64))
            total, is_read = total + select(hits, share, 0), is_read | hits
        return select(is_read & in_range(output, 0, outputs), total, math.nan)

    weights = graph.pointwise((readers.count, inputs), weight)

    def terms(at: Point, k: Point) -> list[Value]:
        output, share = readers.output(at[dim], *k), weights[*k, at[dim]]
        element = grad.load(replaced(at, dim, output), in_range(output, 0, outputs))
        return [select(share.isnan(), 0, element.to(dtype) * share)]

    shape, adding = replaced(grad.shape, dim, inputs), simple("add", dtype)
    return reduce_rows(graph, shape, [readers.count], adding, terms, unroll=_MOST_UNROLLED)[0]
