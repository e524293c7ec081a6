"""Eager PyTorch with each operator computed in float64, and its results rounded as usual.

Some of eager's kernels add in half precision, and are then further from the truth than Polyfuse.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.node import map_aggregate

from polyfuse.core.torch_internals.dispatcher import schema_of


class Widening(Interpreter):
    def run_node(self, node: Node) -> Any:
        plain = super().run_node(node)
        schema = schema_of(node.target)
        if schema is None or schema.is_mutable:
            return plain
        if any(result.alias_info for result in schema.returns):
            return plain
        args, kwargs = map_aggregate(self.fetch_args_kwargs_from_env(node), _widened)
        try:
            wide = self.call_function(node.target, args, kwargs)
        except (RuntimeError, ValueError):  # There is no such kernel for float64.
            return plain
        pairs = zip(plain, wide, strict=True) if isinstance(plain, tuple) else [(plain, wide)]
        for rounded, exact in pairs:
            if _is_float(rounded) and _is_float(exact) and rounded.shape == exact.shape:
                rounded.copy_(exact)
        return plain


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _widened(x: Any) -> Any:
    if isinstance(x, torch.dtype) and x.is_floating_point:
        return torch.float64
    return x.double() if _is_float(x) else x
