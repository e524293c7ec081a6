"""For `--speed`: how fast each family of memory-bound kernels moves its bytes, beside a copy."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from polyfuse_conformance.bench import Bench, one_line
from polyfuse_conformance.eager import Function, Trial
from polyfuse_conformance.records import Speed
from polyfuse_conformance.torch_private import tree_leaves

Random = Callable[..., Tensor]
Family = Callable[[Random, int], tuple[Function, Sequence[Tensor]]]

_COLUMNS = 1024
# The most rows exceed any device's caches. A slow target gets the fewest that take it this long.
_ROWS, _LONG_SECONDS = (1 << 6, 1 << 11, 1 << 16), 0.01
_CALLS, _ROUNDS, _MOST_SECONDS = 4, 7, 0.25
_MOST_ERROR = 0.02  # of a result's norm: enough to tell that the right work was timed


def _norm_backward(x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return gradient - x * (gradient * x).mean(-1, keepdim=True), (gradient * x).sum(0)


def _packed_matmul(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    codes = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), -1, 128)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


def _packed(random: Random, rows: int) -> tuple[Function, Sequence[Tensor]]:
    packed = (random(rows, 2 * _COLUMNS) * 64).abs().clamp(max=255).to(torch.uint8)
    x, scales = random(1, 4 * _COLUMNS), random(rows, 4 * _COLUMNS // 128, 1)
    return _packed_matmul, (x, packed, scales)


def _decoding(random: Random, rows: int) -> tuple[Function, Sequence[Tensor]]:
    keys = min(rows, 4096)
    caches = (random(rows // keys, 8, keys, 128).bfloat16() for _ in range(2))
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    return (lambda q, k, v: attend(q, k, v)), (random(rows // keys, 32, 1, 128).bfloat16(), *caches)


def _of_matrices(function: Function, count: int = 1) -> Family:
    return lambda random, rows: (function, [random(rows, _COLUMNS) for _ in range(count)])


def _of_permuted_rows(function: Function) -> Family:
    return lambda random, rows: (function, (random(rows, _COLUMNS), random(rows).argsort()))


FAMILIES: dict[str, Family] = {
    "pointwise": _of_matrices(lambda x, y: F.gelu(x) * y, 2),
    "pointwise in bfloat16": lambda random, rows: (
        lambda x, bias: F.silu(x + bias),
        (random(rows, _COLUMNS).bfloat16(), random(_COLUMNS).bfloat16()),
    ),
    "transpose": _of_matrices(lambda x: x.t().contiguous()),
    "row reduction": _of_matrices(lambda x: x.square().sum(-1)),
    "column reduction": _of_matrices(lambda x: x.square().sum(0)),
    "whole reduction": _of_matrices(lambda x: x.abs().amax()),
    "softmax": _of_matrices(lambda x: x.softmax(-1)),
    "layer norm": _of_matrices(lambda x: F.layer_norm(x, x.shape[1:])),
    "sums across rows": _of_matrices(_norm_backward, 2),
    "row scan": _of_matrices(lambda x: x.cumsum(-1)),
    "long scan": _of_matrices(lambda x: x.view(4, -1).cumsum(-1)),
    "gather": _of_permuted_rows(lambda x, order: x[order]),
    "scatter": _of_permuted_rows(lambda x, order: torch.zeros_like(x).index_add(0, order, x)),
    "int4 matmul of one row": _packed,
    "attention of one query": _decoding,
}


class Meter:
    """Times one target. The faster of eager's copy and the target's own is the baseline."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    def measure(self, family: str) -> Speed:
        try:
            return self._measure(FAMILIES[family])
        except Exception as error:
            return Speed(problem=one_line(error))

    def _measure(self, family: Family) -> Speed:
        torch.manual_seed(0)
        function, inputs = family(partial(torch.randn, device=self._bench.device), self._rows)
        # Timed again for each family, since a shared machine's speed changes by the minute.
        copied, copy_seconds = self._copy(self._rows)
        wanted = tree_leaves(function(*inputs))
        results = [torch.empty_like(x) for x in wanted]

        def into_results() -> None:
            """Reuse the outputs, as the copy does: writing new memory can take ten times longer."""
            for result, value in zip(results, tree_leaves(function(*inputs)), strict=True):
                result.copy_(value)

        seconds = self._seconds(Trial(self._bench, into_results).compiled)
        for got, want in zip(results, wanted, strict=True):
            if not (got.float() - want.float()).norm() <= _MOST_ERROR * want.float().norm():
                return Speed(problem="its result is not eager's")
        return Speed(
            sum(x.nbytes for x in (*inputs, *results)) / seconds, copied / min(copy_seconds)
        )

    @cached_property
    def _rows(self) -> int:
        return next((n for n in _ROWS[:-1] if self._copy(n)[1][-1] > _LONG_SECONDS), _ROWS[-1])

    def _copy(self, rows: int) -> tuple[int, list[float]]:
        """A copy's bytes, read and written, and its seconds in eager and on the target."""
        source, result = (torch.ones(rows, _COLUMNS, device=self._bench.device) for _ in range(2))
        copies = Tensor.copy_, Trial(self._bench, lambda x, y: x.copy_(y)).compiled
        return 2 * source.nbytes, [self._seconds(partial(x, result, source)) for x in copies]

    def _seconds(self, work: Callable[[], object]) -> float:
        def calls() -> None:
            for _ in range(_CALLS):
                work()

        work()
        least, deadline = math.inf, time.monotonic() + _MOST_SECONDS
        for _ in range(_ROUNDS):
            least = min(least, self._bench.target.seconds(calls) / _CALLS)
            if time.monotonic() > deadline:
                break
        return least
