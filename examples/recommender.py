"""A recommender with bags of features and a jagged history, on batches whose sizes all differ."""

import copy
import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from common import Setup, agree, main, race
from torch import Tensor, nn

import polyfuse

DENSE_FEATURES, LONGEST_BAG, LONGEST_HISTORY = 13, 40, 50


@dataclass(frozen=True)
class Sizes:
    batch: int = 2048
    tables: int = 8
    rows: int = 20_000
    width: int = 64


class Recommender(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, modes = sizes.width, itertools.islice(itertools.cycle(["sum", "mean"]), sizes.tables)
        self.bags = nn.ModuleList(nn.EmbeddingBag(sizes.rows, width, mode=mode) for mode in modes)
        self.items, self.attention = nn.Embedding(sizes.rows, width), nn.Linear(width, 1, False)
        self.dense = nn.Sequential(nn.Linear(DENSE_FEATURES, width), nn.ReLU())
        self.norm = nn.LayerNorm(width)
        features = (sizes.tables + 2) * width
        self.top = nn.Sequential(nn.Linear(features, 2 * width), nn.ReLU(), nn.Linear(2 * width, 1))

    def forward(self, dense: Tensor, bags: list[tuple[Tensor, Tensor]], history: Tensor) -> Tensor:
        """The logit of a click. `history` is a jagged tensor of the items that a user has seen."""
        seen = self.items(history)
        weighted = (seen * self.attention(seen).softmax(1)).values()
        interest = torch.segment_reduce(weighted, "sum", offsets=history.offsets())
        pooled = [table(*bag) for table, bag in zip(self.bags, bags, strict=True)]
        features = self.norm(torch.stack([self.dense(dense), interest, *pooled], 1))
        return self.top(features.flatten(1)).squeeze(1)


def made_up_batch(sizes: Sizes, device: torch.device) -> tuple[tuple, Tensor]:
    def ragged(shortest: int, longest: int) -> tuple[Tensor, Tensor]:
        offsets = F.pad(torch.randint(shortest, longest + 1, (sizes.batch,)).cumsum(0), (1, 0))
        return torch.randint(sizes.rows, (int(offsets[-1]),)).to(device), offsets.to(device)

    bags = [ragged(0, LONGEST_BAG) for _ in range(sizes.tables)]
    lengths = {"min_seqlen": 1, "max_seqlen": LONGEST_HISTORY}
    history = torch.nested.nested_tensor_from_jagged(*ragged(1, LONGEST_HISTORY), **lengths)
    dense, clicks = torch.randn(sizes.batch, DENSE_FEATURES), torch.rand(sizes.batch).round()
    bags = [(indices, offsets[:-1]) for indices, offsets in bags]
    return (dense.to(device), bags, history), clicks.to(device)


def recommender(setup: Setup) -> float:
    torch.manual_seed(0)
    sizes = Sizes(16, 2, 50, 8) if setup.size == "tiny" else Sizes()
    batches = [made_up_batch(sizes, setup.place) for _ in range(4)]
    for (_, bags, _), _ in batches:  # Otherwise the second batch would compile again.
        for indices, _ in bags:
            torch._dynamo.mark_dynamic(indices, 0)
    eager = Recommender(sizes).to(setup.place)
    fast = polyfuse.compile(copy.deepcopy(eager), **setup.options)
    optimizers = {model: torch.optim.SGD(model.parameters(), lr=0.1) for model in (fast, eager)}

    def train(model: nn.Module) -> Tensor:
        logits = []
        for inputs, clicks in batches:
            logits.append(model(*inputs))
            optimizers[model].zero_grad()
            F.binary_cross_entropy_with_logits(logits[-1], clicks).backward()
            optimizers[model].step()
        return torch.cat(logits)

    @torch.no_grad()
    def predict(model: nn.Module) -> Tensor:
        return torch.cat([model(*inputs) for inputs, _ in batches])

    error = max(agree(run(fast), run(eager), 1e-3) for run in (train, predict))
    race("four training steps", setup, train, fast, eager)
    race("four predictions", setup, predict, fast, eager)
    return error


CASES = {"recommender": recommender}

if __name__ == "__main__":
    main(CASES, __doc__)
