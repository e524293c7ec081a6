"""Pooling, patches and resizing, forward and backward."""

import math

import pytest
import support
import torch
import torch.nn.functional as F

either_sizes = pytest.mark.parametrize(
    "dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "symbolic"]
)


def images():
    return torch.randn(2, 3, 9, 11, requires_grad=True)


@either_sizes
def test_pooling_with_padding_overhang_and_dilation(dynamic):
    def program(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            *F.max_pool2d(x, (4, 3), (2, 1), 1, (1, 2), ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, (4, 3), (3, 2), 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool3d(x, (2, 3, 3), 2, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, (4, 13)),
            F.adaptive_max_pool2d(x, (3, 4)),
        )

    support.check(program, images(), dynamic=dynamic, grad=True)


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 1, 1, 2), (4, 2, 2)])
def test_max_pooling_reports_the_first_tie_but_the_last_nan(window):
    x = torch.zeros(1, 1, 6, 6)
    x[..., :2, :2], x[..., 3, 3:5] = -math.inf, math.nan
    support.check(lambda x: F.max_pool2d(x, *window, return_indices=True), x, exact=True)


def test_max_pooling_saves_narrow_positions_and_not_its_input():
    forward, _ = support.check(lambda x: F.max_pool2d(x * 2, 2), images(), grad=True)
    _, saved = forward.program.outputs
    assert saved.dtype.bits == 16


def test_patches_fold_back():
    def program(x):
        settings = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": 1, "stride": (1, 2)}
        patches = F.unfold(x, **settings)
        return patches, F.fold(patches * patches, (9, 11), **settings)

    support.check(program, images(), grad=True)


@either_sizes
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_samples_where_eager_does(mode, dynamic):
    def program(x):
        resized = [F.interpolate(x, size, mode=mode) for size in [(1, 4), (9, 23), (14, 5)]]
        resized += [F.interpolate(x, scale_factor=scale, mode=mode) for scale in (2, 3, 1.7)]
        if "nearest" not in mode:
            resized += [F.interpolate(x, n, mode=mode, align_corners=True) for n in (1, 13)]
        return resized

    support.check(program, images().double().detach().requires_grad_(), dynamic=dynamic, grad=True)


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_a_scale_that_barely_changes_the_size_gives_eagers_result(mode):
    def program(x):
        return [F.interpolate(x, scale_factor=scale, mode=mode) for scale in (1.05, 2.08)]

    support.check(program, images().double().detach().requires_grad_(), grad=True, strict=False)


@pytest.mark.parametrize("mode", ["linear", "bicubic"])
def test_a_resize_s_gradient_gathers_from_just_the_outputs_that_read_an_input(mode):
    pairs = [(2, 9), (7, 14), (7, 21), (5, 80), (13, 5), (12, 4), (9, 10), (3, 2), (1499, 2999)]
    rank = 1 if mode == "linear" else 2
    backward = getattr(torch.ops.aten, f"upsample_{mode}{rank}d_backward")
    jobs = [(n, m, aligned) for n, m in pairs for aligned in (False, True)]

    def program(*grads):
        return [
            backward(grad, grad.shape[2:], (*grad.shape[:2], *[3] * (rank - 1), n), aligned)
            for grad, (n, _, aligned) in zip(grads, jobs, strict=True)
        ]

    dtype = torch.float32 if mode == "linear" else torch.float64  # A cubic magnifies rounding.
    grads = [torch.randn(2, 1, *[4] * (rank - 1), m, dtype=dtype) for _, m, _ in jobs]
    for grad in grads:
        grad[1, ..., 0] = grad[1, ..., -1] = math.nan
    (compiled,) = support.check(program, *grads)
    stores = [a for kernel in support.kernels_of(compiled) for a in kernel.accesses]
    assert all(getattr(store, "mode", "set") == "set" for store in stores)


def test_tracing_leaves_the_resize_operators_as_they_were():
    operator = torch.ops.aten.upsample_bilinear2d.vec
    before = dict(operator.py_kernels)
    support.check(lambda x: F.interpolate(x, 4, mode="bilinear"), torch.randn(1, 1, 3, 3))
    assert operator.py_kernels == before


@either_sizes
def test_a_linear_resize_copies_a_dimension_whose_size_stays(dynamic):
    def program(x):
        return F.interpolate(x, scale_factor=(1.1, 1.6), mode="bilinear")

    x = torch.randn(2, 3, 5, 7, requires_grad=True)
    support.check(program, x, dynamic=dynamic, grad=True)


@either_sizes
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resizing_weighs_what_eager_does(mode, dynamic):
    def program(x):
        settings = {"mode": mode, "antialias": True}
        resized = [F.interpolate(x, size, **settings) for size in [(1, 4), (20, 3), (9, 11)]]
        resized.append(F.interpolate(x, scale_factor=(0.45, 1.7), **settings))
        return *resized, F.interpolate(x, (4, 13), align_corners=True, **settings)

    x = torch.randn(2, 3, 9, 11, dtype=torch.float64, requires_grad=True)
    support.check(program, x, dynamic=dynamic, grad=True)
