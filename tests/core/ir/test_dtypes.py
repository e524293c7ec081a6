"""Constants of the storage-only types, against torch's own conversions."""

import math

import pytest
import torch
from polyfuse_conformance.ir import data

from polyfuse.core.ir.dtypes import DType

FLOAT8S = [DType.F8E4M3, DType.F8E5M2]


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_float8_constants_round_as_torch_does(dtype):
    numbers = data.rounding_boundaries(dtype) + data.edge_values(DType.F64)
    numbers += [x * (1 + 2**-40) for x in numbers]
    wide = torch.tensor(numbers, dtype=torch.float64).clamp(dtype.lowest, dtype.highest)
    assert repr([dtype.convert(x) for x in numbers]) == repr(wide.to(dtype.torch).tolist())


def test_only_f8e4m3_saturates():
    assert [DType.F8E4M3.convert(x) for x in (465, -math.inf)] == [448, -448]
    assert [DType.F8E5M2.convert(x) for x in (61439, -61440)] == [57344, -math.inf]


@pytest.mark.parametrize("dtype", [*FLOAT8S, DType.F16, DType.BF16], ids=str)
def test_every_number_encodes_as_its_own_bits(dtype):
    words = torch.arange(2**dtype.bits).to(torch.uint8 if dtype.is_float8 else torch.uint16)
    numbers = words.view(dtype.torch).tolist()
    encoded = torch.tensor([dtype.encode(x) for x in numbers], dtype=words.dtype)
    assert repr(encoded.view(dtype.torch).tolist()) == repr(numbers)
