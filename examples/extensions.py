"""A model that uses PyTorch's ways of extending it, and whose weights change between calls."""

import copy

import torch
from common import Setup, agree, main
from torch import nn

import polyfuse


@torch.library.custom_op("examples::count_tokens", mutates_args=["counts"])
def count_tokens(counts: torch.Tensor, tokens: torch.Tensor) -> None:
    counts += tokens.flatten().bincount(minlength=len(counts))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Model(nn.Module):
    def __init__(self, words: int = 50, width: int = 16) -> None:
        super().__init__()
        self.embed, self.mix = nn.Embedding(words, width), nn.Linear(width, width)
        self.predict = nn.Linear(width, words, bias=False)
        self.predict.weight = self.embed.weight
        self.counts = nn.Buffer(torch.zeros(words, dtype=torch.long))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        count_tokens(self.counts, tokens)
        return self.predict(self.mix(StraightThrough.apply(self.embed(tokens)))) * self.counts


def results_between_changes(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    results = [model(tokens)]
    results[0].sum().backward()
    model.mix.weight.data += torch.eye(16, device=tokens.device)  # As merging a LoRA does.
    results.append(model(tokens))
    with model.mix.register_forward_hook(lambda module, args, result: result.relu()):
        results.append(model(tokens))
    return torch.cat([x.flatten() for x in (*results, model.embed.weight.grad)])


def extensions(setup: Setup) -> float:
    torch.manual_seed(0)
    model, tokens = Model().to(setup.place), torch.randint(50, (4, 9), device=setup.place)
    # A custom operator runs as it was written. That counts as a fallback, which `strict` forbids.
    fast = polyfuse.compile(copy.deepcopy(model), **{**setup.options, "strict": False})
    return agree(results_between_changes(fast, tokens), results_between_changes(model, tokens))


CASES = {"extensions": extensions}

if __name__ == "__main__":
    main(CASES, __doc__)
