"""The CPU target as a C library has it: for each instruction set, and with no PyTorch to call."""

from __future__ import annotations

import platform
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from polyfuse.sdk import Capabilities, DType, Launch, Launcher, Source, TargetError, Workshop
from polyfuse.targets.cpu import units
from polyfuse.targets.cpu.c_library.lowerings import without_library
from polyfuse.targets.cpu.generator import CpuGenerator
from polyfuse.targets.cpu.toolchain import AVX2, AVX512, PORTABLE, Isa, routine_file, unit_name

# A cached object file may hold other programs' kernels too, which the linker must be able to drop.
_SECTIONS = "-ffunction-sections", "-fdata-sections"


def instruction_sets() -> dict[str, Isa]:
    """From the slowest. `processor.h` has a test for each name."""
    if platform.machine() != "x86_64":
        return {"portable": PORTABLE}
    dots = units.DOT_BF16, units.DOT_INT8
    return {
        "avx2": AVX2,
        "avx512": AVX512,
        "avx512_bf16": replace(AVX512, units=dots),
        "amx": replace(AVX512, units=(units.AMX_BF16, units.AMX_INT8, *dots)),
    }


def targets_for(dtypes: Collection[DType]) -> dict[str, LinkedTarget]:
    """A target for each instruction set. A matrix unit counts only if its type is used."""
    made: dict[Isa, LinkedTarget] = {}
    targets = {}
    for name, isa in instruction_sets().items():
        if isa is not PORTABLE:
            useful = tuple([unit for unit in isa.units if unit.term in dtypes])
            # Inline functions of one name must not meet across instruction sets.
            flags = *isa.flags, f"-Dpf=pf_{isa.register_bytes}"
            isa = replace(isa, units=useful, flags=flags, has_library=False)
        targets[name] = made.setdefault(isa, LinkedTarget(torch.device("cpu"), isa))
    return targets


def routine_source(routine: str) -> Source:
    """A routine as a source of its own, so that it is built in parallel and cached."""
    file = routine_file(routine).name
    text = f'#define PF_UNIT {unit_name(routine)}\n#include "../routines/{file}"\n'
    return Source(routine, text)


class LinkedTarget(CpuGenerator):
    """Its artifacts are object files."""

    def capabilities(self) -> Capabilities:
        return replace(super().capabilities(), has_library=False)

    def lowerings(self) -> Mapping[Any, Callable[..., Any]]:
        return without_library(super().lowerings())

    def emit(self, launch: Launch) -> Source:
        source = super().emit(launch)
        symbol = source.facts["symbol"]
        own = f"{symbol}_{self.isa.register_bytes}"
        return Source(
            source.name, source.text.replace(symbol, own), b"", {**source.facts, "symbol": own}
        )

    def build(self, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
        def compiled(*texts: str) -> bytes:
            plain = any(source.facts.get("plain") for source in sources)
            return self._toolchain.compile(
                texts, workshop, [*_SECTIONS, *["-O0"] * plain]
            ).read_bytes()

        kernels = {x.facts["symbol"]: x.text for x in sources if "symbol" in x.facts}
        together = compiled(*kernels.values()) if kernels else b""
        return [together if "symbol" in x.facts else compiled(x.text) for x in sources]

    def load(self, source: Source, artifact: Path) -> Launcher:
        def refuse(*arguments: Any) -> None:
            raise TargetError(f"{source.name} was built for a C library")

        return refuse
