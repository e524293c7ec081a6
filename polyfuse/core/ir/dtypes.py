"""The element types of the IR."""

from __future__ import annotations

import enum
import math
import struct

import torch

Number = bool | int | float


class DType(enum.Enum):
    """An element type. Floats of fewer than 32 bits are storage-only: they are computed in f32."""

    BOOL = ("bool", 8, torch.bool)
    I8 = ("i8", 8, torch.int8)
    I16 = ("i16", 16, torch.int16)
    I32 = ("i32", 32, torch.int32)
    I64 = ("i64", 64, torch.int64)
    U8 = ("u8", 8, torch.uint8)
    U16 = ("u16", 16, torch.uint16)
    U32 = ("u32", 32, torch.uint32)
    U64 = ("u64", 64, torch.uint64)
    F8E4M3 = ("f8e4m3", 8, torch.float8_e4m3fn)
    F8E5M2 = ("f8e5m2", 8, torch.float8_e5m2)
    F16 = ("f16", 16, torch.float16)
    BF16 = ("bf16", 16, torch.bfloat16)
    F32 = ("f32", 32, torch.float32)
    F64 = ("f64", 64, torch.float64)

    def __init__(self, text: str, bits: int, torch_dtype: torch.dtype) -> None:
        self.text = text
        self.bits = bits
        self.itemsize = bits // 8
        self.torch = torch_dtype
        self.is_bool = text == "bool"
        self.is_float = torch_dtype.is_floating_point
        self.is_float8 = self.is_float and bits == 8
        self.is_half = self.is_float and bits == 16
        self.is_storage_only = self.is_float and bits < 32
        self.is_integer = text[0] in "iu"
        self.is_unsigned = text[0] == "u"

    # Enum's own hash runs in Python, which slows every table that is keyed by a statement.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.text

    __str__ = __repr__

    @staticmethod
    def of(dtype: torch.dtype) -> DType | None:
        """The IR's type for a torch dtype, if it has one."""
        return _BY_TORCH_DTYPE.get(dtype)

    @property
    def arithmetic(self) -> DType:
        """The type that values of this type are computed in."""
        return DType.F32 if self.is_storage_only else self

    @property
    def lowest(self) -> Number:
        if self.is_float:
            return -self.highest
        return False if self.is_bool else torch.iinfo(self.torch).min

    @property
    def highest(self) -> Number:
        if self.is_float:
            return torch.finfo(self.torch).max if self is DType.F8E4M3 else math.inf
        return True if self.is_bool else torch.iinfo(self.torch).max

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is also a value of this type."""
        if self is other or other.is_bool:
            return True
        if self.is_float:
            return self.bits > other.bits
        return not other.is_float and self.lowest <= other.lowest and other.highest <= self.highest

    def casts_directly_to(self, other: DType) -> bool:
        """Whether one cast can do it. A storage-only type goes by way of f32."""
        return DType.F32 in (self, other) or not (self.is_storage_only or other.is_storage_only)

    def convert(self, number: Number) -> Number:
        """`number` as this type holds it: floats round to nearest even, integers wrap.

        A storage-only type rounds by way of f32, as in eager. f8e4m3 has no infinity: it saturates.
        """
        if self.is_bool:
            return bool(number)
        if self.is_integer:
            low = int(self.lowest)
            return (int(number) - low) % (1 << self.bits) + low
        if self is DType.F64:
            return float(number)
        if isinstance(number, int) and (lost := abs(number).bit_length() - 53) > 0:
            # Keep a sticky bit, so that the rounding to f64 on the way changes nothing.
            number = (number >> lost | bool(number & ((1 << lost) - 1))) << lost
        single = _rounded(float(number), "f")
        if self.is_float8:
            return _rounded_to_float8(single, self)
        if self is DType.F32 or not math.isfinite(single):
            return single
        if self is DType.F16:
            return _rounded(single, "e")
        (word,) = struct.unpack("I", struct.pack("f", single))
        word = (word + 0x7FFF + (word >> 16 & 1)) & 0xFFFF0000
        return float(struct.unpack("f", struct.pack("I", word))[0])

    def encode(self, number: Number) -> int:
        """The bits of a float that this type holds, as an unsigned integer."""
        if self.is_float8 and math.isnan(number):
            return 0xFF if math.copysign(1, number) < 0 else 0x7F
        if self is DType.F8E4M3:  # Scaled by its bias, it is an f16 whose exponent's top bit is 0.
            half = DType.F16.encode(number / 256)
            return (half >> 8 & 0x80) | (half >> 7 & 0x7F)
        # An f8e5m2 is the upper half of an f16, as a bf16 is of an f32.
        code = {DType.F8E5M2: "<e", DType.F16: "<e", DType.F64: "<d"}.get(self, "<f")
        return int.from_bytes(struct.pack(code, number)[-self.itemsize :], "little")


def _rounded(number: float, code: str) -> float:
    try:
        return float(struct.unpack(code, struct.pack(code, number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def _rounded_to_float8(number: float, dtype: DType) -> float:
    if math.isnan(number):
        return number
    limits = torch.finfo(dtype.torch)
    size = min(abs(number), 2 * limits.max)
    step = 2.0 ** (math.frexp(max(size, limits.tiny))[1] - 1) * limits.eps
    size = round(size / step) * step
    return math.copysign(size if size <= limits.max else dtype.highest, number)


_BY_TORCH_DTYPE = {dtype.torch: dtype for dtype in DType}
