"""A flat kernel holds only what its target can emit."""

import pytest
import torch
from support import check


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_derived_operations_are_expanded_inside_a_combiner(dtype):
    x = torch.randn(19, 70, dtype=dtype)
    x[0], x[1, :3], x[2, 5] = -torch.inf, -torch.inf, torch.inf
    check(lambda x: (x.logcumsumexp(0), x.logcumsumexp(1)), x, target="cpu")
