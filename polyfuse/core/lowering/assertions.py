"""Operators with no result: assertions on a tensor's value, and `keep`."""

import torch

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.lowering.common import aten
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import lowers
from polyfuse.core.lowering.tensor import Tensor

# `keep` does nothing, but tracing may drop neither it nor what makes its operand.
_OPERATORS = torch.library.Library("polyfuse", "FRAGMENT")
_OPERATORS.define("keep(Tensor x) -> ()")
_OPERATORS.impl("keep", lambda x: None, "CompositeExplicitAutograd")
KEEP = torch.fx.has_side_effect(torch.ops.polyfuse.keep.default)


@lowers(KEEP)
def keep(graph: Graph, x: Tensor) -> list[Tensor]:
    return []


@lowers(aten._assert_async.msg)
def assert_true(graph: Graph, x: Tensor, message: str) -> list[Tensor]:
    """A check in a kernel, so the host need not wait for the value."""
    graph.require(x.shape, lambda at: x[at].to(DType.BOOL), message)
    return []
