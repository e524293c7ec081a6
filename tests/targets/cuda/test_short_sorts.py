"""Short runs of integers are sorted by generated kernels, in the library's stable order."""

import pytest
import support
import torch

from polyfuse.core.ir.program import Call
from polyfuse.targets.cuda import short_sorts


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("dtype", "length"), [(torch.int64, 700), (torch.uint8, 1024)])
def test_ties_keep_their_order(device, dtype, length, descending, monkeypatch):
    def program(x):
        values, order = x.sort(descending=descending, stable=True)
        return values, order, order.argsort()

    if device.type == "cpu":
        monkeypatch.setattr(short_sorts, "_SHORTEST", 1)
        monkeypatch.setattr(short_sorts, "_CHUNK", 64)
        length //= 4
    else:
        length *= 16
    x = torch.randint(-20, 20, (length,), device=device).to(dtype)
    x[3], x[-1] = torch.iinfo(dtype).max, torch.iinfo(dtype).min
    (compiled,) = support.check(program, x, target="cuda")
    assert not any(isinstance(step, Call) for step in compiled.program.steps)
