"""A C program that misuses a library and starves it, plainly and under the sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from c_libraries import QUICKEST, built
from torch import nn

from polyfuse.targets.cpu.c_library import writer

WRAPPED = "malloc", "calloc", "posix_memalign"


class Memo(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(50, 64), nn.Linear(64, 192)
        self.mean, self.calls = nn.Buffer(torch.ones(64)), nn.Buffer(torch.tensor(0))

    def forward(self, ids):
        q, k, v = self.mix(self.table(ids) + self.mean)[None, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)[0, 0].softmax(-1)
        self.mean.copy_(mixed.mean(0))
        return mixed, self.calls.add_(1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("compiler", "sanitizer"),
    [("g++", None), slow("clang++", None), slow("g++", "address"), slow("g++", "thread")],
)
def test_it_neither_crashes_nor_leaks_nor_races(tmp_path, monkeypatch, compiler, sanitizer):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    flags = [f"-fsanitize={sanitizer}", "-g1"] if sanitizer else []
    wraps = [f"-Wl,--wrap={name}" for name in WRAPPED]
    monkeypatch.setattr(writer, "_LINK_FLAGS", [*writer._LINK_FLAGS, *wraps])
    model = Memo().requires_grad_(False)
    if flags or compiler != "g++":
        monkeypatch.setenv("CXX", " ".join([compiler, *flags]))
    only = [] if sanitizer else QUICKEST
    built(model, torch.arange(100) % 50, tmp_path, "memo", only, dynamic=True, freezing=True)
    weights = bytearray((tmp_path / "memo.weights").read_bytes())
    weights[-1] ^= 1
    (tmp_path / "flipped.weights").write_bytes(weights)
    source = Path(__file__).with_name("driver.c")
    linking = "-I.", "-L.", "-lmemo", "-Wl,-rpath,$ORIGIN", "-pthread", "-o", "driver"
    subprocess.run(["gcc", "-O1", *flags, source, *linking], cwd=tmp_path, check=True)
    # GCC's sanitizers do not start where addresses are as random as newer kernels make them.
    start = (
        ["setarch", platform.machine(), "-R", "./driver", "sanitized"] if flags else ["./driver"]
    )
    done = subprocess.run(start, cwd=tmp_path, capture_output=True, timeout=300)
    assert not done.returncode and not done.stderr, done.stderr.decode()
    for run in range(5):
        want, _ = model((torch.arange(1 if run % 2 else 200 - run) + run) % 50)
    got = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(-1, 64)
    torch.testing.assert_close(got, want)
