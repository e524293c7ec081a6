"""Matrix multiplications: each is a library call, together with the contraction that defines it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.index import nonnegative, row_major
from polyfuse.core.ir.scalar import Value
from polyfuse.core.lowering.arithmetic import add, multiply
from polyfuse.core.lowering.common import aten, widened
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.pooling import reduce_windows
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

_NAMES = {(2, False): "mm", (2, True): "addmm", (3, False): "bmm", (3, True): "baddbmm"}


def _matrix(graph: Graph, x: Tensor) -> Tensor:
    """An operand of GEMM, which takes either order of rows and columns, and gaps between them."""
    if (layout := x.layout()) is not None:
        (rows, columns), (down, across) = x.shape[-2:], layout[0][-2:]
        by_rows = (across == 1 or columns == 1) and (rows == 1 or down.hint >= columns.hint)
        by_columns = (down == 1 or rows == 1) and (columns == 1 or across.hint >= rows.hint)
        if by_rows or by_columns:
            return x
    return graph.laid_out(x, row_major(x.shape))


def multiply_into(
    graph: Graph, out: Buffer, *operands: Tensor, skips_zeros: bool = False, **scales: Scalar
) -> None:
    """`out = beta * bias + alpha * a @ b`, where `operands` are an optional bias, `a` and `b`.

    With `skips_zeros`, a term in which `a` is 0 is not needed.
    """
    *bias, a, b = operands
    bias, a, b = [graph.laid_out(x) for x in bias], _matrix(graph, a), _matrix(graph, b)
    builder = None
    if not out.dtype.is_bool:
        builder = NestBuilder(out.shape, graph.operator.origin)
        *batch, row, column = builder.at
        with builder.stage([a.shape[-1]]) as (k,):
            left = a.load([*batch, row, k])
            needed = widened(left).ne(0) if skips_zeros else None
            total = builder.dot(left, b.load([*batch, k, column]), needed=needed)
        total = _scaled(graph, bias, **scales)(builder.at, total.to(out.dtype.arithmetic))
        builder.store(out, builder.at, total.to(out.dtype))
    name, args = _NAMES[a.rank, bool(bias)], [graph.as_buffer(x) for x in (*bias, a, b)]
    graph.library(f"aten.{name}.out", args, scales, out=out, definition=builder)


@lowers(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
def matmul(graph: Graph, *operands: Tensor, **scales: Scalar) -> Tensor:
    _require_plain(operands, **scales)
    *bias, a, b = operands
    shape = graph.result.shape
    if nonnegative(1 - a.shape[-1]) or any(extent == 0 for extent in shape):
        whole = (*shape, a.shape[-1])
        left = a.reindex(whole, lambda at: (*at[:-2], at[-1]))
        right = b.reindex(whole, lambda at: (*at[:-3], at[-1], at[-2]))
        return _in_loops(graph, left, right, *bias, **scales)
    out = graph.empty(shape, graph.result.dtype, row_major(shape))
    multiply_into(graph, out, *operands, skips_zeros=False, **scales)
    return Tensor.of(out)


def _scaled(
    graph: Graph, bias: Sequence[Tensor], beta: Scalar = 1, alpha: Scalar = 1
) -> Callable[[Point, Value], Value]:
    """`beta * bias + alpha * total`, where there is one bias or none."""

    def finish(at: Point, total: Value) -> Value:
        total = multiply(total, graph.scalar(alpha, total.dtype))
        if not bias or beta == 0:
            return total
        return add(total, multiply(bias[0][at].to(total.dtype), graph.scalar(beta, total.dtype)))

    return finish


def _in_loops(graph: Graph, a: Tensor, b: Tensor, *bias: Tensor, **scales: Scalar) -> Tensor:
    """The sum of `a * b` over the last dimension of both, scaled and with its bias."""

    def term(at: Point, k: Point) -> Value:
        dtype = graph.result.dtype
        return multiply(*[widened(x.load((*at, *k)).to(dtype)) for x in (a, b)])

    return reduce_windows(graph, "add", a.shape[-1:], term, _scaled(graph, bias, **scales))


def _require_plain(operands: Sequence[Tensor], alpha: Scalar = 1, beta: Scalar = 1) -> None:
    """The library refuses mixed types, and may leave its factors unread if `alpha` is 0."""
    if len({x.dtype for x in operands}) > 1 or alpha == 0:
        raise Unsupported("only the library knows what to make of this matmul")


@lowers(aten.dot, aten.vdot, aten.mv, aten.addmv)
def vector_matmul(graph: Graph, *operands: Tensor, **scales: Scalar) -> Tensor:
    """A matmul with a vector is bound by memory, so loops match a library, and they fuse."""
    _require_plain(operands, **scales)
    *bias, a, b = operands
    return _in_loops(graph, a, b, *bias, **scales)


@lowers(aten.addr)
def add_outer_product(graph: Graph, bias: Tensor, a: Tensor, b: Tensor, **scales: Scalar) -> Tensor:
    left, right = a.reshape([a.numel, 1, 1]), b.reshape([b.numel, 1])
    return _in_loops(graph, left, right, bias, **scales)
