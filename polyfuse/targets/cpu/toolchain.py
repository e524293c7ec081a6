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
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from polyfuse.sdk import TargetError, Workshop

INCLUDE = Path(__file__).parent / "include"
ROUTINES = Path(__file__).parent / "routines" / "routines.cpp"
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
    """An instruction set. The flags name its features, so a build runs on any CPU with them."""

    name: str
    register_bytes: int
    flags: tuple[str, ...] = ()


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
    return {"AVX512": AVX512, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability(), PORTABLE)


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
        self._objects: dict[Path, bytes] = {}
        self._locks: dict[tuple[int, Path], threading.Lock] = {}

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
        self, texts: Sequence[str], multiplies: bool, workshop: Workshop, plain: bool = False
    ) -> bytes:
        """A shared library of these kernels, the runtime and, if they need them, the routines."""
        flags = [*KERNEL_FLAGS, *self.isa.flags, f"-I{INCLUDE}"]
        (workshop.folder / "kernels.cpp").write_text("\n".join(texts))
        workshop.run([*self.compiler, *flags, *["-O0"] * plain, "-c", "kernels.cpp"])
        objects = ["kernels.o", *self.support(multiplies, workshop)]
        workshop.run([*self.compiler, *_LINK_FLAGS, *objects, "-o", "kernels.so"])
        return (workshop.folder / "kernels.so").read_bytes()

    def support(self, multiplies: bool, workshop: Workshop) -> list[str]:
        """The object files that kernels are linked with."""
        objects = [self._object(_RUNTIME, [*_COMMON_FLAGS, "-O1"], workshop)]
        if multiplies:
            objects.append(self._object(ROUTINES, [*KERNEL_FLAGS, *self.isa.flags], workshop))
        return objects

    def _object(self, source: Path, flags: Sequence[str], workshop: Workshop) -> str:
        """Put the object file of fixed support code in the workshop. It is compiled only once."""
        path = workshop.folder / f"{source.stem}.o"
        # Each process has its own locks, because a fork may copy one that is held.
        with self._locks.setdefault((os.getpid(), source), threading.Lock()):
            if source not in self._objects:
                workshop.run([*self.compiler, *flags, f"-I{INCLUDE}", "-c", os.fspath(source)])
                self._objects[source] = path.read_bytes()
        path.write_bytes(self._objects[source])
        return path.name
