"""Fine-tune DistilBERT and a ResNet for 100 steps, with the model and the optimizer compiled."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import zoo
from common import Setup, agree, main

import polyfuse

STEPS, ACCUMULATED = 100, 2
TOLERANCE = {torch.float32: 1e-2, torch.float16: 5e-2, torch.bfloat16: 1e-1}


def losses(
    model: Any, compile: Callable[[Any], Any], batches: list[dict[str, Any]], dtype: torch.dtype
) -> torch.Tensor:
    device, labels = model.device.type, torch.tensor([1, 0, 1, 0], device=model.device)
    if model.main_input_name == "pixel_values":
        rate = 1e-4 if model.name_or_path else 1e-3  # Trained weights need smaller steps.
        optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05 / model.config.dim)
    scaler = torch.amp.GradScaler(device, enabled=dtype is torch.float16)

    model, optimizer.step = compile(model), compile(optimizer.step)

    torch.manual_seed(0)
    history = []
    for _ in range(STEPS):
        for batch in batches:
            with torch.autocast(device, dtype, enabled=dtype is not torch.float32):
                loss = F.cross_entropy(model(**batch).logits, labels)
            scaler.scale(loss / len(batches)).backward()
            history.append(loss.detach())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return torch.stack(history)


def start_blocks_as_identities(resnet: Any) -> None:
    """Otherwise a change of one ulp in a random ResNet-50's input moves its loss by a tenth."""
    for stage in resnet.resnet.encoder.stages:
        for block in stage.layers:
            torch.nn.init.zeros_(block.layer[-1].normalization.weight)


def fine_tune(name: str, dtype: torch.dtype, setup: Setup, checkpointed: bool = False) -> float:
    model = zoo.model(name, setup).train()
    if (name, setup.size) == ("resnet", "full"):
        start_blocks_as_identities(model)
    if checkpointed:
        model.gradient_checkpointing_enable()
    batches = [
        {"pixel_values": zoo.pictures(setup, 4)} if name == "resnet" else zoo.text(name, setup)
        for _ in range(ACCUMULATED)
    ]
    # `eager_random` is only for the comparison: both runs then drop the same activations.
    compile = partial(polyfuse.compile, eager_random=True, **setup.options)
    got = losses(copy.deepcopy(model), compile, batches, dtype)
    assert got[-10:].mean() < 0.9 * got[:10].mean(), "the loss did not fall"
    return agree(got, losses(model, lambda eager: eager, batches, dtype), TOLERANCE[dtype])


CASES = {
    "train-distilbert-fp32": partial(fine_tune, "distilbert", torch.float32),
    "train-distilbert-bf16": partial(fine_tune, "distilbert", torch.bfloat16),
    "train-distilbert-fp16": partial(fine_tune, "distilbert", torch.float16),
    "train-distilbert-checkpointed": partial(
        fine_tune, "distilbert", torch.float32, checkpointed=True
    ),
    "train-resnet-fp32": partial(fine_tune, "resnet", torch.float32),
    "train-resnet-bf16": partial(fine_tune, "resnet", torch.bfloat16),
}

if __name__ == "__main__":
    main(CASES, __doc__)
