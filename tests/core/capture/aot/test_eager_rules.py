import pytest
import support
import torch
import torch.nn.functional as F


def channels_last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_keep_the_channels_last_strides_that_eager_keeps(dynamic):
    def program(x, volume):
        rolled = x.roll(1, 2)
        unpooled = F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        padded = [F.pad(volume, (1,) * 6, mode) for mode in ("reflect", "replicate")]
        return rolled, rolled.reshape(-1), x.roll(1), F.channel_shuffle(x, 2), unpooled, padded

    inputs = channels_last(2, 4, 4, 6).requires_grad_(), channels_last(2, 3, 2, 3, 4)
    support.check(program, *inputs, dynamic=dynamic, grad=True)


def test_results_are_contiguous_where_eagers_are():
    def program(x, mean, variance):
        norms = [F.batch_norm(x, mean.clone(), variance.clone(), training=t) for t in (False, True)]
        return F.logsigmoid(x), 2**x, F.batch_norm(x, None, None, training=True), norms

    x = torch.randn(2, 5, 3).transpose(1, 2).requires_grad_()
    support.check(program, x, torch.randn(3), torch.rand(3) + 1, grad=True)


def test_a_dropout_that_is_off_gives_its_input():
    def program(x):
        y = x + 1
        F.dropout(y, 0.5, training=False).mul_(2)
        F.dropout(x, 0.0).neg_()
        return y

    support.check(program, torch.randn(5), exact=True)


@pytest.mark.parametrize("bad", [-1, 4])
def test_one_hot_rejects_a_bad_class_as_a_bad_index(bad):
    def program(classes):
        return F.one_hot(classes, 4)

    support.check(program, torch.tensor([[0, 3, 1], [2, 2, 0]]).t())
    with pytest.raises(IndexError):
        support.compiled(program)[0](torch.tensor([0, bad]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_where_eager_rounds_it(dtype):
    def program(a, b, wide):
        sums = a + 0.1, a - 0.3, 0.1 - a, a + 2049, a + wide, wide - a, a + 1e6
        return sums, a * 0.1, a.div(b, rounding_mode="trunc"), (a * 8).round() ** 3

    a = torch.cat([torch.randn(253) * 3, torch.tensor([0.1, 0.3, -0.1])]).to(dtype)
    support.check(program, a, (torch.randn(256) / 10).to(dtype), torch.tensor(0.1), exact=True)


def test_a_symbolic_size_is_rounded_before_it_is_added_to_halves():
    def program(x):
        return x + x.shape[0] * 101, x.shape[0] * 101 - x

    support.check(program, torch.randn(43).half(), dynamic=True, exact=True)


def test_the_first_operand_chooses_between_two_layouts():
    def program(a, b):
        return [f(*pair) for f in (torch.copysign, torch.xlogy) for pair in ((a, b), (b, a))]

    a, b = torch.rand(5, 3).t() + 1, torch.rand(3, 5) + 1
    support.check(program, a.requires_grad_(), b.requires_grad_(), grad=True)
    support.check(lambda a, b: (a // b, b // a, a // 2), a.detach(), b.detach(), dynamic=True)


@pytest.mark.parametrize("dim", [-1, 1])
def test_unique_slices_have_eagers_shape_and_strides(dim):
    def program(x):
        return x.unique(dim=dim), x.unique_consecutive(return_counts=True, dim=dim)

    support.check(program, torch.randn(2, 3, 4).repeat(1, 2, 2), strict=False)


def test_the_rules_hold_in_inference_mode():
    def program(x, y):
        F.dropout(y, 0.0).neg_()
        return x.roll(1, 2), F.logsigmoid(x), F.interpolate(x, scale_factor=1.7, mode="bilinear")

    with torch.inference_mode():
        support.check(program, channels_last(2, 4, 4, 6), torch.randn(3))


@pytest.mark.parametrize("loss", [F.binary_cross_entropy, F.binary_cross_entropy_with_logits])
def test_an_unreduced_loss_has_eagers_strides(loss):
    def program(a, b):
        pairs = (a, b), (b, a), (a, a), (a[:, None], b[:, None])
        return [loss(x, y, w, reduction="none") for x, y in pairs for w in (None, y)]

    support.check(program, torch.rand(5, 3).t(), torch.rand(3, 5))


def test_counts_and_positions_have_their_own_type():
    def program(x):
        flags = {"return_inverse": True, "return_counts": True}
        counted = x.unique(**flags), x.unique(dim=0, **flags), x.unique_consecutive(**flags)
        return counted, counted[0][2] * 100, x.bincount(minlength=2) * 100

    support.check(program, torch.tensor([3, 3, 0, 3, 5], dtype=torch.int8), strict=False)
