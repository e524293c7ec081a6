"""What the examples share: their command line, and the comparison with eager PyTorch."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import polyfuse

SIZES = ("tiny", "full", "pretrained")


@dataclass(frozen=True)
class Setup:
    """Models of the sizes "tiny" and "full" have seeded random weights, and need no network."""

    size: str = "tiny"
    device: str = "cpu"
    target: str | None = None
    picture: str | None = None
    speech: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"device": self.device, "target": self.target, "strict": True}

    @property
    def place(self) -> torch.device:
        return polyfuse.device(self.device, target=self.target)


# A case runs a program compiled and in eager, and gives the error between the two.
Cases = Mapping[str, Callable[[Setup], float]]


def agree(got: torch.Tensor, want: torch.Tensor, tolerance: float = 1e-4) -> float:
    """The largest difference, as a part of the largest value. It must be within `tolerance`."""
    assert got.shape == want.shape, f"the shape is {got.shape}, but eager's is {want.shape}"
    got, want = got.detach().double(), want.detach().double()
    error = float((got - want).abs().max() / want.abs().max())
    assert error <= tolerance, f"differs from eager by {error:.1e}, more than {tolerance:.0e}"
    return error


def race(what: str, setup: Setup, run: Callable[[Any], Any], fast: Any, eager: Any) -> None:
    """Print the median times of `run(fast)` and `run(eager)`, but not for tiny models."""
    if setup.size == "tiny":
        return
    device, seconds = torch.get_device_module(setup.place), ([], [])
    for _ in range(5 if setup.place.type == "cpu" else 30):
        for model, times in zip((fast, eager), seconds, strict=True):
            device.synchronize()
            start = time.perf_counter()
            run(model)
            device.synchronize()
            times.append(time.perf_counter() - start)
    ours, theirs = (1000 * statistics.median(times) for times in seconds)
    print(f"{what}: {ours:.1f} ms, against {theirs:.1f} ms in eager ({theirs / ours:.2f}x)")


def command_line(cases: Cases, description: str | None) -> tuple[Setup, list[str]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"starts of these names: {', '.join(cases)}")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--target")
    parser.add_argument("--picture", help="an image file, in place of noise")
    parser.add_argument("--speech", help="a 16-bit mono WAV file, in place of noise")
    given = vars(parser.parse_args())
    starts = tuple(given.pop("cases")) or ("",)
    for start in starts:
        if not any(name.startswith(start) for name in cases):
            parser.error(f"no case starts with {start!r}; choose from {', '.join(cases)}")
    torch.backends.cudnn.allow_tf32 = False  # Its noise would hide a real difference.
    return Setup(**given), [name for name in cases if name.startswith(starts)]


def main(cases: Cases, description: str | None) -> None:
    setup, names = command_line(cases, description)
    for name in names:
        print(f"{name}: agrees with eager to {cases[name](setup):.1e}")
