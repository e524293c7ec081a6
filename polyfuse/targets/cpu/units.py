"""Matrix units: the instructions that multiply, and the dwords that they take.

A dword is 32 bits of an operand: one f32, two bf16 or four i8, all terms of one sum. Every unit
multiplies dwords and adds into 32 bits, so one routine and one layout serve them all.
"""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass

import torch

from polyfuse.sdk import DType

_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Unit:
    """`name` is the unit's in C++. `features` are as `torch.cpu.get_capabilities` names them."""

    name: str
    term: DType
    features: frozenset[str] = frozenset()

    @property
    def terms(self) -> int:
        """How many a dword holds."""
        return 4 // self.term.itemsize

    @property
    def has_tiles(self) -> bool:
        return "amx_tile" in self.features


FMA = Unit("fma", DType.F32)
DOT_BF16 = Unit("dot_bf16", DType.BF16, frozenset({"avx512_bf16"}))
DOT_INT8 = Unit("dot_int8", DType.I8, frozenset({"avx512_vnni"}))
AMX_BF16 = Unit("amx_bf16", DType.BF16, frozenset({"amx_tile", "amx_bf16", "avx512_bf16"}))
AMX_INT8 = Unit("amx_int8", DType.I8, frozenset({"amx_tile", "amx_int8"}))


def native_units() -> tuple[Unit, ...]:
    """Those of this processor that extend AVX-512, the fastest first."""
    present = {name for name, value in torch.cpu.get_capabilities().items() if value is True}
    if "amx_tile" in present and not _may_use_tiles():
        present.remove("amx_tile")
    return tuple(
        unit for unit in (AMX_BF16, AMX_INT8, DOT_BF16, DOT_INT8) if unit.features <= present
    )


def _may_use_tiles() -> bool:
    """Linux saves the tile registers only for a process that has asked."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


def unit_for(dtype: DType, units: tuple[Unit, ...]) -> Unit | None:
    """The fastest way to multiply this type. Halves can always be widened."""
    widened = FMA if dtype.is_float and dtype.arithmetic is DType.F32 else None
    return next((unit for unit in units if unit.term is dtype), widened)
