"""Attention and its gradients, with sides that no block divides, and masks that hide whole ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from polyfuse_conformance.bench import Bench, Case
from polyfuse_conformance.eager import Trial
from polyfuse_conformance.programs.guarantees import expect_index_error

_QUERIES, _KEYS, _DEPTH = 131, 277, 24


def cases() -> Iterator[Case]:
    checks: dict[str, Callable[[Bench], None]] = {
        f"{check.__name__}/{name}": partial(check, dtype)
        for check in (ragged_edges, hidden_rows, bad_page)
        for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16))
    }
    for name, run in checks.items():
        yield Case(f"programs/attention/{name}", run, name == "bad_page/f32")


def _normal(bench: Bench, dtype: torch.dtype, *shape: int) -> Tensor:
    return (torch.randn(shape, device=bench.device) / 2).to(dtype)


def _trained(bench: Bench, dtype: torch.dtype) -> list[Tensor]:
    """Queries, keys and values. Two heads share the last two."""
    shapes = (2, _QUERIES, _DEPTH), (1, _KEYS, _DEPTH), (1, _KEYS, _DEPTH)
    return [_normal(bench, dtype, *shape).requires_grad_() for shape in shapes]


def _distances(device: torch.device) -> Tensor:
    return torch.arange(_QUERIES, device=device)[:, None] - torch.arange(_KEYS, device=device)


def ragged_edges(dtype: torch.dtype, bench: Bench) -> None:
    def capped(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        scores = 3 * torch.tanh(q @ k.mT / 5) + bias
        return scores.masked_fill(_distances(q.device) < -10, -math.inf).softmax(-1) @ v

    bias = _normal(bench, dtype, _KEYS).requires_grad_()
    Trial(bench, capped, grad=True).check(*_trained(bench, dtype), bias)


def hidden_rows(dtype: torch.dtype, bench: Bench) -> None:
    """A row with no key is 0, as under PyTorch's own attention, and has no gradient."""

    def masked(q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> Tensor:
        scores = torch.where(seen, q @ k.mT / 4, -math.inf)
        weights: Tensor = torch.ops.aten._safe_softmax(scores, -1)
        return weights @ v

    trial, window = Trial(bench, masked, grad=True), _distances(bench.device).abs() < 40
    window[:70], window[99] = False, False
    for seen in window, torch.zeros_like(window), torch.ones_like(window):
        trial.check(*_trained(bench, dtype), seen)


def bad_page(dtype: torch.dtype, bench: Bench) -> None:
    """A bad page number raises even past the filled part, where no key is read."""

    def paged(q: Tensor, keys: Tensor, values: Tensor, pages: Tensor, filled: Tensor) -> Tensor:
        k, v = (cache[pages].flatten(1, 2) for cache in (keys, values))
        is_empty = torch.arange(k.shape[1], device=k.device) >= filled[:, None, None]
        return (q @ k.mT / 6).masked_fill(is_empty, -math.inf).softmax(-1) @ v

    trial, filled = Trial(bench, paged), torch.tensor([290, 5], device=bench.device)
    given = [_normal(bench, dtype, *shape) for shape in ((2, 4, 32), *[(40, 16, 32)] * 2)]
    pages = torch.randperm(40, device=bench.device)[:38].view(2, 19) - 20
    trial.check(*given, pages, filled)
    for place, number in ((0, 3), 40), ((1, 18), -41):
        bad = pages.clone()
        bad[place] = number
        expect_index_error(trial, *given, bad, filled)
    trial.check(*given, pages, filled)
