"""Which matmuls, convolutions and attention the CUDA target takes from cuBLAS and cuDNN."""

from __future__ import annotations

from polyfuse.sdk import DType, Kernel, Load, Matmul, Route, StridedAttention
from polyfuse.targets.cuda.matmuls import tiled_matmul
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES

_SHORTEST_SIDE = 8
_WIDEST_HEAD = 256  # A row of results, and one of `q`, must fit in registers.
# A library multiplies perhaps a fifth faster. Past this many multiplications that decides, unless
# the sums are so short that a pass over the result costs more.
_MOST_MULTIPLICATIONS, _LONGEST_SUM = 1 << 32, 2304


def flash_attention(kernel: Kernel) -> StridedAttention | None:
    found = StridedAttention.of(kernel.nests[0]) if len(kernel.nests) == 1 else None
    if found is None or not found.q.dtype.is_half:
        return None
    is_narrow = all(axis.extent.interval[1] <= _WIDEST_HEAD for axis in (found.depth, found.column))
    return found if is_narrow else None


def generates(kernel: Kernel) -> bool:
    return flash_attention(kernel) is not None or all(map(tiled_matmul, kernel.nests))


def route(kernel: Kernel) -> Route:
    if (attention := flash_attention(kernel)) is not None:
        axes = attention.query, attention.key, attention.depth, attention.column
        is_wide = all(axis is not None and axis.extent.hint >= _SHORTEST_SIDE for axis in axes)
        return Route.GENERATE if is_wide else Route.LIBRARY
    matmul = Matmul.of(kernel.nests[0])
    if matmul is not None and matmul.has_vector and isinstance(left := matmul.left, Load):
        # Memory is the limit, so a plain reduction is as fast, and it fuses.
        is_plain = left.mask is None and left.dtype.arithmetic is DType.F32
        return Route.GENERATE if is_plain else Route.LIBRARY
    if matmul is None or not generates(kernel) or not _may_win(kernel, matmul):
        return Route.LIBRARY
    return Route.RACE


def _may_win(kernel: Kernel, matmul: Matmul) -> bool:
    nest, stage = matmul.nest, matmul.stage
    if nest.accesses[-1].address.stride(nest.axes[-1]) != 1:  # The result is not channels-last.
        return False
    is_small = nest.extent.hint * stage.extent.hint <= _MOST_MULTIPLICATIONS
    is_misaligned = stage.axes[-1].extent.hint * matmul.left.dtype.itemsize < VECTOR_BYTES
    saves_a_pass = len(kernel.origins) > 1 and stage.extent.hint <= _LONGEST_SUM
    return is_small or is_misaligned or saves_a_pass
