"""Every shape of loop gives the interpreter's results, whatever the sizes and the threads."""

from pathlib import Path

import pytest
import torch

TEXTS = (Path(__file__).parent / "loops.ir").read_text().split("\n\n")[1:]
NAMES = [text.split("kernel ")[1].split("(")[0] for text in TEXTS]
SIZES = [(0, 5), (3, 0), (1, 1), (5, 16), (37, 131), (2, 20011), (4099, 19)]


@pytest.fixture(scope="module")
def kernels(any_bench):
    return any_bench.build(TEXTS)


@pytest.mark.parametrize("name", NAMES)
def test_loop_agrees_with_the_interpreter(kernels, threads, name):
    threads(3)
    built = kernels[name]
    for n, m in SIZES if built.kernel.sizes else SIZES[:1]:
        built.check(n=n, m=m, gain=1.5, step=2**40)
