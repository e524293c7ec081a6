"""SmolLM2 with quantised weights, through `generate`. The torchao cases need that package."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import zoo
from common import Setup, agree, main
from torch import nn

import polyfuse

TOKENS = 32


class Int4Linear(nn.Module):
    """Two weights a byte, and a scale for each group of them."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        size = 64 if linear.in_features % 64 == 0 else 16
        groups = linear.weight.detach().float().unflatten(1, (-1, size))
        scales = groups.abs().amax(-1, keepdim=True) / 7
        codes = ((groups / scales).round() + 8).to(torch.uint8)
        self.packed = nn.Buffer(codes[..., ::2] | codes[..., 1::2] << 4)
        self.scales = nn.Buffer(scales.to(linear.weight.dtype))
        self.bias = linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(2)
        return F.linear(x, ((codes.to(x.dtype) - 8) * self.scales).flatten(1), self.bias)


def by_hand(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, Int4Linear(module))


def with_torchao(model: nn.Module) -> None:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())


def tokens_a_second(model: Any, prompt: dict[str, torch.Tensor]) -> float:
    lengths, best = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}, 0.0
    for _ in range(3):  # The first compiles.
        start = time.perf_counter()
        model.generate(**prompt, **lengths, do_sample=False, cache_implementation="static").tolist()
        best = max(best, TOKENS / (time.perf_counter() - start))
    return best


def generate(quantise: Callable[[nn.Module], object], setup: Setup) -> float:
    model = zoo.model("smollm2", setup).to(torch.bfloat16).requires_grad_(False)
    quantise(model)
    fast = polyfuse.compile(copy.deepcopy(model), **setup.options)
    prompt = {key: rows[:1] for key, rows in zoo.text("smollm2", setup, "left").items()}
    speeds = [tokens_a_second(each, prompt) for each in (model, fast)]
    print("tokens a second: {:.1f} in eager, {:.1f} compiled".format(*speeds))
    # In bf16 a near tie may pick another token, so logits are compared.
    got, want = (each(**prompt, use_cache=False).logits for each in (fast, model))
    return agree(got, want, 0.1)


CASES = {
    "bf16": partial(generate, lambda model: None),
    "int4-by-hand": partial(generate, by_hand),
    "int8-torchao": partial(generate, with_torchao),
}

if __name__ == "__main__":
    main(CASES, __doc__)
