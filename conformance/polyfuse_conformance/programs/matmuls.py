"""The matmuls that a target may fuse through, at sizes just large enough that it would."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from polyfuse_conformance.bench import Bench, Case
from polyfuse_conformance.eager import Trial
from polyfuse_conformance.programs.guarantees import expect_index_error

_HALF = torch.bfloat16
_COLUMNS, _DEPTH = 200, 1408  # no multiple of a tile, nor of a step


def cases() -> Iterator[Case]:
    checks: dict[str, Callable[[Bench], None]] = {
        f"{body.__name__}/{rows}_rows": partial(packed_weights, body, rows)
        for body in (nibbles, words_down_columns, table)
        for rows in (1, 19)
    }
    for check_rows in (norm_before, rotary_and_cache_after):
        checks |= {f"{check_rows.__name__}/{n}_rows": partial(check_rows, n) for n in (1, 3)}
    for check in (misaligned_bytes, gate_and_up, integers, experts, bad_expert):
        checks[check.__name__] = check
    for name, run in checks.items():
        yield Case(f"programs/matmul/{name}", run, name in ("nibbles/1_rows", "bad_expert"))


def _small(bench: Bench, *shape: int, dtype: torch.dtype = _HALF) -> Tensor:
    return torch.randint(-4, 5, shape, device=bench.device).to(dtype)


def nibbles(words: Tensor, scales: Tensor) -> Tensor:
    packed = words.view(torch.uint8).view(_COLUMNS, -1)
    codes = torch.stack((packed & 15, packed >> 4), -1).view(_COLUMNS, -1, 128)
    return ((codes.to(_HALF) - 8) * scales[..., None]).flatten(1)


def words_down_columns(words: Tensor, scales: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    codes = (words.view(-1, 1, _COLUMNS) >> shifts[:, None] & 15).view(-1, 128, _COLUMNS)
    return ((codes - 8).to(_HALF) * scales.view(-1, 1, _COLUMNS)).flatten(0, 1).t()


def table(words: Tensor, scales: Tensor) -> Tensor:
    packed = words.view(torch.uint8).view(_COLUMNS, -1)
    codes = torch.stack((packed >> 4, packed & 15), -1).flatten(1)
    return scales.flatten()[:16][codes.int()]


def packed_weights(body: Callable[[Tensor, Tensor], Tensor], rows: int, bench: Bench) -> None:
    words = torch.randint(-(2**31), 2**31, (_COLUMNS * _DEPTH // 8,), device=bench.device).int()
    scales = torch.randn(_COLUMNS, _DEPTH // 128, device=bench.device).to(_HALF)
    trial = Trial(bench, lambda x, *stored: F.linear(x, body(*stored)).relu())
    trial.check(_small(bench, rows, _DEPTH), words, scales)


def misaligned_bytes(bench: Bench) -> None:
    def linear(x: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
        return F.linear(x[1:].view(3, 1001), weights[3:].view(-1, 1001).to(_HALF)) * scales

    weights = _small(bench, 3 + _COLUMNS * 1001, dtype=torch.int8)
    Trial(bench, linear).check(_small(bench, 1 + 3 * 1001), weights, _small(bench, _COLUMNS))


def gate_and_up(bench: Bench) -> None:
    def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    gate, up = (_small(bench, _COLUMNS, _DEPTH) / 64 for _ in range(2))
    Trial(bench, gated).check(_small(bench, 5, _DEPTH), gate, up)


def norm_before(rows: int, bench: Bench) -> None:
    def layer(x: Tensor, gain: Tensor, weights: Tensor) -> Tensor:
        return F.linear(F.rms_norm(x, (_DEPTH,), gain, 1e-5), weights)

    weights = _small(bench, _DEPTH) / 4, _small(bench, _COLUMNS, _DEPTH) / 64
    # Each row has a scale of its own, which the norm takes away exactly.
    sizes = 4 ** torch.arange(rows, device=bench.device)[:, None]
    signs = 2 * (_small(bench, rows, _DEPTH) > 0) - 1
    Trial(bench, layer).check((signs * sizes).to(_HALF), *weights)


def rotary_and_cache_after(rows: int, bench: Bench) -> None:
    heads, half, room = 5, 20, 7

    def step(x: Tensor, weights: Tensor, turns: Tensor, at: Tensor, *caches: Tensor) -> Tensor:
        q, k, v = (F.linear(x, w).view(rows, heads, 1, 2 * half) for w in weights)
        q, k = (
            t * turns[0] + torch.cat((-t[..., half:], t[..., :half]), -1) * turns[1] for t in (q, k)
        )
        caches[0].index_copy_(2, at, k)
        caches[1].index_copy_(2, at, v)
        return q

    trial, x = Trial(bench, step), _small(bench, rows, _DEPTH)
    given = x, _small(bench, 3, _COLUMNS, _DEPTH) / 64, _small(bench, 2, 2 * half) / 4
    caches = [_small(bench, rows, heads, room, 2 * half) for _ in range(2)]
    trial.check(*given, torch.tensor([room - 1], device=bench.device), *caches)
    expect_index_error(trial, *given, torch.tensor([room], device=bench.device), *caches)


def integers(bench: Bench) -> None:
    x, weights = (torch.randint(-128, 128, (n, 136), device=bench.device).char() for n in (45, 72))
    Trial(bench, lambda x, w: torch.ops.aten._int_mm(x, w.t()) + 1, exact=True).check(x, weights)


def experts(bench: Bench) -> None:
    def layer(x: Tensor, order: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        gate, up = torch.ops.aten._grouped_mm(x[order], weights.mT, ends).chunk(2, -1)
        return F.relu(gate).mul(up)

    trial, order = Trial(bench, layer), torch.randint(30, (150,), device=bench.device)
    x, weights = _small(bench, 30, 136), _small(bench, 5, 144, 136)
    for ends in (0, 1, 1, 149, 150), (150,) * 5, (0, 0, 0, 0, 150):
        trial.check(x, order, weights, torch.tensor(ends, device=bench.device).int())


def bad_expert(bench: Bench) -> None:
    trial = Trial(bench, lambda x, weights, chosen: weights[chosen] @ x[..., None])
    x, weights = _small(bench, 3, 256), _small(bench, 6, 72, 256)
    good = torch.tensor([5, -6, 2], device=bench.device)
    trial.check(x, weights, good)
    for bad in 6, -7:
        expect_index_error(trial, x, weights, torch.tensor([5, bad, 0], device=bench.device))
    trial.check(x, weights, good)
