"""Recognising nodes of Dynamo's graph by the ATen calls that they make, however they are spelt."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.capture.nodes import aten

MATMULS = torch.matmul, operator.matmul, "matmul", torch.bmm, "bmm"
_CASTS = "to", "type", "type_as", "float", "half", "bfloat16"


def is_cast(node: Node, run: DryRun) -> bool:
    """Whether it gives its first argument as floats of 16 bits or more, on the same device."""
    if node.target not in _CASTS:
        return False
    before, after = run.tensor(node.args[0]), run.tensor(node)
    if before is None or after is None or before.device != after.device:
        return False
    return all(x.is_floating_point() and x.itemsize > 1 for x in (before, after))


def arguments_of(node: Any, run: DryRun, *operators: Any) -> Mapping[str, Any] | None:
    """Those of the node's one call besides casts, if that is of one of these operators."""
    calls = run.calls_of(node) if isinstance(node, Node) else []
    match [call for call in calls if call.operator is not aten._to_copy.default]:
        case [call] if call.operator in operators:
            return call.arguments
    return None
