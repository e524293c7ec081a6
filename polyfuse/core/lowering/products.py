"""Matrix products as kernels, for targets that do their own multiplying."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import Index, product, row_major
from polyfuse.core.ir.products import matrix_sum
from polyfuse.core.ir.scalar import Value
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.tensor import Point, Tensor

# Below these, tiles are mostly empty, or the library's call is quicker than a kernel's build.
_SHORTEST_SIDE = 8
_FEWEST_MULTIPLICATIONS = 1 << 18


def is_generated(graph: Graph, operands: Sequence[Tensor], *sides: Index) -> bool:
    """Whether to make a kernel of a product of these batches, rows, columns and depth of a run."""
    *_, rows, columns, depth = sides
    dtype = operands[0].dtype
    return (
        dtype in graph.capabilities.products
        and all(operand.dtype is dtype and operand.numel != 0 for operand in operands)
        and not graph.options.checked  # A check on each access would make it many times slower.
        and rows.hint > 1
        and min(columns.hint, depth.hint) >= _SHORTEST_SIDE
        and product(sides).hint >= _FEWEST_MULTIPLICATIONS
    )


def matrix_product(
    graph: Graph, a: Buffer, b: Buffer, finish: Callable[[Point, Value], Value]
) -> Tensor:
    *batches, rows, columns = shape = graph.result.shape
    depth = a.shape[-1]
    a, b = sized(graph, a, (*batches, rows, depth)), sized(graph, b, (*batches, depth, columns))
    out = graph.empty(shape, a.dtype, row_major(shape))
    with graph.nest(shape) as builder:
        builder.store(out, builder.at, finish(builder.at, matrix_sum(builder, a, b)).to(out.dtype))
    return Tensor.of(out)


def sized(graph: Graph, x: Buffer, shape: Point) -> Buffer:
    """`x` with the product's own names for its sizes, so that its accesses are proved."""
    return x if x.shape == shape else x.view(graph.name(x.name), shape, x.strides, x.offset)
