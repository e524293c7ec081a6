"""Which matmuls and attention the target has code for, and which it takes from oneDNN."""

from __future__ import annotations

from polyfuse.sdk import BlockAttention, DType, Index, Indirect, Kernel, Loop, Matmul, Route, loaded
from polyfuse.targets.xpu.limits import Limits
from polyfuse.targets.xpu.nodes import attention, decoding, few_rows
from polyfuse.targets.xpu.nodes.matmul import can_be_tiled
from polyfuse.targets.xpu.nodes.tiles import on_matrix_units

SHORTEST_SIDE, WIDEST_HEAD = 8, 256
_ATTENDED = DType.F16, DType.BF16, DType.F32
# With more rows, computed weights are better written out once. So are few of them.
_MOST_ROWS_ON_COMPUTED, _FEWEST_COMPUTED = 128, 1 << 14


def block_attention(nest: Loop, limits: Limits) -> BlockAttention | None:
    found = BlockAttention.of(nest)
    if found is None or any(x.dtype not in _ATTENDED for x in found.operands):
        return None
    if any(x.interval[1] > WIDEST_HEAD for x in _heads(found)):
        return None
    return found if decoding.shapes(found, limits) or attention.shapes(found, limits) else None


def _heads(form: BlockAttention) -> list[Index]:
    axes = form.column, *(product.depth for product in form.products)
    return [axis.extent for axis in axes if axis is not None]


def matmuls_of(nest: Loop) -> list[Matmul]:
    """Its dots, if there is code for them."""
    found = Matmul.all_of(nest)
    return found if found and (has_few_rows(found) or can_be_tiled(found)) else []


def has_few_rows(matmuls: list[Matmul]) -> bool:
    return all(x.dot.bounds is None and few_rows.has_few_rows(x) for x in matmuls)


def generates(kernel: Kernel, limits: Limits) -> bool:
    return all(matmuls_of(nest) or block_attention(nest, limits) for nest in kernel.nests)


def route(kernel: Kernel, limits: Limits) -> Route:
    routes = {_route(nest, limits) for nest in kernel.nests}
    return next(x for x in (Route.LIBRARY, Route.RACE, Route.GENERATE) if x in routes)


def _route(nest: Loop, limits: Limits) -> Route:
    if (form := block_attention(nest, limits)) is not None:
        is_wide = all(x.hint >= SHORTEST_SIDE for x in (form.key.extent, *_heads(form)))
        return Route.GENERATE if is_wide else Route.LIBRARY
    if not (matmuls := matmuls_of(nest)):
        return Route.LIBRARY
    if all(map(_is_bound_by_weights, matmuls)):
        return Route.GENERATE
    is_on_units = limits.has_matrix_units and on_matrix_units(matmuls[0].left.dtype)
    return Route.RACE if is_on_units or has_few_rows(matmuls) else Route.LIBRARY


def _is_bound_by_weights(matmul: Matmul) -> bool:
    """Whether reading the weights once, as they are stored, matters more than multiplying."""
    if len(matmul.stage.axes) > 1 or matmul.left.dtype.arithmetic is not DType.F32:
        return False
    _, rows, columns, depth = (extent.hint for extent in matmul.extents)
    loads = [x for x in map(loaded, (matmul.left, matmul.right)) if x is not None]
    if len(loads) == 2 and not any(
        isinstance(s, Indirect) for x in loads for s in x.address.symbols
    ):
        return matmul.has_vector and all(x.mask is None for x in loads)
    return (
        min(rows, columns) <= _MOST_ROWS_ON_COMPUTED
        and max(rows, columns) * depth >= _FEWEST_COMPUTED
    )
