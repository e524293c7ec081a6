"""The CPU's fused attention as a kernel, for a target that generates its own."""

from __future__ import annotations

import math

from polyfuse.core.ir import combiners
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ZERO, exact_quotient
from polyfuse.core.ir.scalar import apply, at_least, const, index_value, load, select
from polyfuse.core.lowering.common import aten, is_wanted
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.library import matrix
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

F32 = DType.F32
# With fewer queries, packing the keys costs more than the product.
_SHORTEST_SIDE = 8


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    graph: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: Scalar | None = None,
) -> tuple[Tensor, None]:
    images, heads, queries, depth = q.shape
    shared, keys, width = v.shape[1:]
    group = exact_quotient(heads, shared)
    if (
        q.dtype not in graph.capabilities.attention
        or graph.options.checked
        or dropout_p
        or is_wanted(graph, 1)  # The library's backward pass wants its own statistics.
        or group is None
        or k.shape[0] != images
        or (attn_mask is not None and attn_mask.dtype not in (F32, q.dtype))
        or min(side.hint for side in (queries, keys, depth, width)) < _SHORTEST_SIDE
        or 0 in (images, heads)
    ):
        raise Unsupported("the library is faster")
    batches = images, shared, group
    a = _by_group(graph, q, (*batches, queries, depth), own=True)
    b = _by_group(graph, k, (*batches, keys, depth), own=False)
    c = _by_group(graph, v, (*batches, keys, width), own=False)
    out = graph.empty(graph.result.shape, q.dtype)
    if scale is None and depth.static is not None:
        scale = 1 / math.sqrt(depth.static)
    with graph.nest([*batches, queries, width]) as builder:
        *batch, query, column = builder.at
        image, head = batch[0], batch[1] * group + batch[2]
        with builder.stage([keys]) as (key,):
            with builder.stage([depth]) as (d,):
                term = load(a, [*batch, query, d]).to(F32) * load(b, [*batch, key, d]).to(F32)
                (score,) = builder.reduce(combiners.dot(F32), [term])
            factor = (
                1 / apply("sqrt", index_value(depth, F32))
                if scale is None
                else graph.scalar(scale, F32)
            )
            score = score * factor
            if attn_mask is not None:
                score = score + attn_mask[image, head, query, key]
            if is_causal:
                score = select(at_least(query, key), score, F32.lowest)
            state = [score, const(1, F32), load(c, [*batch, key, column]).to(F32)]
            top, total, mixed = builder.reduce(combiners.attend(F32), state)
        mean = select(top.eq(F32.lowest), mixed, mixed / total)
        builder.store(out, [image, head, query, column], mean.to(out.dtype))
    return Tensor.of(out), None


def _by_group(graph: Graph, x: Tensor, shape: Point, own: bool) -> Buffer:
    """`x` with its heads as groups, whose members have `own` matrices or else share one."""
    buffer = matrix(graph, x)
    image, head, *rest = buffer.strides
    steps = (head * shape[2], head) if own else (head, ZERO)
    return buffer.view(graph.name(buffer.name), shape, [image, *steps, *rest], buffer.offset)
