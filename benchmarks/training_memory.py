"""The peak of the tensor memory that one forward and backward pass allocates, in MiB."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import torch
import transformers
from peak_memory import leave_allocation_to_torch, peak_bytes

import polyfuse

Example = tuple[torch.nn.Module, dict[str, Any]]
COMPILERS = {"eager": lambda model: model, "inductor": torch.compile, "polyfuse": polyfuse.compile}


def distilbert() -> Example:
    config = transformers.DistilBertConfig(
        n_layers=2, dim=256, hidden_dim=1024, n_heads=4, vocab_size=2000
    )
    inputs = {"input_ids": torch.randint(2000, (16, 128)), "labels": torch.randint(2, (16,))}
    return transformers.DistilBertForSequenceClassification(config), inputs


def gpt2() -> Example:
    config = transformers.GPT2Config(n_layer=2, n_embd=256, n_head=4, vocab_size=8000)
    ids = torch.randint(8000, (8, 128))
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    return transformers.GPT2LMHeadModel(config), inputs


def resnet() -> Example:
    config = transformers.ResNetConfig(hidden_sizes=[256, 512], depths=[1, 1])
    inputs = {"pixel_values": torch.randn(8, 3, 96, 96), "labels": torch.randint(2, (8,))}
    return transformers.ResNetForImageClassification(config), inputs


MODELS = {make.__name__: make for make in (distilbert, gpt2, resnet)}


def training_peak(
    make: Callable[[], Example], compile: Callable[..., Any], device: torch.device
) -> int:
    torch.compiler.reset()
    model, inputs = make()
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    run = compile(model.to(device).train())

    def step() -> None:
        run(**inputs).loss.backward()
        model.zero_grad()

    for _ in range(2):  # The first call changes some models' configuration, so they compile again.
        step()
    return peak_bytes(step, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=list(COMPILERS))
    given = parser.parse_args()
    leave_allocation_to_torch()
    print(f"{'':<12}", *(f"{name:>9}" for name in given.compilers))
    for name, make in MODELS.items():
        peaks = [training_peak(make, COMPILERS[c], given.device) for c in given.compilers]
        print(f"{name:<12}", *(f"{peak / 2**20:9.1f}" for peak in peaks), flush=True)


if __name__ == "__main__":
    main()
