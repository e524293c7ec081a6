"""Other ways to write attention's softmax, rewritten as the one that is fused with its gradient.

Those are a softmax after subtracting the maximum, one spelt with `exp` and `sum`, and one with
*sinks*: extra scores that take a share of each row and weigh no value.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from polyfuse.core.capture.eager.dry_run import DryRun
from polyfuse.core.capture.nodes import aten, storage_of
from polyfuse.core.capture.rewrites.calls import MATMULS, arguments_of, is_cast
from polyfuse.core.capture.rewrites.written_out import softmax_and_statistics

_DROPOUTS = torch.nn.functional.dropout, torch.dropout


def simplify_softmaxes(module: GraphModule, run: DryRun) -> None:
    has_changed = False
    for mixing in [node for node in module.graph.nodes if node.target in MATMULS]:
        if mixing.kwargs or len(mixing.all_input_nodes) != 2:
            continue
        weights = _before_casts(mixing.args[0], run)
        if weights is None or run.tensor(weights).dim() < 3:
            continue
        if _is_changed_later(weights, weights, run):
            continue
        if _rewrite_plain(weights, run) or _rewrite_sinks(weights, mixing, run):
            has_changed = True
    if has_changed:
        module.recompile()


def _before_casts(node: Any, run: DryRun) -> Any:
    """Go back through casts and dropout, whose results nothing else uses."""
    while run.tensor(node) is not None and len(node.users) == 1:
        if node.target not in _DROPOUTS and not is_cast(node, run):
            return node
        node = node.args[0]
    return None


def _rewrite_plain(weights: Node, run: DryRun) -> bool:
    given = _softmax_input(weights, run) or _spelt_softmax_input(weights, run)
    if given is None or (scores := _unshifted(given, run)) is given:
        return False
    if _is_changed_later(scores, given, run) or not _are_tracked_alike(run, scores, given, weights):
        return False
    with weights.graph.inserting_before(weights):
        weights.replace_all_uses_with(_call(weights, _softmax, scores, run.values[weights].dtype))
    return True


def _rewrite_sinks(weights: Node, mixing: Node, run: DryRun) -> bool:
    cut = arguments_of(weights, run, aten.slice.Tensor)
    softmax = _before_casts(weights.args[0], run) if cut else None
    if cut is None or (given := _softmax_input(softmax, run)) is None:
        return False
    joined = _unshifted(given, run)
    if not _is_along_rows(arguments_of(joined, run, aten.cat.default), run.tensor(joined)):
        return False
    match joined.args:
        case ([Node() as scores, Node() as sinks], *_):
            pass
        case _:
            return False
    whole, kept = run.tensor(scores), run.tensor(weights)
    if whole is None or str(whole.shape) != str(kept.shape) or 0 in whole.shape:
        return False
    is_first_part = _is_along_rows(cut, kept) and cut["start"] in (0, None) and cut["step"] == 1
    if not is_first_part or any(_is_changed_later(x, joined, run) for x in (scores, sinks, joined)):
        return False
    if run.tensor(mixing) is None or run.tensor(mixing).dim() < kept.dim():
        return False
    if not _are_tracked_alike(run, joined, given, weights, mixing.args[0]):
        return False
    graph = weights.graph
    with graph.inserting_before(weights):
        both = _call(weights, _beside_sinks, scores, sinks, kept.dtype, kept.requires_grad)
        new, share = (graph.call_function(operator.getitem, (both, n)) for n in (0, 1))
    weights.replace_all_uses_with(new)
    with graph.inserting_after(mixing):
        scaled = _call(mixing, _scaled, mixing, share)
    mixing.replace_all_uses_with(scaled, lambda user: user is not scaled)
    return True


def _call(like: Node, function: Any, *args: Any) -> Node:
    node = like.graph.call_function(function, args)
    node.meta = {name: note for name, note in like.meta.items() if name != "example_value"}
    return node


def _is_along_rows(arguments: Mapping[str, Any] | None, tensor: Tensor | None) -> bool:
    if arguments is None or tensor is None:
        return False
    last = tensor.dim() - 1
    return arguments["dim"] in (-1, last, [-1], [last]) and arguments.get("keepdim", True)


def _operand(node: Any, run: DryRun, *operators: Any) -> Node | None:
    """The one tensor that the node applies such an operator to, along its last dimension."""
    match node.all_input_nodes if isinstance(node, Node) else []:
        case [x] if _is_along_rows(arguments_of(node, run, *operators), run.tensor(x)):
            return x if run.values[x].is_floating_point() else None
    return None


def _softmax_input(node: Any, run: DryRun) -> Node | None:
    return _operand(node, run, aten._softmax.default)


def _spelt_softmax_input(node: Node, run: DryRun) -> Node | None:
    """`x`, if it is `exp(x) / exp(x).sum(-1, keepdim=True)`."""
    if arguments_of(node, run, aten.div.Tensor) is None or len(node.args) != 2:
        return None
    powers, total = node.args
    if _operand(total, run, aten.sum.dim_IntList) is not powers or not isinstance(powers, Node):
        return None
    if arguments_of(powers, run, aten.exp.default) is None:
        return None
    is_changed = any(_is_changed_later(x, powers, run) for x in node.all_input_nodes)
    is_usual = not is_changed and _are_tracked_alike(run, powers, total)
    return powers.all_input_nodes[0] if is_usual else None


def _unshifted(node: Node, run: DryRun) -> Node:
    """`x`, if it is `x - x.amax(-1, keepdim=True)`; else the node itself."""
    difference = arguments_of(node, run, aten.sub.Tensor)
    if difference is None or difference["alpha"] != 1 or len(node.args) != 2:
        return node
    scores, top = node.args[0], _undetached(node.args[1])
    if isinstance(top, Node) and top.target is operator.getitem and top.args[1] == 0:
        source = _operand(top := top.args[0], run, aten.max.dim)
    else:
        source = _operand(top, run, aten.amax.default)
    if (
        not (isinstance(scores, Node) and isinstance(top, Node))
        or _undetached(source) is not scores
    ):
        return node
    shift = node.all_input_nodes[-1]
    return node if any(_is_changed_later(x, top, run) for x in (scores, shift, node)) else scores


def _undetached(node: Any) -> Any:
    return node.args[0] if isinstance(node, Node) and node.target == "detach" else node


def _are_tracked_alike(run: DryRun, *steps: Any) -> bool:
    """They are not if one of them ran under `no_grad`."""
    return len({run.values[node].requires_grad for node in steps}) == 1


def _is_changed_later(node: Node, start: Node, run: DryRun) -> bool:
    memory = storage_of(run.values[node])
    writers = (call.node for call in run.calls for x in call.written if x.storage == memory)
    return any(writer.graph is not start.graph or writer > start for writer in writers)


def _softmax(scores: Tensor, dtype: torch.dtype) -> Tensor:
    return scores.softmax(-1, dtype=torch.promote_types(scores.dtype, dtype)).to(dtype)


class _LogSumExp(torch.autograd.Function):
    """Given the weights, its gradient is 0 and not NaN for a row that sees no key."""

    @staticmethod
    def forward(context: Any, scores: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(weights)
        return scores.logsumexp(-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[..., None] * context.saved_tensors[0], None


def _beside_sinks(
    scores: Tensor, sinks: Tensor, dtype: torch.dtype, is_tracked: bool
) -> tuple[Tensor, Tensor]:
    """The softmax of the scores alone, and the share of each row that the sinks leave to them."""
    wide = torch.promote_types(torch.result_type(scores, sinks), torch.float32)
    scores, sinks = (x.to(wide) if is_tracked else x.detach().to(wide) for x in (scores, sinks))
    if is_tracked:
        weights = aten._safe_softmax(scores, -1)
        log_sum_exp = _LogSumExp.apply(scores, weights.detach())
    else:
        weights, log_sum_exp, _ = softmax_and_statistics(scores)
    shares = torch.cat([log_sum_exp[..., None], sinks], -1).softmax(-1)
    return weights.to(dtype), shares[..., :1]


def _scaled(mixed: Tensor, share: Tensor) -> Tensor:
    return (mixed * share).to(mixed.dtype)
