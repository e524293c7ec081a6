"""A quick way through the `autograd.Function` that AOTAutograd makes of a training graph.

That function, and the wrappers around it, ask on every call about aliases, mutations, subclasses
and generators. For most graphs the answers are all no, and the asking is most of a small step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._functorch._aot_autograd import runtime_wrappers

from polyfuse.core.torch_internals.aot_autograd import GraphFacts

_PLAIN = torch.Tensor, torch.nn.Parameter, int
# All that the usual forward pass leaves for the backward pass, or for compiled autograd.
_KEPT = {"symints", "opaque_objects", "_tensors_no_vc_check"}


def shortcut(inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any] | None:
    """A function that does what AOTAutograd's just did to these inputs, if that was plain."""
    if not torch.is_grad_enabled() or any(type(x) not in _PLAIN for x in (*inputs, *outputs)):
        return None
    followed = [at for at, x in enumerate(outputs) if getattr(x, "requires_grad", False)]
    context: Any = outputs[followed[0]].grad_fn if followed else None
    usual = getattr(context, "_forward_cls", None)
    if usual is None or usual.__module__ != runtime_wrappers.__name__:
        return None
    # An input that is handed back keeps the node of the graph that made it, which is another.
    if any(
        outputs[at].grad_fn is not context or outputs[at] is x for at in followed for x in inputs
    ):
        return None
    metadata, wanted = usual.metadata, tuple(getattr(x, "requires_grad", False) for x in inputs)
    is_plain = (
        not GraphFacts(metadata).has_aliases_or_effects
        and usual.maybe_subclass_metadata is None
        and not metadata.is_rng_op_functionalized
        and not metadata.num_backward_tokens
        and not runtime_wrappers._should_disable_saved_tensors_hooks()  # They are in the graph.
        and len(metadata.subclass_tangent_meta) == len(followed)
        and context.needs_input_grad == wanted  # The wrappers detach an input that gets none.
        and vars(context).keys() - {"_external_objects"} == _KEPT
        and not vars(context).get("_external_objects")  # Streams and events, from torch 2.14 on.
        and not (context.opaque_objects or context._tensors_no_vc_check)
    )
    if not is_plain:
        return None
    apply = _lean(usual, len(outputs), followed).apply
    # Dynamo finds on a tensor which of its sizes the graph that made it had as symbols.
    marks = [
        (at, name, frozenset(dimensions))
        for at, x in enumerate(outputs)
        for name, dimensions in getattr(x, "__dict__", {}).items()
    ]

    def marking(*arguments: Any) -> Any:
        results = apply(*arguments)
        for at, name, dimensions in marks:
            setattr(results[at], name, set(dimensions))
        return results

    return marking if marks else apply


def _lean(usual: Any, count: int, followed: Sequence[int]) -> Any:
    """A subclass, so that compiled autograd and any unusual backward pass find what they expect."""
    metadata, run_forward = usual.metadata, usual.compiled_fw
    saved = metadata.tensors_saved_for_backwards_with_vc_check_slice
    sizes, views = metadata.symints_saved_for_backwards_slice, metadata.unsafe_view_out_indices
    layouts = [x.memory_format for x in metadata.subclass_tangent_meta]
    tensors = (
        at for at, x in enumerate(metadata.output_info) if x.raw_type not in (int, torch.SymInt)
    )
    unfollowed = [at for at in tensors if at not in followed]
    is_boxed = getattr(usual, "boxed_grads_call", False)
    run_backward = None

    class CompiledFunction(usual):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
            made = run_forward([*inputs])
            context.save_for_backward(*[x.detach() if x._is_view() else x for x in made[saved]])
            context.symints, context.opaque_objects = made[sizes], []
            context._tensors_no_vc_check, context._materialize_non_diff_grads = [], False
            outputs = [*made[:count]]
            for at in views:
                outputs[at] = torch.ops.aten._unsafe_view(outputs[at], outputs[at].shape)
            if unfollowed:
                context.mark_non_differentiable(*[outputs[at] for at in unfollowed])
            return tuple(outputs)

        @staticmethod
        @torch._dynamo.disable  # type: ignore[untyped-decorator]
        def backward(context: Any, *given: Any) -> Any:
            nonlocal run_backward
            gradients = given[0] if is_boxed else given
            if run_backward is None or not _is_ordinary([gradients[at] for at in followed]):
                results = usual.backward(context, *given)
                run_backward = eval_frame.innermost_fn(usual.compiled_bw)
                return results
            inputs = [*context.symints, *context.saved_tensors]
            for at, layout in zip(followed, layouts, strict=True):
                inputs.append(
                    runtime_wrappers.coerce_to_expected_memory_format(gradients[at], layout)
                )
            # The program frees each tensor after its last use, if nothing else holds it.
            context.maybe_clear_saved_tensors()
            if is_boxed:
                gradients.clear()
            return tuple(run_backward(inputs))

    return CompiledFunction


def _is_ordinary(gradients: Sequence[Any]) -> bool:
    for gradient in gradients:
        if type(gradient) is not torch.Tensor:
            return False
    if torch.is_grad_enabled() or torch.are_deterministic_algorithms_enabled():
        return False
    return torch._C._functorch.peek_interpreter_stack() is None
