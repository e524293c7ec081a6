"""Sizes that change from call to call, and sizes and control flow that depend on the data."""

import random

import torch
import zoo
from common import Setup, agree, main

import polyfuse


def padded_batch(rows: int, length: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return torch.randint(3, 99, (rows, length)).to(device), mask.long().to(device)


@torch.no_grad()
def fifty_shapes(setup: Setup) -> float:
    model = zoo.model("minilm", setup)
    fast = polyfuse.compile(model, **setup.options)

    shapes = [(rows, length) for rows in range(1, 9) for length in range(4, 100)]
    errors = []
    with torch._dynamo.config.patch(recompile_limit=3):  # Under `strict`, a fourth is an error.
        for rows, length in random.Random(0).sample(shapes, 50):
            batch = padded_batch(rows, length, setup.place)
            errors.append(agree(fast(*batch)[0], model(*batch)[0]))
    return max(errors)


def keep_confident(scores: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """Each box with a good score, beside its number, and then a row for each class."""
    best, classes = scores.softmax(-1).max(-1)
    confident = best > 0.5
    kept = torch.cat([confident.nonzero(), boxes[confident] * best[confident, None]], 1)
    return torch.cat([kept, kept.new_ones(classes.max().item() + 1, 5)])


def square_root(x: torch.Tensor) -> torch.Tensor:
    """Newton's method, for as long as it takes."""
    x = torch.cond(x.min() < 0, lambda x: x.abs() + 1, lambda x: x + 1, [x])
    (root,) = torch.while_loop(
        lambda r: (r * r / x - 1).abs().max() > 1e-5, lambda r: ((r + x / r) / 2,), (x.clone(),)
    )
    return root


def data_dependent_sizes(setup: Setup) -> float:
    # Without `fullgraph`, Dynamo would end its graph at each size that depends on the data.
    fast = polyfuse.compile(keep_confident, fullgraph=True, **setup.options)
    torch.manual_seed(0)
    scores, boxes = torch.randn(2, 100, 4, device=setup.place)
    return max(agree(fast(scores * n, boxes), keep_confident(scores * n, boxes)) for n in (0, 1, 9))


def control_flow(setup: Setup) -> float:
    fast = polyfuse.compile(square_root, fullgraph=True, **setup.options)
    x = torch.linspace(0, 500, 100, device=setup.place)
    return max(agree(fast(y), (y.abs() + 1).sqrt()) for y in (x, -x, 0 * x))


CASES = {
    "fifty-shapes": fifty_shapes,
    "data-dependent-sizes": data_dependent_sizes,
    "control-flow": control_flow,
}

if __name__ == "__main__":
    main(CASES, __doc__)
