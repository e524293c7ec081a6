"""Which matmuls, convolutions and attention the CUDA target takes from cuBLAS and cuDNN."""

from __future__ import annotations

from polyfuse.sdk import (
    BlockAttention,
    DType,
    Index,
    Indirect,
    Kernel,
    Load,
    Matmul,
    Route,
    Store,
    indices,
)
from polyfuse.targets.cuda.geometry import SMALLEST_DOT
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.matmuls import tiles
from polyfuse.targets.cuda.matmuls.descriptors import Descriptor
from polyfuse.targets.cuda.matmuls.form import LONGEST_PROLOGUE, TiledMatmul, is_table
from polyfuse.targets.cuda.rewrites import VECTOR_BYTES

SHORTEST_SIDE = 8
FEW_QUERIES = 64
WIDEST_HEAD = 256  # A row of results, and one of `q`, must fit in registers.
# A library multiplies perhaps a fifth faster. Past this many multiplications that decides, unless
# the sums are so short that a pass over the result costs more.
_MOST_MULTIPLICATIONS, _LONGEST_SUM = 1 << 32, 2304
# The least depth and number of weights that fill a tile for few rows: computed ones, and plain.
_SMALLEST_COMPUTED, _SMALLEST_PLAIN = (64, 1 << 14), (256, 1 << 18)
# With more rows, computed weights are better written out once, and plain ones left to cuBLAS.
_MOST_ROWS_ON_COMPUTED, _MOST_ROWS_ON_PLAIN = 128, 16
_LONGEST_GATE = 4096
_MOST_REPEATED = 1 << 20  # elements
_ATTENDED = DType.F16, DType.BF16, DType.F32


def flash_attention(kernel: Kernel) -> BlockAttention | None:
    found = BlockAttention.of(kernel.nests[0]) if len(kernel.nests) == 1 else None
    if found is None or any(x.dtype not in _ATTENDED for x in found.operands):
        return None
    return found if all(x.interval[1] <= WIDEST_HEAD for x in _heads(found)) else None


def _heads(attention: BlockAttention) -> list[Index]:
    axes = attention.column, *(product.depth for product in attention.products)
    return [axis.extent for axis in axes if axis is not None]


def generates(kernel: Kernel) -> bool:
    return flash_attention(kernel) is not None or bool(_tiled(kernel))


def _tiled(kernel: Kernel) -> list[TiledMatmul]:
    """Each nest's form, if one launch on `tl.dot` suits them all."""
    forms = [form for form in map(TiledMatmul.of, kernel.nests) if form is not None]
    if len(forms) < len(kernel.nests):
        return []
    if all(form.left.axes for form in forms):
        return forms
    return forms if _all_stream_weights(forms) else []


def route(kernel: Kernel, gpu: Gpu) -> Route:
    if (attention := flash_attention(kernel)) is not None:
        is_wide = all(x.hint >= SHORTEST_SIDE for x in (attention.key.extent, *_heads(attention)))
        return Route.GENERATE if is_wide else Route.LIBRARY
    forms = _tiled(kernel)
    if _all_stream_weights(forms):
        return Route.GENERATE
    matmul = Matmul.of(kernel.nests[0])
    if matmul is not None and matmul.has_vector and not forms:
        # Memory is the limit, so a plain reduction is as fast, and it fuses.
        left = matmul.left
        is_plain = isinstance(left, Load) and left.mask is None and isinstance(matmul.right, Load)
        return Route.GENERATE if is_plain and left.dtype.arithmetic is DType.F32 else Route.LIBRARY
    if len(forms) != 1 or not forms[0].is_plain:
        return Route.LIBRARY
    form = forms[0].as_matrices()
    if form.group is not None or form.dtype is DType.I8 or _saves_more_than_it_loses(form, gpu):
        return Route.GENERATE
    return (
        Route.RACE
        if _may_win(kernel, forms[0]) or tiles.is_persistent(form, gpu)
        else Route.LIBRARY
    )


def _all_stream_weights(forms: list[TiledMatmul]) -> bool:
    return tiles.have_few_rows(forms) and all(map(_streams_weights, forms))


def _streams_weights(form: TiledMatmul) -> bool:
    """Whether it is best to read the weights once, as they are stored, for all of a few rows."""
    narrow, wide = form.narrow_and_wide
    rows, depth = form.few, form.stage.extent.hint
    is_gathered = any(isinstance(s, Indirect) for x in wide.loads for s in x.address.symbols)
    if is_gathered or not wide.is_plain:
        # If the rows grow, the weights are read many times, which only narrow ones can afford.
        can_grow = is_gathered or narrow.lines.static is not None
        can_grow = can_grow or tiles.bytes_of_a_term(wide) <= len(form.matmuls)
        pays = rows <= _MOST_ROWS_ON_COMPUTED and can_grow and _unpacks_quickly(form)
        least_depth, fewest = _SMALLEST_COMPUTED
    else:
        # A symbolic number of rows may grow to where cuBLAS is several times faster.
        is_few = narrow.lines.interval[1] <= _MOST_ROWS_ON_PLAIN
        is_linear = wide.along_depth and narrow.along_depth and not form.batches
        (least_depth, fewest), pays = _SMALLEST_PLAIN, is_few and is_linear
    weights = wide.lines.hint * depth * len({*wide.values})
    return pays and _prologue_pays(form) and depth >= least_depth and weights >= fewest


def _prologue_pays(form: TiledMatmul) -> bool:
    """Whether repeating it in every tile takes less time than a launch of its own."""
    elements = form.rows * sum(stage.extent.hint for stage in form.prologue)
    repeated = elements * form.right.lines.hint // SMALLEST_DOT
    # Unpacking leaves no instructions to spare.
    most = _MOST_REPEATED if form.right.is_plain else 0
    return elements <= LONGEST_PROLOGUE and repeated <= most


def _unpacks_quickly(form: TiledMatmul) -> bool:
    """Not if each term divides by a symbolic size, or gathers from anything but a table."""
    _, wide = form.narrow_and_wide
    parts = (part for s in wide.body for index in indices(s) for part in index.compounds())
    divides = any(x.varies and x.op in ("//", "%") and x.right.static is None for x in parts)
    return not divides and all(map(is_table, form.gathers))


def _saves_more_than_it_loses(form: TiledMatmul, gpu: Gpu) -> bool:
    """For two matmuls with one result, where the library would write two and read them again.

    Nothing hides the epilogue, so with a longer sum or more results the library is faster.
    """
    stores = sum(isinstance(x, Store) for x in form.nest.accesses)
    if len(form.matmuls) < 2 or stores > 1 or len({*form.left.values}) > 1:
        return False
    is_copied = Descriptor.of(form, form.left, form.left.values[0], 128) is not None
    return is_copied and tiles.is_persistent(form, gpu) and form.stage.extent.hint <= _LONGEST_GATE


def _may_win(kernel: Kernel, form: TiledMatmul) -> bool:
    nest, stage = form.nest, form.stage
    if nest.accesses[-1].address.stride(nest.axes[-1]) != 1:  # The result is not channels-last.
        return False
    is_small = nest.extent.hint * stage.extent.hint <= _MOST_MULTIPLICATIONS
    is_misaligned = stage.axes[-1].extent.hint * form.dtype.itemsize < VECTOR_BYTES
    saves_a_pass = len(kernel.origins) > 1 and stage.extent.hint <= _LONGEST_SUM
    return is_small or is_misaligned or saves_a_pass
