"""Finding the C++ compiler, and building kernels with it."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from polyfuse.sdk import TargetError, Workshop
from polyfuse.targets.cpu.units import FMA, Unit, native_units

INCLUDE = Path(__file__).parent / "include"
ROUTINES = Path(__file__).parent / "routines" / "routines.cpp"
_PACKED_MATMUL = ROUTINES.with_name("packed_matmul.cpp")
_ATTENTION = ROUTINES.with_name("attention.cpp")
# The names of routines. A unit's packed matmul has the unit's name, and its attention that prefix.
F32_ROUTINES, ATTENTION_ON = "routines", "attention_on_"
_RUNTIME = Path(__file__).parent / "runtime" / "runtime.cpp"
_COMPILERS = ("g++", "clang++", "c++")
_ADVICE = (
    "install GCC or Clang (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), "
    "or set CXX to a C++17 compiler"
)
_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-pipe", "-w")
KERNEL_FLAGS = (
    *_COMMON_FLAGS,
    *("-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"),
    *("-fno-strict-aliasing", "-fno-exceptions", "-fno-stack-protector", "-Wno-psabi"),
)
# Python's own functions are found when the library is loaded.
_LINK_FLAGS = ("-shared", *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()))


@dataclass(frozen=True)
class Isa:
    """An instruction set. The flags name its features, so a build runs on any CPU with them.

    Only the kernels that name one of the `units` need it. `has_library` is False for a C library,
    whose kernels must not depend on what the PyTorch that built them can do.
    """

    name: str
    register_bytes: int
    flags: tuple[str, ...] = ()
    units: tuple[Unit, ...] = ()
    has_library: bool = True


PORTABLE = Isa("portable", 16)
AVX2 = Isa("AVX2", 32, ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mtune=skylake"))
AVX512 = Isa(
    "AVX-512",
    64,
    (
        *AVX2.flags,
        "-mavx512f",
        "-mavx512vl",
        "-mavx512bw",
        "-mavx512dq",
        "-mprefer-vector-width=512",
    ),
)


def native_isa() -> Isa:
    """What torch's own kernels use here, which ATEN_CPU_CAPABILITY can lower."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return replace(AVX512, units=native_units())
    return AVX2 if capability == "AVX2" else PORTABLE


def unit_name(routine: str) -> str:
    """That of the unit which a routine runs on."""
    return FMA.name if routine == F32_ROUTINES else routine.removeprefix(ATTENTION_ON)


def routine_file(routine: str) -> Path:
    if routine == F32_ROUTINES:
        return ROUTINES
    return _ATTENTION if routine.startswith(ATTENTION_ON) else _PACKED_MATMUL


def find_compiler() -> list[str]:
    """The command that compiles C++: CXX, which may hold arguments, or else a usual one."""
    if chosen := os.environ.get("CXX", "").strip():
        try:
            program, *arguments = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError as error:
            raise TargetError(f"CXX is {chosen!r}, which is not a command: {error}") from None
        if (found := shutil.which(program)) is None:
            raise TargetError(f"CXX names {program!r}, which was not found: {_ADVICE}")
        return [os.path.abspath(found), *arguments]
    for name in _COMPILERS:
        if found := shutil.which(name):
            return [os.path.abspath(found)]
    raise TargetError(f"no C++ compiler was found: {_ADVICE}")


class Toolchain:
    """One compiler, building for one instruction set."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._objects: dict[str, bytes] = {}
        self._locks: dict[tuple[int, str], threading.Lock] = {}

    @cached_property
    def compiler(self) -> list[str]:
        return find_compiler()

    @cached_property
    def description(self) -> str:
        command = [*self.compiler, "--version"]
        try:
            version = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
        except (OSError, subprocess.SubprocessError) as error:
            raise TargetError(f"the C++ compiler does not run ({error}): {_ADVICE}") from error
        files = sorted([*INCLUDE.parent.glob("*/*.h"), *INCLUDE.parent.glob("*/*.cpp")])
        support = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
        parts = (
            version.decode(errors="replace").partition("\n")[0],
            shlex.join([*self.compiler, *KERNEL_FLAGS, *self.isa.flags]),
            " ".join([sys.platform, platform.machine(), *platform.libc_ver(), self.isa.name]),
            f"support code {support}",
        )
        return "\n".join(parts)

    def build(
        self,
        texts: Sequence[str],
        routines: Collection[str],
        workshop: Workshop,
        plain: bool = False,
    ) -> bytes:
        """A shared library of these kernels, the runtime and the routines that they call."""
        objects = [
            self.compile(texts, workshop, ["-O0"] * plain).name,
            *self.support(routines, workshop),
        ]
        workshop.run([*self.compiler, *_LINK_FLAGS, *objects, "-o", "kernels.so"])
        return (workshop.folder / "kernels.so").read_bytes()

    def compile(self, texts: Sequence[str], workshop: Workshop, more: Sequence[str]) -> Path:
        """One object file of these texts, with `more` flags."""
        flags = [*KERNEL_FLAGS, *self.isa.flags, f"-I{INCLUDE}"]
        (workshop.folder / "kernels.cpp").write_text("\n".join(texts))
        workshop.run([*self.compiler, *flags, *more, "-c", "kernels.cpp"])
        return workshop.folder / "kernels.o"

    def support(self, routines: Collection[str], workshop: Workshop) -> list[str]:
        """The object files that kernels are linked with."""
        objects = [self._object("runtime", _RUNTIME, [*_COMMON_FLAGS, "-O1"], workshop)]
        for name in sorted(routines):
            flags = [*KERNEL_FLAGS, *self.isa.flags, f"-DPF_UNIT={unit_name(name)}"]
            objects.append(self._object(name, routine_file(name), flags, workshop))
        return objects

    def _object(self, name: str, source: Path, flags: Sequence[str], workshop: Workshop) -> str:
        """Put the object file of fixed support code in the workshop. It is compiled only once."""
        path = workshop.folder / f"{name}.o"
        # Each process has its own locks, because a fork may copy one that is held.
        with self._locks.setdefault((os.getpid(), name), threading.Lock()):
            if name not in self._objects:
                files = "-c", os.fspath(source), "-o", path.name
                workshop.run([*self.compiler, *flags, f"-I{INCLUDE}", *files])
                self._objects[name] = path.read_bytes()
        path.write_bytes(self._objects[name])
        return path.name
