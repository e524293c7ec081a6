"""Small whole models, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polyfuse_conformance.bench import Bench, Case
from polyfuse_conformance.eager import Trial

Model = tuple[nn.Module, Tensor]


class _Decoder(nn.Module):
    """One block of a language model, with its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(37, 24), nn.RMSNorm(24, eps=1e-6)
        self.project, self.gate = nn.Linear(24, 72), nn.Linear(24, 48)
        self.head = nn.Linear(24, 37)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        place = torch.arange(tokens.shape[1], device=tokens.device)
        q = (
            q * place[:, None].cos()
            + torch.cat([-q[..., 6:], q[..., :6]], -1) * place[:, None].sin()
        )
        scores = (q @ k.mT / 12**0.5).masked_fill(place[:, None] < place, -torch.inf)
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        gate, up = self.gate(self.norm(x)).chunk(2, -1)
        logits = self.head(x + functional.silu(gate) * up)
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


class _Ragged(nn.Module):
    """Large enough for tiled matmuls and attention, with no side that a tile divides."""

    def __init__(self) -> None:
        super().__init__()
        self.filter, self.project = nn.Conv2d(17, 67, 3, padding=1), nn.Linear(67, 3 * 2 * 19)
        self.head = nn.Linear(38, 71)

    def forward(self, image: Tensor) -> Tensor:
        x = self.filter(image).tanh().flatten(2).mT
        q, k, v = self.project(x).unflatten(-1, (3, 2, 19)).permute(2, 0, 3, 1, 4)
        place = torch.arange(x.shape[1], device=x.device)
        scores = (q @ k.mT).tanh().masked_fill(place[:, None] < place, -torch.inf)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return functional.gelu(self.head(mixed))


def _perceptron() -> Model:
    layers = nn.Linear(19, 33), nn.LayerNorm(33), nn.GELU(), nn.Linear(33, 5), nn.LogSoftmax(-1)
    return nn.Sequential(*layers), torch.randn(7, 19)


def _classifier() -> Model:
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*stem, *head), torch.randn(2, 3, 9, 11)


def _upsampler() -> Model:
    norm = nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2, mode="bilinear")
    layers = *norm, nn.ReflectionPad2d(1), nn.Conv2d(8, 4, 3), nn.PixelShuffle(2), nn.Tanh()
    return nn.Sequential(*layers), torch.randn(2, 8, 5, 6)


def _encoder() -> Model:
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    return layer, torch.randn(3, 9, 16)


_MODELS: dict[str, Callable[[], Model]] = {
    "perceptron": _perceptron,
    "classifier": _classifier,
    "upsampler": _upsampler,
    "encoder": _encoder,
    "decoder": lambda: (_Decoder(), torch.randint(37, (3, 11))),
    "ragged": lambda: (_Ragged(), torch.randn(2, 17, 13, 17)),
}


def cases() -> Iterator[Case]:
    for name, build in _MODELS.items():
        for use in ("forward", "backward", "dynamic"):
            quick = (name, use) == ("perceptron", "backward")
            yield Case(f"programs/model/{name}/{use}", partial(_run, build, use), quick)


def _run(build: Callable[[], Model], use: str, bench: Bench) -> None:
    torch.manual_seed(0)
    module, x = build()
    module.to(bench.device).train(use == "backward").requires_grad_(use == "backward")
    if use == "dynamic" and isinstance(module, nn.TransformerEncoderLayer):
        module.train()  # Torch 2.11 cannot capture the path for inference with symbolic sizes.

    # With the state among the inputs, its gradients and its updates are compared too.
    def function(state: dict[str, Tensor], x: Tensor) -> Any:
        return torch.func.functional_call(module, state, (x,))

    state = module.state_dict(keep_vars=True)
    trial = Trial(bench, function, grad=use == "backward", dynamic=use == "dynamic")
    for batch in (x, torch.cat([x, x[:2]])) if trial.dynamic else (x,):
        trial.check(dict(state), batch.to(bench.device))
