"""`_foreach_*` operators: a kernel for each tensor, which the fuser joins into a few."""

from __future__ import annotations

from functools import partial
from typing import Any

from polyfuse.core.lowering.common import aten, giving
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.registry import Unsupported, lowering_of, lowers
from polyfuse.core.lowering.tensor import Tensor

_SAME_NAME = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc
    exp expm1 floor frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg pow reciprocal
    round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""


def _for_each(packet: Any, graph: Graph, *args: Any, **kwargs: Any) -> list[Tensor]:
    lowering = lowering_of(packet) or lowering_of(packet.default)
    assert lowering is not None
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
        lowers(getattr(aten, f"_foreach_{_name}"))(partial(_for_each, getattr(aten, _name)))


@lowers(aten._foreach_norm)
def norms(
    graph: Graph, tensors: list[Tensor], order: Scalar = 2, dtype: Any = None
) -> list[Tensor]:
    return _for_each(aten.linalg_vector_norm, graph, tensors, order)
