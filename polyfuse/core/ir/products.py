"""The sums of a matrix product and of a convolution, as stages that `Loop.factors` recognises."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from polyfuse.core.ir import combiners
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.scalar import Value, both, in_range, load

# The stride, the padding and the dilation of each dimension.
Geometry = Sequence[Sequence[Index | int]]


def plain_geometry(rank: int, settings: Sequence[Any]) -> Geometry | None:
    """From ATen's arguments after the bias; None for a transposed or a grouped convolution."""
    *given, transposed, _, groups = settings
    if transposed or groups != 1:
        return None
    # One setting may serve all dimensions.
    return [[setting[dim % len(setting)] for setting in given] for dim in range(rank - 2)]


def matrix_sum(builder: NestBuilder, a: Buffer, b: Buffer) -> Value:
    """The builder's rows are the batches, then the result's rows and its columns."""
    *batch, row, column = builder.at
    with builder.stage([a.shape[-1]]) as (k,):
        return _sum(builder, load(a, [*batch, row, k]), load(b, [*batch, k, column]))


def convolution_rows(out: Buffer) -> list[Index]:
    images, filters, *places = out.shape
    return [images, *places, filters]


def convolve(
    builder: NestBuilder,
    x: Buffer,
    weight: Buffer,
    out: Buffer,
    geometry: Geometry,
    bias: Value | None = None,
) -> None:
    """The builder's rows are `convolution_rows(out)`."""
    image, *place, filter_ = builder.at
    with builder.stage([*weight.shape[2:], x.shape[1]]) as (*tap, channel):
        source = [
            at * stride - padding + offset * dilation
            for at, offset, (stride, padding, dilation) in zip(place, tap, geometry, strict=True)
        ]
        tests = [in_range(at, 0, n) for at, n in zip(source, x.shape[2:], strict=True)]
        pixel = load(x, [image, channel, *source], functools.reduce(both, tests, None))
        total = _sum(builder, pixel, load(weight, [filter_, channel, *tap]))
    total = total if bias is None else total + bias
    builder.store(out, [image, filter_, *place], total.to(out.dtype))


def _sum(builder: NestBuilder, left: Value, right: Value) -> Value:
    dtype = left.dtype.arithmetic
    return builder.reduce(combiners.dot(dtype), [left.to(dtype) * right.to(dtype)])[0]
