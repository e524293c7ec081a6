import re

import pytest
import torch
from support import check, compiled

from polyfuse.core.plugins import registry
from polyfuse.targets.cuda import builder
from polyfuse.targets.cuda.target import CudaTarget

TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def source_of(dtype, target="cuda"):
    def rescale(x):
        return (x.float() * 3.3).to(dtype)

    x = torch.arange(8192).byte().view(dtype)
    (program,) = check(rescale, x, target=target, exact=True)
    return program.kernels[0].sources[0]


@pytest.mark.parametrize("name", TYPES)
def test_from_sm_89_on_one_instruction_rounds_straight_from_f32(name, tmp_path, monkeypatch):
    source = source_of(TYPES[name])
    monkeypatch.chdir(tmp_path)
    for capability in (89, 90):
        (kernel,) = builder.compile_kernel(source.name, source.text, source.facts, capability)
        assert set(re.findall(r"cvt\.r\S+", kernel.asm["ptx"])) == {
            f"cvt.rn.f16x2.{name}x2",
            f"cvt.rn.satfinite.{name}x2.f32",
        }


@pytest.mark.parametrize("name", TYPES)
def test_older_gpus_convert_with_integers(name):
    class Ampere(CudaTarget):
        def __init__(self, device):
            super().__init__(device)
            self._capabilities = [80]

    with registry.supplied("ampere", Ampere):
        assert "f8e" not in source_of(TYPES[name], "ampere").text


@pytest.mark.parametrize("name", TYPES)
def test_every_f32_rounds_as_in_eager(gpu, name):
    dtype = TYPES[name]
    rounded, _ = compiled(lambda x: x.to(dtype), "cuda")
    for start in range(-(2**31), 2**31, 2**26):
        x = torch.arange(start, start + 2**26, device=gpu).int().view(torch.float32)
        got, want = rounded(x), x.to(dtype)
        same = got.view(torch.uint8) == want.view(torch.uint8)
        assert torch.where(x.isnan(), got.float().isnan(), same).all()
