"""An operand's arithmetic in f16 or bf16, two terms to an instruction.

Converting integers to floats is slower than reading them from memory. But with a small integer as
its low bits, a power of two becomes that power plus the integer, exactly. And an addition or a
multiplication of halves rounds just as eager does by way of f32. Only the sign of a zero may
differ, which no sum shows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polyfuse.sdk import Const, DType, Op, Value, holds_all, value_range
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.matmuls.packings import BitField
from polyfuse.targets.cuda.scope import Scope, Tile, common_shape

_ARITHMETIC = "add", "sub", "mul"
_FRACTION_BITS = {DType.BF16: 7, DType.F16: 10}

# The same value of the body, for each of the terms that one stored element holds.
Terms = Sequence[Value]


class Halves:
    """Writes terms side by side along the last dimension. `single` writes one value as usual."""

    def __init__(
        self, scope: Scope, dtype: DType, shape: tuple[int, ...], single: Callable[[Value], Tile]
    ) -> None:
        self._scope, self._dtype, self._shape, self._single = scope, dtype, shape, single

    def tile(self, terms: Terms) -> Tile:
        """The terms in their own type."""
        first, op = terms[0], _common_op(terms)
        if first.dtype is self._dtype and first.dtype.is_half:
            return self._exact(terms)
        if first.dtype is DType.F32 and self._dtype.is_half and op is not None:
            if value_range(first) is not None and self._are_exact(terms):
                return self._cast(self._exact(terms), self._dtype, DType.F32)
            if op.op in _ARITHMETIC:
                tiles = [self.tile(args) for args in _arguments(terms)]
                text = scalars.expression(op, [tile.text for tile in tiles])
                return self._scope.share(op.op, text, common_shape(tiles))
        return self._joined([self._single(term) for term in terms])

    def _are_exact(self, *groups: Terms) -> bool:
        return all(_is_exact(term, self._dtype) for terms in groups for term in terms)

    def _exact(self, terms: Terms) -> Tile:
        """Terms of any type whose values are halves, as halves."""
        tile, excess = self._with_excess(terms)
        return self._fma(tile, 1, -excess) if excess else tile

    def _with_excess(self, terms: Terms) -> tuple[Tile, float]:
        """A tile, and a constant that it exceeds the terms by."""
        if (unpacked := self._fields(terms)) is not None:
            return unpacked
        op = _common_op(terms)
        if op is not None and op.op == "cast" and op.dtype is self._dtype:
            (wide,) = _arguments(terms)
            return self._with_excess(wide) if self._are_exact(wide) else (self._rounded(wide), 0)
        if op is not None and all(map(_loses_nothing, terms)):
            args = _arguments(terms)
            if op.op == "cast" and self._are_exact(*args):
                return self._with_excess(args[0])
            if op.op in ("add", "sub") and self._are_exact(*args):
                if (number := _common_constant(args[1])) is not None:
                    tile, excess = self._with_excess(args[0])
                    excess += number if op.op == "sub" else -number
                    if self._dtype.convert(excess) == excess:
                        return tile, excess
            if op.op in _ARITHMETIC and self._are_exact(*args):
                return self._arithmetic(op.op, *args), 0
        tile = self._joined([self._single(term) for term in terms])
        ranges = [known for known in map(value_range, terms) if known is not None]
        if terms[0].dtype.is_integer:
            low, power = min(known[0] for known in ranges), 1 << _FRACTION_BITS[self._dtype]
            if -power < low <= 0 and max(known[1] for known in ranges) - low < power:
                text = f"({tile}.to(tl.int16) + {self._dtype.encode(power - low):#x})"
                halves = self._scope.share("halves", scalars.bitcast(text, self._dtype), tile.shape)
                return halves, power - low
        return self._cast(tile, terms[0].dtype, self._dtype), 0

    def _rounded(self, terms: Terms) -> Tile:
        op = _common_op(terms)
        if op is not None and op.op in _ARITHMETIC and op.dtype is DType.F32:
            if self._are_exact(*_arguments(terms)):
                return self._arithmetic(op.op, *_arguments(terms))
        return self._cast(self.tile(terms), terms[0].dtype, self._dtype)

    def _arithmetic(self, op: str, left: Terms, right: Terms) -> Tile:
        a, b = (
            self._exact(terms) if (number := _common_constant(terms)) is None else number
            for terms in (left, right)
        )
        return self._fma(a, b, 0) if op == "mul" else self._fma(b, 1 if op == "add" else -1, a)

    def _fma(self, *operands: Tile | float) -> Tile:
        shape = common_shape(x for x in operands if isinstance(x, Tile)) or self._shape
        texts = [
            x.spread(shape).text if isinstance(x, Tile) else self._constant(x, shape)
            for x in operands
        ]
        return self._scope.share("halves", f"gpu.fma_halves({', '.join(texts)})", shape)

    def _constant(self, number: float, shape: tuple[int, ...]) -> str:
        full = Tile(scalars.constant(Const(number + 0.0, DType.F32), shape), shape)
        return self._cast(full, DType.F32, self._dtype).text

    def _cast(self, tile: Tile, source: DType, dtype: DType) -> Tile:
        if source is dtype:
            return tile
        if DType.F32 not in (source, dtype) and source is not DType.I8:
            tile, source = self._cast(tile, source, DType.F32), DType.F32
        return self._scope.share(dtype.text, scalars.cast(tile.text, source, dtype), tile.shape)

    def _fields(self, terms: Terms) -> tuple[Tile, float] | None:
        fields = [field for field in map(BitField.of, terms) if field is not None]
        if len(fields) < len(terms) or len({(f.load, f.width, f.is_signed) for f in fields}) > 1:
            return None
        first, power = fields[0], 1 << _FRACTION_BITS[self._dtype]
        if 1 << first.width > power or any(f.low % 8 + f.width > 8 for f in fields):
            return None
        if first.load.dtype.bits > (32 if len(fields) > 1 else 8):
            return None
        # With its top bit flipped, a signed field counts up from its lowest value.
        excess = power + (first.is_signed << first.width - 1)
        packed, tiles = self._single(first.load), []
        if not packed.shape:
            return None
        bits = f"{(1 << first.width) - 1}, {self._dtype.encode(excess):#x}"
        bits += f", {scalars.type_name(self._dtype)}"
        if len(fields) == 1:
            text = f"gpu.field({packed}, {first.low}, {bits})"
            return self._scope.share("field", text, packed.shape), excess
        for low, high in zip(fields[::2], fields[1::2], strict=True):
            pair = [Tile(self._scope.names.fresh("field"), packed.shape) for _ in range(2)]
            text = f"gpu.field_pair({packed}, {low.low}, {high.low}, {bits})"
            self._scope.out.line(f"{pair[0]}, {pair[1]} = {text}")
            tiles += pair
        return self._joined(tiles), excess

    def _joined(self, tiles: Sequence[Tile]) -> Tile:
        if len(set(tiles)) == 1 and tiles[0].shape[-1:] in ((), (1,)):
            return tiles[0]
        if not any(tile.shape for tile in tiles):
            tiles = [tile.spread((1,) * len(self._shape)) for tile in tiles]
        return joined(self._scope, tiles, self._shape[-1] // len(tiles))


def joined(scope: Scope, tiles: Sequence[Tile], length: int) -> Tile:
    """Tiles that are `length` long in their last dimension, interleaved along it."""
    shape = common_shape(tiles)[:-1]

    def interleaved(part: Sequence[Tile]) -> str:
        if len(part) == 1:
            return part[0].spread((*shape, length)).text
        return f"tl.join({interleaved(part[::2])}, {interleaved(part[1::2])})"

    if len(tiles) == 1:
        return tiles[0]
    whole = *shape, length * len(tiles)
    return scope.share("terms", f"tl.reshape({interleaved(tiles)}, {list(whole)})", whole)


def _common_op(terms: Terms) -> Op | None:
    """The first term, if all apply one operation to operands of one type."""
    kinds = {(x.op, x.dtype, x.args[0].dtype) if isinstance(x, Op) else None for x in terms}
    return terms[0] if len(kinds) == 1 and isinstance(terms[0], Op) else None


def _common_constant(terms: Terms) -> float | None:
    numbers = {term.value if isinstance(term, Const) else None for term in terms}
    return numbers.pop() if len(numbers) == 1 else None


def _arguments(terms: Terms) -> list[Terms]:
    return list(zip(*(term.args for term in terms if isinstance(term, Op)), strict=True))


def _loses_nothing(value: Value) -> bool:
    """Whether an operation on halves is sure to neither wrap nor round to give this value."""
    dtype, known = value.dtype, value_range(value)
    if not dtype.is_float:
        return known != (dtype.lowest, dtype.highest)
    is_cast = isinstance(value, Op) and value.op == "cast"
    return known is not None or (is_cast and dtype is DType.F32)


def _is_exact(value: Value, dtype: DType) -> bool:
    if isinstance(value, Const):
        return dtype.convert(value.value) == value.value
    if isinstance(value, Op) and value.op == "cast" and value.dtype is DType.F32:
        return _is_exact(value.args[0], dtype)
    known = value_range(value)
    return dtype.holds(value.dtype) or (known is not None and holds_all(dtype, known))
