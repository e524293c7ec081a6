"""Ways in which people store quantised weights, each with its dequantisation in plain PyTorch.

A function takes the columns, the depth and the dtype. It gives the stored tensors, and a function
from those to weights of `[columns, depth]`. Scales are powers of two, so that small sums are exact.
"""

import torch

PACKINGS = {}


def packing(function):
    PACKINGS[function.__name__] = function
    return function


def integers(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape).to(dtype)


def scales(dtype, *shape):
    return (2.0 ** torch.randint(-2, 1, shape)).to(dtype)


def in_groups(values, scale):
    return (values.unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]).flatten(-2)


@packing
def nibbles(n, k, dtype):
    def weights(packed, scale):
        values = torch.stack((packed & 15, packed >> 4), -1).flatten(1)
        return in_groups(values.to(dtype) - 8, scale)

    return (integers(torch.uint8, n, k // 2), scales(dtype, n, k // 128)), weights


@packing
def signed_nibbles(n, k, dtype):
    def weights(packed, scale):
        return torch.stack((packed << 4 >> 4, packed >> 4), -1).flatten(1).to(dtype) * scale

    return (integers(torch.int8, n, k // 2), scales(dtype, n, 1)), weights


@packing
def halves_of_blocks(n, k, dtype):
    """As llama.cpp's Q4_0."""

    def weights(packed, scale):
        values = torch.cat((packed & 15, packed >> 4), -1).to(torch.int8) - 8
        return (values * scale).flatten(1)

    return (integers(torch.uint8, n, k // 32, 16), scales(dtype, n, k // 32, 1)), weights


@packing
def halves_of_rows(n, k, dtype):
    def weights(packed, scale):
        return in_groups(torch.cat((packed // 16, packed % 16), 1).to(dtype), scale)

    return (integers(torch.uint8, n, k // 2), scales(dtype, n, k // 64)), weights


@packing
def two_bits(n, k, dtype):
    def weights(packed, scale):
        shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=packed.device)
        return ((packed[..., None] >> shifts & 3).flatten(1).to(dtype) - 1) * scale

    return (integers(torch.uint8, n, k // 4), scales(dtype, 1)), weights


@packing
def table(n, k, dtype):
    """As NF4."""

    def weights(packed, values, scale):
        codes = torch.stack((packed >> 4, packed & 15), -1).flatten(1)
        return in_groups(values[codes.long()], scale).to(dtype)

    stored = integers(torch.uint8, n, k // 2), torch.randperm(16) - 8.0
    return (*stored, scales(torch.float32, n, k // 64)), weights


@packing
def small_blocks_of_a_table(n, k, dtype):
    """As NVFP4: a vector's lanes have different scales."""

    def weights(packed, values, scale):
        codes = torch.stack((packed & 15, packed >> 4), -1).flatten(1)
        return in_groups(values[codes.int()], scale.to(dtype))

    stored = integers(torch.uint8, n, k // 2), (torch.randperm(16) - 8.0).to(dtype)
    return (*stored, scales(torch.float8_e4m3fn, n, k // 16)), weights


def fields(words, dim):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    if dim == 0:
        return (words[:, None] >> shifts[:, None] & 15).flatten(0, 1)
    return (words[..., None] >> shifts & 15).flatten(1)


@packing
def words(n, k, dtype):
    def weights(packed, zero, scale):
        values = fields(packed, 1).unflatten(1, (-1, 128)).to(dtype)
        return (values * scale + zero).flatten(1)

    groups = n, k // 128, 1
    return (
        integers(torch.int32, n, k // 8),
        -scales(dtype, *groups),
        scales(dtype, *groups),
    ), weights


@packing
def words_down_columns(n, k, dtype):
    """As GPTQ."""

    def weights(packed, zeros, scale):
        values = fields(packed, 0).unflatten(0, (-1, 128)) - fields(zeros, 1)[:, None]
        return (values.to(dtype) * scale[:, None]).flatten(0, 1).t()

    stored = integers(torch.int32, k // 8, n), integers(torch.int32, k // 128, n // 8)
    return (*stored, scales(dtype, k // 128, n)), weights


@packing
def words_with_shuffled_groups(n, k, dtype):
    """As GPTQ with its activation order."""

    def weights(packed, group, scale):
        return ((fields(packed, 0) - 8).to(dtype) * scale[group]).t()

    stored = integers(torch.int32, k // 8, n), torch.randint(k // 128, (k,))
    return (*stored, scales(dtype, k // 128, n)), weights


@packing
def words_across_columns(n, k, dtype):
    """As AWQ."""

    def weights(packed, scale):
        values = fields(packed, 1).view(k, -1, 2, 4).mT.reshape(k // 128, 128, n)
        return ((values - 8).to(dtype) * scale[:, None]).flatten(0, 1).t()

    return (integers(torch.int32, k, n // 8), scales(dtype, k // 128, n)), weights


@packing
def bytes_with_a_scale(n, k, dtype):
    stored = integers(torch.int8, n, k) >> 3, scales(dtype, n, 1)
    return stored, lambda values, scale: values.to(dtype) * scale


@packing
def float8_in_squares(n, k, dtype):
    def weights(values, scale):
        spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n]
        return (values.float() * spread).to(dtype)

    values = torch.randint(-8, 9, (n, k)).to(torch.float8_e4m3fn)
    return (values, scales(torch.float32, -(-n // 128), k // 128)), weights


@packing
def bytes_across_columns(n, k, dtype):
    def weights(values, scale):
        return (values.unflatten(0, (-1, 128)).to(dtype) * scale[:, None]).flatten(0, 1).t()

    return (integers(torch.int8, k, n) >> 3, scales(dtype, k // 128, n)), weights
