"""More families for the sweep, from real models. Their shapes too are drawn from SWEEP_SEED."""

import importlib

import sweep
import torch
import torch.nn.functional as F
from workloads import KERNELS, Workload, randn

importlib.reload(sweep)  # It reads the seed, and lists its own families, when it is imported.
KERNELS.clear()
family, filled = sweep.family, sweep.filled


@family(per_group=(4, 40), side=(8, 96))
def group_norm_channels_last(d, per_group, side):
    """Stable Diffusion's residual blocks."""
    x = filled(d, 32 * per_group, side, side).contiguous(memory_format=torch.channels_last)
    inputs = x, randn(d, 32 * per_group), randn(d, 32 * per_group)
    return Workload(lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), inputs)


@family(channels=(32, 640), side=(8, 64))
def upsample_and_join(d, channels, side):
    """A U-Net's way up."""
    x = filled(d, channels, side, side, share=8)
    inputs = x, randn(d, len(x), channels // 2, 2 * side, 2 * side)
    return Workload(lambda x, y: torch.cat((F.interpolate(x, scale_factor=2), y), 1), inputs)


@family(length=(64, 4096), heads=(4, 64), half=(16, 128))
def head_norm_and_rotary(d, length, heads, half):
    """Qwen's and Gemma's queries."""

    def program(q, weight, cos, sin):
        q = F.rms_norm(q, (2 * half,), weight, 1e-6).transpose(1, 2)
        return q * cos + torch.cat((-q[..., half:], q[..., :half]), -1) * sin

    tables = randn(d, length, 2 * half), randn(d, length, 2 * half)
    return Workload(program, (filled(d, length, heads, 2 * half), randn(d, 2 * half), *tables))


@family(n=(256, 16384))
def bias_gelu_train(d, n):
    """A transformer's hidden layer, whose bias takes a sum down the columns."""
    inputs = filled(d, n, grad=True), randn(d, n, grad=True)
    return Workload(lambda x, b: F.gelu(x + b, approximate="tanh"), inputs, train=True)


@family(length=(64, 4096), n=(256, 4096))
def modulated_norm_train(d, length, n):
    """A diffusion transformer's norm, with a scale and a shift for each image."""
    x = filled(d, length, n, grad=True)
    inputs = x, *(randn(d, len(x), 1, n, grad=True) for _ in range(2))
    return Workload(lambda x, a, b: F.layer_norm(x, (n,)) * (1 + a) + b, inputs, train=True)


@family(windows=(2, 16), window=(4, 12), n=(48, 768))
def shifted_windows(d, windows, window, n):
    """Swin's norm, roll and partition."""

    def program(x):
        x = F.layer_norm(x, (n,)).roll((-(window // 2),) * 2, (1, 2))
        return x.view(-1, windows, window, windows, window, n).transpose(2, 3).contiguous()

    return Workload(program, (filled(d, windows * window, windows * window, n),))


@family(channels=(32, 1536), side=(7, 112))
def squeeze_and_scale(d, channels, side):
    """EfficientNet's gate, without its two small matmuls."""

    def program(x):
        x = F.silu(x)
        return x * x.mean((2, 3), keepdim=True).sigmoid()

    return Workload(program, (filled(d, channels, side, side),))


@family(channels=(3, 64), side=(24, 256), factor=(2, 4))
def pixel_shuffle(d, channels, side, factor):
    """The last layer of a super-resolution model."""
    x = filled(d, channels * factor**2, side, side)
    return Workload(lambda x: F.leaky_relu(F.pixel_shuffle(x, factor), 0.2), (x,))
