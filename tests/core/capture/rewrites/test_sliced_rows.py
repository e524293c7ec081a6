import pytest
import torch
import torch.nn.functional as F
from attention_support import largest
from support import check, compiled

from polyfuse.core.passes import chunk_rows

WHOLE = 3 * 20 * 50


@pytest.fixture(autouse=True)
def small_logits_count(monkeypatch):
    monkeypatch.setattr(chunk_rows, "_SMALLEST_BYTES", 0)


def inputs(grad=False):
    return [torch.randn(shape, requires_grad=grad) for shape in ((3, 20, 4), (50, 4), (50,))]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "rows",
    [
        lambda y: y[:, -1],
        lambda y: y[1],
        lambda y: y[..., 2:-3, :],
        lambda y: y[:, 5:],
        lambda y: y[:, 9:4],
    ],
)
def test_only_the_rows_that_are_taken_are_computed(rows, grad):
    def function(x, w, b):
        return rows(3 * torch.tanh(F.linear(x, w).float() + b)).square().sum(-1)

    assert largest(*check(function, *inputs(grad), grad=grad)) < WHOLE


def test_a_nan_in_another_row_still_reaches_the_gradients():
    def loss(x, w, b):
        return (x @ w.T + b).tanh()[:, :-1].logsumexp(-1).sum()

    given = inputs(grad=True)
    given[0].data[1, -1, 2] = torch.nan
    got, want = (torch.autograd.grad(f(*given), given) for f in (compiled(loss)[0], loss))
    assert want[1].isnan().any()
    torch.testing.assert_close(got, want, equal_nan=True)


def changes_a_copy(x, w, b):
    part = F.linear(x, w, b)[:, 1:]
    return part.contiguous().add_(1) - part


@pytest.mark.parametrize(
    "function",
    [
        changes_a_copy,
        lambda x, w, b: F.linear(x, w, b)[:, 1:],
        lambda x, w, b: F.linear(x, w, b)[:, 1:].as_strided((100,), (1,), 0) + 1,
        lambda x, w, b: F.linear(x, w, b).cumsum(1)[:, 1:] + 1,
        lambda x, w, b: (F.linear(x, w, b) * x[..., :1])[:, 1:] + 1,
        lambda x, w, b: F.linear(x, w, b)[..., 1:] + 1,
    ],
)
def test_a_slice_that_cannot_move_stays(function):
    given = inputs()
    torch.testing.assert_close(compiled(function)[0](*given), function(*given), check_stride=True)
