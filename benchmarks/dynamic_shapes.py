"""The time of MiniLM compiled for any shape, against that when compiled for the one it gets."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import common
import torch
import zoo
from changing_shapes import padded_batch

import polyfuse

SHAPES = {"2x24": (2, 24), "4x67": (4, 67), "8x128": (8, 128)}
ROUNDS = 30


def seconds(model: torch.nn.Module, batch: Sequence[torch.Tensor]) -> float:
    start = time.perf_counter()
    model(*batch)[0].sum().item()  # This waits for a GPU.
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    setup, names = common.command_line(SHAPES, __doc__)
    model = zoo.model("minilm", setup)
    static, dynamic = (polyfuse.compile(model, dynamic=d, **setup.options) for d in (False, None))
    for shape in [(3, 40), (5, 50)]:
        dynamic(*padded_batch(*shape, setup.place))
    print(f"{'shape':<8}{'static':>10}{'dynamic':>10}{'ratio':>7}")
    for name in names:
        batch = padded_batch(*SHAPES[name], setup.place)
        rounds = [[seconds(run, batch) for run in (static, dynamic)] for _ in range(ROUNDS)]
        fixed, general = map(median, zip(*rounds[3:], strict=True))
        print(f"{name:<8}{fixed * 1e3:7.2f} ms{general * 1e3:7.2f} ms{general / fixed:7.2f}")


if __name__ == "__main__":
    main()
