"""The error for a second pass through a gradient that was compiled without its own derivatives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.errors import PolyfuseError
from polyfuse.core.torch_internals import autograd


class FirstOrderOnly(Exception):
    """The graph has this, which only AOTAutograd can compile."""


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, obstacle: str | None, count: int, *tensors: Tensor) -> Any:
        ctx.obstacle = obstacle
        return tuple([x.detach() for x in tensors[:count]])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        start = "a second backward pass through a compiled function"
        if ctx.obstacle is None:
            raise PolyfuseError(f"{start} (double backward) needs the option higher_order=True")
        raise PolyfuseError(f"{start} cannot be made, because it has {ctx.obstacle}")


def refusing_second_pass(
    gradients: Sequence[Any], sources: Sequence[Any], obstacle: str | None = None
) -> tuple[Any, ...]:
    """The gradients, which raise if a pass leads through them towards any of the `sources`."""
    places = [n for n, x in enumerate(gradients) if isinstance(x, Tensor)]
    tensors = [x for x in (*gradients, *sources) if isinstance(x, Tensor)]
    marked = dict(zip(places, _Refusal.apply(obstacle, len(places), *tensors), strict=True))
    return tuple([marked.get(n, x) for n, x in enumerate(gradients)])


def refuse_second_pass(node: Any, gradients: Sequence[Any], obstacle: str | None = None) -> Any:
    """For what the autograd `node` of a compiled function gives under `create_graph=True`.

    AOTAutograd ties those only to what it saved, so a second pass could miss them in silence.
    """
    leaves = [x.variable for x in autograd.reachable([node]) if hasattr(x, "variable")]
    return refusing_second_pass(gradients, leaves, obstacle)


@contextlib.contextmanager
def first_order_only(obstacle: str | None) -> Iterator[None]:
    """Give that error to the autograd functions that AOTAutograd makes meanwhile."""

    def refusing(usual: Callable[..., Any]) -> Callable[..., Any]:
        def backward(ctx: Any, *grads: Any) -> Any:
            if not torch.is_grad_enabled():
                return usual(ctx, *grads)
            return refuse_second_pass(ctx, usual(ctx, *grads), obstacle)

        return backward

    with autograd.changing_new_backwards(refusing):
        yield
