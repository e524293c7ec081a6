"""Attention's operators: each is a library call, together with the node that defines it."""

from __future__ import annotations

import math

import torch

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.index import exact_quotient, row_major
from polyfuse.core.ir.scalar import apply, at_least, index_value, select
from polyfuse.core.lowering.common import aten, is_wanted
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.matmuls import multiply_into
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

_OPERATOR = aten._scaled_dot_product_flash_attention_for_cpu.default

# A `bmm` of weights and values, in which a value whose weight is 0 need not be read.
_OPERATORS = torch.library.Library("polyfuse", "FRAGMENT")
_OPERATORS.define("weigh(Tensor weights, Tensor values) -> Tensor")
_OPERATORS.impl("weigh", torch.bmm, "CompositeExplicitAutograd")
WEIGH = torch.ops.polyfuse.weigh.default


@lowers(WEIGH)
def weigh(graph: Graph, weights: Tensor, values: Tensor) -> Tensor:
    out = graph.empty(graph.result.shape, values.dtype, row_major(graph.result.shape))
    multiply_into(graph, out, weights, values, skips_zeros=True)
    return Tensor.of(out)


@lowers(_OPERATOR)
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
    (batches, heads, queries, depth), (shared, keys), width = q.shape, k.shape[1:3], v.shape[3]
    group, dtype = exact_quotient(heads, shared), q.dtype.arithmetic
    # The library's backward pass wants its own statistics.
    if dropout_p or is_wanted(graph, 1) or group is None or k.shape[0] != batches:
        raise Unsupported("only the library computes this")
    if 0 in (q.numel, k.numel) or (attn_mask and attn_mask.dtype not in (dtype, q.dtype)):
        raise Unsupported("only the library knows what to make of these operands")
    given = {x: graph.operand(x) for x in (q, k, v, attn_mask) if x is not None}
    args = [given[x] for x in (q, k, v)]
    q = q.as_held_in(given[q])
    k = _of_shape(graph, k, given[k], (batches, shared, keys, depth))
    v = _of_shape(graph, v, given[v], (batches, shared, keys, width))
    out = graph.empty(graph.result.shape, q.dtype, graph.result.strides, Role.RESULT)
    if (factor := scale) is None and depth.static is not None:
        factor = 1 / math.sqrt(depth.static)
    builder = NestBuilder([batches, shared, group, queries, width], graph.operator.origin)
    batch, kv_head, member, query, column = builder.at
    head = kv_head * group + member
    with builder.stage([keys]) as (key,):
        with builder.stage([depth]) as (d,):
            score = builder.dot(q.load([batch, head, query, d]), k.load([batch, kv_head, key, d]))
        if factor is None:
            score = score * (1 / apply("sqrt", index_value(depth, dtype)))
        else:
            score = score * graph.scalar(factor, dtype)
        if attn_mask is not None:
            score = score + attn_mask.as_held_in(given[attn_mask])[batch, head, query, key]
        if is_causal:
            score = select(at_least(query, key), score, dtype.lowest)
        mean, *_ = builder.attend(score, v.load([batch, kv_head, key, column]), skips_hidden=True)
    builder.store(out, [batch, head, query, column], mean.to(out.dtype))
    named = {"attn_mask": attn_mask and given[attn_mask], "scale": scale}
    graph.library(
        str(_OPERATOR),
        [*args, dropout_p, is_causal],
        named,
        results=[out, None],
        definition=builder,
    )
    return Tensor.of(out), None


def _of_shape(graph: Graph, x: Tensor, held: Buffer, shape: Point) -> Tensor:
    """`x` with this shape, checked at run time: tracing gives keys and values separate lengths."""
    if x.shape == shape:
        return x.as_held_in(held)
    for own, wanted in zip(x.shape, shape, strict=True):
        for excess in own - wanted, wanted - own:
            graph.require_size(excess, RuntimeError, "the operands of attention differ in size")
    return Tensor.of(held.view(graph.name(f"{held.name}_view"), shape, held.strides, held.offset))
