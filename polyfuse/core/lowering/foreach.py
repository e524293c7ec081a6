"""`_foreach_*` operators: a kernel for each tensor, which the fuser joins into a few."""

from __future__ import annotations

from functools import partial
from typing import Any

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.lowering.common import aten, giving
from polyfuse.core.lowering.elementwise import map_elements
from polyfuse.core.lowering.functions import power
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.registry import Lowering, Unsupported, lowering_of, lowers
from polyfuse.core.lowering.tensor import Tensor

_SAME_NAME = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc
    exp expm1 floor frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg reciprocal
    round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""


def _single(packet: Any, graph: Graph, *args: Any, **kwargs: Any) -> Any:
    lowering = lowering_of(packet) or lowering_of(packet.default)
    assert lowering is not None
    return lowering(graph, *args, **kwargs)


def _for_each(lowering: Lowering, graph: Graph, *args: Any, **kwargs: Any) -> list[Tensor]:
    if any(isinstance(arg, Tensor) and arg.numel != 1 for arg in args):
        raise Unsupported("its numbers come in a tensor")
    results = []
    for n, spec in enumerate(graph.operator.results):
        own = [arg[n] if isinstance(arg, (list, tuple)) else arg for arg in args]
        with giving(graph, spec):
            results.append(lowering(graph, *own, **kwargs))
    return results


for _name in _SAME_NAME.split():
    if hasattr(aten, f"_foreach_{_name}"):
        lowers(getattr(aten, f"_foreach_{_name}"))(
            partial(_for_each, partial(_single, getattr(aten, _name)))
        )


@lowers(aten._foreach_norm)
def norms(
    graph: Graph, tensors: list[Tensor], order: Scalar = 2, dtype: Any = None
) -> list[Tensor]:
    return _for_each(partial(_single, aten.linalg_vector_norm), graph, tensors, order)


@lowers(aten._foreach_pow)
def powers(graph: Graph, *args: Any) -> list[Tensor]:
    """A GPU has one kernel for lists of dense tensors, which rounds nothing but its result."""
    layouts = [*graph.operator.results, *graph.operator.arguments.values()]
    is_dense = all(x and Buffer("", x.dtype, x.shape, x.strides).is_dense for x in layouts)
    if graph.on_host or not is_dense or len({x.dtype for x in layouts if x}) > 1:
        return _for_each(partial(_single, aten.pow), graph, *args)
    return _for_each(lambda graph, *own: map_elements(graph, power, own), graph, *args)
