"""Fine-tune SmolLM2 on documents that are packed into one row, and compare the peaks of memory.

The attention and the loss are plain PyTorch, in which the scores and the logits are the largest
tensors. Compiled, neither exists whole.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import zoo
from common import Setup, agree, command_line
from peak_memory import leave_allocation_to_torch, peak_bytes

import polyfuse

STEPS, IGNORED = 3, -100
LENGTHS = 61, 17, 44, 6  # of the documents, in parts of the row


def packed(setup: Setup, vocabulary: int) -> tuple[torch.Tensor, ...]:
    """A row's tokens, each one's document, and its position in that."""
    lengths = torch.tensor(LENGTHS) * (2 if setup.size == "tiny" else 16)
    documents = torch.arange(len(lengths)).repeat_interleave(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths])
    tokens = torch.randint(vocabulary, documents.shape)
    return tuple(x.to(setup.place) for x in (tokens, documents, positions))


def loss_of(model: Any, tokens: Any, documents: Any, positions: Any) -> torch.Tensor:
    seen = (documents[:, None] == documents) & (positions[:, None] >= positions)
    mask = torch.where(seen, 0.0, -math.inf)[None, None]
    hidden = model.model(tokens[None], mask, positions[None], use_cache=False).last_hidden_state
    labels = torch.where(positions == 0, IGNORED, tokens).roll(-1)
    return F.cross_entropy(model.lm_head(hidden[0]), labels, ignore_index=IGNORED)


def fine_tune(setup: Setup, compile: Callable[[Any], Any]) -> tuple[torch.Tensor, int]:
    """The losses, and the most bytes that the last forward and backward pass allocated."""
    model = zoo.model("smollm2", setup).train()
    model.set_attn_implementation("eager")
    batch, losses = packed(setup, model.config.vocab_size), []
    optimizer, loss = torch.optim.AdamW(model.parameters(), lr=1e-4), compile(loss_of)

    def step() -> None:
        losses.append(loss(model, *batch))
        losses[-1].backward()

    for _ in range(STEPS - 1):
        step()
        optimizer.step()
        optimizer.zero_grad()
    peak = peak_bytes(step, setup.place)
    return torch.stack(losses), peak


def against_eager(setup: Setup) -> float:
    got, _ = fine_tune(setup, partial(polyfuse.compile, **setup.options))
    return agree(got, fine_tune(setup, lambda eager: eager)[0])


CASES = {"packed-documents": against_eager}

if __name__ == "__main__":
    setup, _ = command_line(CASES, __doc__)
    leave_allocation_to_torch()
    want, peak = fine_tune(setup, lambda eager: eager)
    print(f"eager: {peak / 2**20:,.0f} MiB")
    compilers = {"inductor": torch.compile, "polyfuse": partial(polyfuse.compile, **setup.options)}
    for name, compile in compilers.items():
        got, peak = fine_tune(setup, compile)
        print(f"{name}: {peak / 2**20:,.0f} MiB, and agrees with eager to {agree(got, want):.1e}")
