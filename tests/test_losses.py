"""A loss over wide logits is computed with its gradient a chunk of rows at a time."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import largest
from support import check, compiled

from polyfuse.core.passes import chunk_rows

ROWS, DEPTH, WORDS = 96, 8, 203
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_logits_count(monkeypatch):
    monkeypatch.setattr(chunk_rows, "_SMALLEST_BYTES", 0)


def inputs(dtype=torch.float32, rows=(4, ROWS // 4), device="cpu"):
    labels = torch.randint(WORDS, rows, device=device)
    labels.view(-1)[::5] = -100
    shapes = (*rows, DEPTH), (WORDS, DEPTH), (WORDS,)
    return *(
        torch.randn(x, device=device).div(2).to(dtype).requires_grad_() for x in shapes
    ), labels


def plain(x, w, b, labels, **settings):
    return F.cross_entropy(F.linear(x, w, b).flatten(0, -2).float(), labels.flatten(), **settings)


def smoothed(x, w, b, labels):
    return plain(x, w, b, labels, label_smoothing=0.1, reduction="sum") / 7


def capped(x, w, b, labels):
    logits = 5 * torch.tanh(x @ w.T / 5)
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten())
    return loss + 1e-2 * logits.logsumexp(-1).square().mean()


def distilled(x, w, b, labels):
    teacher = F.linear(x.detach().flip(-1), w.detach()).flatten(0, -2).softmax(-1)
    return F.kl_div(
        F.linear(x, w, b).flatten(0, -2).log_softmax(-1), teacher, reduction="batchmean"
    )


def for_each_row(x, w, b, labels):
    return plain(x, w, b, labels, reduction="none")


class _Clipped(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: gradient.clamp(-0.1, 0.1))


def clipped(x, w, b, labels):
    return _Clipped.apply(plain(x, w, b, labels))


def multiplications(program):
    steps = program.lowered.steps
    return sum("mm" in getattr(step, "op", "") for step in steps)


@pytest.mark.parametrize(
    ("loss", "counts"),
    [
        (plain, [3, 0]),
        (smoothed, [3, 0]),
        (capped, [3, 0]),
        (distilled, [4, 0]),
        (for_each_row, [1, 3]),
        (clipped, [1, 3]),
    ],
)
def test_the_logits_never_exist_whole(loss, counts):
    programs = check(loss, *inputs(), grad=True)
    assert largest(*programs) <= ROWS * WORDS / 2
    assert [multiplications(program) for program in programs] == counts


def test_a_gradient_that_another_comes_from_is_scaled_once():
    def shifted(x, w, b, labels):
        logits = F.linear(x, w).flatten(0, 1)
        return F.cross_entropy(logits + (b + w.sum(1)), labels.flatten())

    check(shifted, *inputs(), grad=True)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("cpu", torch.float32),
        pytest.param("cpu", torch.bfloat16, marks=slow),
        pytest.param("cpu", torch.float16, marks=slow),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_on_a_target_with_ragged_chunks(target, dtype):
    if target == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    programs = check(plain, *inputs(dtype, (1031,), target), target=target, grad=True)
    assert largest(*programs) <= 1031 * WORDS / 3


def test_without_gradients():
    assert largest(*check(capped, *(x.detach() for x in inputs()))) <= ROWS * WORDS / 2


def test_the_number_of_rows_may_change_and_the_graph_may_be_kept():
    fast, programs = compiled(plain, dynamic=True)
    for rows in (4, 24), (2, 2), (3, 71):
        given = inputs(rows=rows)
        got, want = (f(*given) * 3 for f in (fast, plain))
        for _ in range(2):
            pair = [torch.autograd.grad(y, given[:3], retain_graph=True) for y in (got, want)]
            torch.testing.assert_close((got, pair[0]), (want, pair[1]))
    assert len(programs) == 2 and largest(*programs) <= ROWS * WORDS / 2


def test_a_bad_label_raises():
    *given, labels = inputs()
    labels[3, 7] = WORDS
    with pytest.raises(IndexError, match=f"index {WORDS}"):
        compiled(plain)[0](*given, labels)


def test_logits_that_are_returned_or_mixed_across_rows_stay_whole():
    def returned(x, w, b, labels):
        return plain(x, w, b, labels), F.linear(x, w, b)

    def centred(x, w, b, labels):
        logits = F.linear(x, w, b).flatten(0, 1)
        return F.cross_entropy(logits - logits.mean(0), labels.flatten())

    for loss in returned, centred:
        assert largest(*check(loss, *inputs(), grad=True)) == ROWS * WORDS
