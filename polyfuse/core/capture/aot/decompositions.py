"""The operators that are traced as other operators, for want of a lowering or to save memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polyfuse.core.capture.aot import extensions
from polyfuse.core.capture.aot.quantisation import quantisation_decompositions
from polyfuse.core.capture.overrides import overridden_operators
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.lowering.softmax import SOFTMAX_STATISTICS
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry
from polyfuse.core.torch_internals.dispatcher import stock_decompositions
from polyfuse.core.torch_internals.fakes import guard_or_false, real_tensors, statically_known_true
from polyfuse.core.torch_internals.tensors import suggested_memory_format

aten = torch.ops.aten
Decomposition = Callable[..., Any]
Table = dict[Any, Decomposition]

# PyTorch's own decompositions that were compared with eager on its operator samples.
_STOCK = """
    binary_cross_entropy_backward binary_cross_entropy_with_logits
    huber_loss huber_loss_backward mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
    soft_margin_loss soft_margin_loss_backward
    _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
    cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward
    _prelu_kernel_backward _weight_norm_interface native_dropout_backward renorm
    _chunk_cat _euclidean_dist affine_grid_generator block_diag dist linalg_cross
    rot90 rrelu_with_noise_backward trace
"""
# With more choices, `isin` is faster by eager's sort than by comparing every pair.
_FEW_CHOICES = 256
_PADDING_MASK = 1
_OWN: Table = {}


def decomposition_table(options: Options) -> Table:
    table = _table() | quantisation_decompositions()
    table[aten.max_pool2d_with_indices_backward.default] = partial(_max_pool_gradient, options)
    if not options.eager_random:
        table[aten.multinomial.default] = _draw_categories
    # Dynamo defines this operator when it first rewrites `addcmul_` or its kin.
    if (fma := getattr(torch.ops.prims, "fma", None)) is not None:
        table[fma.default] = _multiply_add
    for operator in overridden_operators():
        table.pop(operator, None)
    return table | extensions.REGISTERED


@cache
def _table() -> Table:
    stock = [getattr(aten, name) for name in _STOCK.split() if hasattr(aten, name)]
    return {**stock_decompositions(stock), **_OWN}


def _decomposes(*operators: Any) -> Callable[[Decomposition], Decomposition]:
    """Register a decomposition. It may decline by returning `NotImplemented`."""

    def register(decomposition: Decomposition) -> Decomposition:
        _OWN.update(dict.fromkeys(operators, decomposition))
        return decomposition

    return register


def _is_empty(x: Tensor) -> bool:
    """False also if that depends on the data."""
    return guard_or_false(x.numel() == 0)


def _multiply_add(a: Any, b: Any, c: Tensor) -> Any:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.addcmul(c, a, b)
    return torch.add(c, a, alpha=b) if isinstance(a, Tensor) else torch.add(c, b, alpha=a)


@_decomposes(aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def _norm(x: Tensor, order: Any = 2, dims: Any = None, keepdim: bool = False) -> Any:
    return torch.linalg.vector_norm(x, 2 if order is None else order, dims or None, keepdim)


@_decomposes(aten._assert_async.default)
def _assert_true(x: Tensor) -> Any:
    """Use the overload with a message, because tracing drops this one as unused."""
    return aten._assert_async.msg(x, "Expected Tensor with single nonzero value, but got zero")


@_decomposes(aten.mvlgamma.default)
def _multivariate_log_gamma(x: Tensor, p: int) -> Any:
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    shifts = torch.arange(0.5 - p / 2, 0.5, 0.5, dtype=dtype, device=x.device)
    return (shifts + x.unsqueeze(-1)).lgamma().sum(-1) + p * (p - 1) * math.log(math.pi) / 4


@_decomposes(aten._cdist_forward.default)
def _distances(a: Tensor, b: Tensor, order: float, mode: int | None) -> Any:
    return _lengths(a.unsqueeze(-2) - b.unsqueeze(-3), order)


def _lengths(vectors: Tensor, order: float) -> Any:
    return vectors.sum(-1) if _is_empty(vectors) else torch.linalg.vector_norm(vectors, order, -1)


def _length_gradient(grad: Tensor, vectors: Tensor, order: float, lengths: Tensor) -> Tensor:
    grad, lengths = grad.unsqueeze(-1), lengths.unsqueeze(-1)
    if order in (0, 1, math.inf):
        counts = vectors.abs() == lengths if order == math.inf else order
        return grad * vectors.sign() * counts
    slopes = (
        vectors / lengths
        if order == 2
        else vectors.sign() * (vectors.abs() / lengths) ** (order - 1)
    )
    return torch.where((lengths == 0) | ((vectors == 0) & (order < 1)), 0, grad * slopes)


@_decomposes(aten._cdist_backward.default)
def _distances_gradient(grad: Tensor, a: Tensor, b: Tensor, order: float, lengths: Tensor) -> Any:
    return _length_gradient(grad, a.unsqueeze(-2) - b.unsqueeze(-3), order, lengths).sum(-2)


def _pairs_of_rows(x: Tensor) -> Any:
    return torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)


@_decomposes(aten._pdist_forward.default)
def _pairwise_distances(x: Tensor, order: float = 2) -> Any:
    if not isinstance(x.shape[0], int):
        return NotImplemented
    first, second = _pairs_of_rows(x)
    return _lengths(x[first] - x[second], order)


@_decomposes(aten._pdist_backward.default)
def _pairwise_distances_gradient(grad: Tensor, x: Tensor, order: float, lengths: Tensor) -> Any:
    if not isinstance(x.shape[0], int):
        return NotImplemented
    first, second = _pairs_of_rows(x)
    pulls = _length_gradient(grad, x[first] - x[second], order, lengths)
    return torch.zeros_like(x).index_add(0, first, pulls).index_add(0, second, -pulls)


@_decomposes(aten.embedding_renorm.default)
def _limit_norms(table: Tensor, indices: Tensor, most: float, order: float) -> Any:
    rows = table[indices]
    norms = torch.linalg.vector_norm(rows, order, -1, keepdim=True)
    return table.index_put(
        [indices], torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    )


@_decomposes(aten._histogramdd_from_bin_tensors.default)
def _count_in_cells(
    points: Tensor, edges: list[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Any:
    """The last bin of each dimension includes its right edge."""
    shape = [x.shape[0] - 1 for x in edges]
    if len(edges) != points.shape[-1] or any(
        x.dtype != points.dtype or x.dim() != 1 for x in edges
    ):
        return NotImplemented
    if not all(guard_or_false(n > 0) for n in shape):
        return NotImplemented
    cells: Any = 0
    amounts = torch.ones_like(points[..., 0]) if weight is None else weight
    volumes = points.new_ones(())
    for x, own, count in zip(points.unbind(-1), edges, shape, strict=True):
        found = torch.searchsorted(own, x.contiguous(), right=True) - 1
        cells = cells * count + found.clamp(0, count - 1)
        amounts = torch.where((x >= own[0]) & (x <= own[-1]), amounts, 0)
        volumes = volumes.unsqueeze(-1) * own.diff()
    totals = points.new_zeros(math.prod(shape)).index_add(0, cells.flatten(), amounts.flatten())
    return totals.view(shape) / totals.sum() / volumes if density else totals.view(shape)


@_decomposes(aten.histogram.bins_tensor)
def _count_in_bins(x: Tensor, edges: Tensor, *, weight: Any = None, density: bool = False) -> Any:
    if weight is not None and (weight.shape != x.shape or weight.dtype != x.dtype):
        return NotImplemented
    totals = _count_in_cells(x.unsqueeze(-1), [edges], weight=weight, density=density)
    return totals if totals is NotImplemented else (totals, edges.clone())


@_decomposes(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def _is_among(x: Any, choices: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if not isinstance(choices, Tensor):
        return x != choices if invert else x == choices
    if not guard_or_false(choices.numel() <= _FEW_CHOICES):
        return NotImplemented
    found = (choices.flatten() == (x.unsqueeze(-1) if isinstance(x, Tensor) else x)).any(-1)
    return ~found if invert else found


def _draw_categories(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """Sample by exponential clocks: each category draws a time at its rate; the earliest win."""
    if generator is not None or _is_empty(weights) or (replacement and count != 1):
        return NotImplemented
    rates = _widened(weights)
    valid = ((rates >= 0) & (rates < torch.inf)).all() & (rates > 0).any(-1).all()
    aten._assert_async.msg(valid, "multinomial needs finite weights >= 0, and one > 0 in each row")
    # Neither 0 nor infinity, so that a weight of 0 loses to every other.
    waits = -torch.log1p(-torch.rand_like(rates)).clamp(max=-1e-10)
    speeds = rates / rates.amax(-1, keepdim=True) / waits
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


@_decomposes(aten._weight_norm_interface_backward.default)
def _weight_norm_gradient(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    others = [d for d in range(v.dim()) if d != dim]
    unit, scale = _widened(v) / norms, g / norms
    along = (_widened(grad) * unit).sum(others, keepdim=True) if others else grad * unit
    return (scale * (grad - unit * along)).to(v.dtype), along.to(g.dtype).reshape(g.shape)


@_decomposes(aten._native_multi_head_attention.default)
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    with_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The fast path of `nn.MultiheadAttention`. Any nonzero element of the mask hides a key."""
    if query.is_nested or _is_empty(query):
        return NotImplemented
    if query is key and key is value:
        projected = F.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        parts = (query, key, value), in_weight.chunk(3), in_bias.chunk(3)
        projected = tuple(map(F.linear, *parts))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0
    if with_weights:
        scores = (q * (width // heads) ** -0.5) @ k.transpose(-1, -2)
        weights = (scores if mask is None else scores.masked_fill(mask, -torch.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask)
        weights = query.new_empty(0)
        if mask is not None:
            mixed = mixed.masked_fill(mask.all(-1, keepdim=True), torch.nan)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@_decomposes(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    if x.is_nested or _is_empty(x):
        return NotImplemented
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[n : n + 2] for n in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(h: Tensor) -> Any:
        settings = *projections, mask, False, False, mask_type
        return _multi_head_attention(h, h, h, width, heads, *settings)[0]

    def feed_forward(h: Tensor) -> Any:
        h = F.linear(h, *up)
        return F.linear(F.gelu(h) if use_gelu else h.relu(), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = block(F.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x


def _replace_region(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Some versions of torch give the result an expanded input's strides, which eager does not."""
    steps = zip(x.stride(), x.shape, strict=True)
    if _is_empty(x) or not any(guard_or_false(s == 0) and guard_or_false(n > 1) for s, n in steps):
        return NotImplemented
    return operator(x.clone(), *args, **kwargs)


for _packet in (aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter):
    _OWN[_packet.default] = partial(_replace_region, _packet.default)


# The partitioner recomputes only the operators that it knows to fuse, and saves the operands of
# any other. What follows is traced in those terms, so that large tensors need not be saved.


@_decomposes(aten.detach.default)
def _detach(x: Tensor) -> Any:
    return aten.alias.default(x)


@_decomposes(aten.transpose.int)
def _transpose(x: Tensor, first: int, second: int) -> Any:
    if x.layout is not torch.strided:
        return NotImplemented
    order = list(range(x.dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return aten.permute.default(x, order)


@_decomposes(aten.threshold_backward.default)
def _relu_gradient(grad: Tensor, x: Tensor, threshold: Any) -> Any:
    """Written with a comparison, so that a mask can be saved in place of `x`."""
    if not statically_known_true(threshold == 0) or grad.dtype != x.dtype:
        return NotImplemented
    return torch.where(x <= 0, grad.new_zeros(()), grad)


def _widened(x: Tensor) -> Tensor:
    return x.contiguous().to(torch.promote_types(x.dtype, torch.float32))


@_decomposes(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    y = _widened(x)
    if not _is_empty(x):
        # The partitioner will not recompute a use that comes after one which it cannot fuse.
        earlier = aten.alias.default(y)
        top, total = SOFTMAX_STATISTICS(y, dim)
        y = earlier - top - total.log()
    return y if half_to_float else y.to(x.dtype, copy=y is x)


@_decomposes(aten._log_softmax_backward_data.default)
def _log_softmax_gradient(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Any:
    wide = _widened(grad)
    return (wide - _widened(y).exp() * grad.sum(dim, keepdim=True, dtype=wide.dtype)).to(dtype)


def _max_pool_gradient(options: Options, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    """The same gradient, from the shape of `x` and positions that can be saved in two bytes.

    In a large image, those count from the first row of their window.
    """
    *settings, positions = rest
    (height, *_), stride, (padding, *_), (dilation, *_) = (
        [n] if isinstance(n, int) else n for n in settings[:4]
    )
    is_small = statically_known_true(x.shape[-2] * x.shape[-1] <= 2**15)
    if not (is_small or statically_known_true((height * dilation + padding) * x.shape[-1] < 2**15)):
        return NotImplemented
    if _repeats_along(x, -2) and _repeats_along(x, -1):
        return NotImplemented
    with real_tensors():
        if DType.I16 not in registry.select(options.target, x.device).target.capabilities().dtypes:
            return NotImplemented
    if is_small:
        positions = positions.short().long()
    else:
        rows = torch.arange(grad.shape[-2], device=x.device)[:, None]
        first = rows * ((stride or [height])[0] * x.shape[-1])
        positions = (positions - first).short().long() + first
    shaped = grad.new_zeros(()).expand(x.shape)
    gradient = aten.max_pool2d_with_indices_backward(grad, shaped, *settings, positions)
    return gradient.contiguous(memory_format=suggested_memory_format(x))


def _repeats_along(x: Tensor, dim: int) -> bool:
    """Whether `x` is expanded along `dim`, as the placeholder tensors made here are."""
    return guard_or_false(x.stride(dim) == 0) or guard_or_false(x.shape[dim] <= 1)


def _likelihood(operator: Any, x: Tensor, target: Tensor, *settings: Any) -> Any:
    """Gather each row's target element first, so that the loss does not need all of `x`."""
    if _repeats_along(x, min(1, x.dim() - 1)):
        return NotImplemented
    classes, ignored = min(1, x.dim() - 1), settings[-1]
    chosen = torch.where(target == ignored, 0, target.long())
    chosen = chosen.unsqueeze(classes) if chosen.dim() < x.dim() else chosen
    return operator(x.gather(classes, chosen).expand(x.shape), target, *settings)


def _likelihood_gradient(operator: Any, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    """The same gradient, which needs only the shape of `x`."""
    if _repeats_along(x, min(1, x.dim() - 1)):
        return NotImplemented
    return operator(grad, grad.new_zeros((), dtype=x.dtype).expand(x.shape), *rest)


for _operator in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
    _OWN[_operator] = partial(_likelihood, _operator)
for _operator in (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default):
    _OWN[_operator] = partial(_likelihood_gradient, _operator)
