"""The target's own product for linear layers."""

import pytest
import torch
import torch.nn.functional as F
from support import compiled

from polyfuse.targets.cpu.toolchain import AVX512, native_isa

pytestmark = pytest.mark.skipif(native_isa() is not AVX512, reason="it is used only with AVX-512")


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def library_products(function, *inputs):
    with torch.profiler.profile() as profile:
        function(*inputs)
    return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())


def whole_numbers(*shape):
    """Their sums are exact, so any order of adding gives the same bits."""
    return torch.randint(-8, 9, shape).float()


def test_ragged_edges_of_every_block():
    def layers(x, w, bias):
        return F.linear(x[:, 1:], w, bias), F.linear(x[:, :-1], w)

    fast, programs = compiled(layers, "cpu", dynamic=True)
    for rows, columns, length in [
        (17, 263, 131),
        (64, 257, 1025),
        (255, 271, 2051),
        (49, 320, 128),
    ]:
        inputs = (
            whole_numbers(rows, length + 1),
            whole_numbers(columns, length),
            whole_numbers(columns),
        )
        assert all(map(torch.equal, fast(*inputs), layers(*inputs)))
        assert library_products(fast, *inputs) == 0
    assert len(programs) == 1


def test_other_shapes_and_scales_go_to_the_library():
    def scaled(x, w, bias):
        return F.linear(x, w), torch.addmm(bias, x, w.t(), alpha=2)

    fast, _ = compiled(scaled, "cpu", dynamic=True)
    for rows, calls in [(40, 1), (3, 2), (999, 2)]:
        inputs = whole_numbers(rows, 130), whole_numbers(260, 130), whole_numbers(260)
        assert all(map(torch.equal, fast(*inputs), scaled(*inputs)))
        assert library_products(fast, *inputs) == calls


def test_an_infinity_stays_in_its_row_and_column():
    x, w = torch.randn(20, 200), torch.randn(259, 200)
    x[19, 199] = w[258, 0] = torch.inf
    got = compiled(F.linear, "cpu")[0](x, w)
    torch.testing.assert_close(got, F.linear(x, w), equal_nan=True, rtol=1e-4, atol=1e-4)
