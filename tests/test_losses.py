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


def shifted(x, w, b, labels):
    logits = F.linear(x, w, b).float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, WORDS), labels[:, 1:].reshape(-1))


def by_hand(x, w, b, labels):
    logits = F.linear(x, w, b)
    return (logits.logsumexp(-1) - logits.gather(-1, labels[..., None] % WORDS)[..., 0]).mean()


def indexed(x, w, b, labels):
    logits = F.linear(x, w, b).flatten(0, 1).log_softmax(-1)
    return -logits[torch.arange(len(logits)), labels.flatten()].mean()


def with_temperature(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w).flatten(0, 1) * b[0].exp(), labels.flatten())


def weighted(x, w, b, labels):
    return plain(x, w, b, labels, weight=b.detach().abs(), label_smoothing=0.1)


def with_accuracy(x, w, b, labels):
    logits = F.linear(x, w, b)
    is_right = logits.max(-1).indices == labels
    return F.cross_entropy(logits.transpose(1, 2), labels), is_right.float().mean()


def many_labels(x, w, b, labels):
    wanted = labels[..., None] == torch.arange(WORDS)
    return F.binary_cross_entropy_with_logits(F.linear(x, w, b), wanted.float())


def both_trained(x, w, b, labels):
    other = F.linear(x.flip(-1), w).softmax(-1)
    return F.kl_div(F.linear(x, w, b).log_softmax(-1), other, reduction="sum") / ROWS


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
        (shifted, [4, 1]),
        (by_hand, [3, 0]),
        pytest.param(indexed, [3, 0], marks=slow),
        (with_temperature, [3, 0]),
        pytest.param(weighted, [3, 0], marks=slow),
        pytest.param(with_accuracy, [3, 0], marks=slow),
        pytest.param(many_labels, [3, 0], marks=slow),
        pytest.param(both_trained, [2, 6], marks=slow),
        (for_each_row, [1, 3]),
        (clipped, [1, 3]),
    ],
)
def test_the_logits_never_exist_whole(loss, counts):
    programs = check(loss, *inputs(), grad=True)
    assert largest(*programs) <= ROWS * WORDS / 2
    assert [multiplications(program) for program in programs] == counts


def test_a_gradient_that_another_comes_from_is_scaled_once():
    def biased(x, w, b, labels):
        logits = F.linear(x, w).flatten(0, 1)
        return F.cross_entropy(logits + (b + w.sum(1)), labels.flatten())

    check(biased, *inputs(), grad=True)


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


@pytest.mark.parametrize(
    "loss", [plain, *(pytest.param(x, marks=slow) for x in (by_hand, shifted))]
)
def test_the_number_of_rows_may_change_and_the_graph_may_be_kept(loss):
    fast, programs = compiled(loss, dynamic=True)
    for rows in (4, 24), (2, 3), (3, 71):
        given = inputs(rows=rows)
        got, want = (f(*given) * 3 for f in (fast, loss))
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


def test_the_gradient_of_the_logits_is_written_over_them():
    fast, programs = compiled(plain)
    fast(*inputs()).backward()
    written = {root for step in programs[0].program.steps for root in step.writes}
    assert sum(root.numel.hint >= ROWS // 2 * WORDS for root in written) == 1
