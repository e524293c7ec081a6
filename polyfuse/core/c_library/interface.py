"""What a target is given to make a C library of, and the interface by which it does that."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from polyfuse.core.c_library.conditions import Condition
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.faults import FaultSite
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.runtime.executable import Executable
from polyfuse.core.target.interface import Source, Target, Workshop


@dataclass(frozen=True)
class Port:
    """An input or an output. An extent is None where it varies, and the shape if the rank does.

    Programs take and give dense tensors, with the dimensions in `order` from the slowest.
    """

    name: str
    dtype: DType
    shape: tuple[int | None, ...] | None
    order: tuple[int, ...] = ()
    is_written: bool = False


@dataclass(frozen=True)
class Weight:
    """A tensor at this offset of the weights file, laid out as the programs expect it."""

    offset: int


@dataclass(frozen=True)
class State:
    """Bytes of each instance's own memory. They start as those of `first`, or as zeros."""

    offset: int
    length: int
    first: Weight | None


@dataclass(frozen=True)
class HostProgram:
    """`sources` are those of the executable's kernels, by their numbers."""

    executable: Executable
    sources: Sequence[Source]
    sites: Sequence[FaultSite]
    subprograms: Mapping[Program, HostProgram]


@dataclass(frozen=True)
class Variant:
    """The program for the shapes that meet its conditions, by the name of each target.

    Each of `inputs` is the number of a port, a weight, some state, or None if it is not used.
    """

    conditions: Sequence[Condition]
    inputs: Sequence[int | Weight | State | None]
    programs: Mapping[str, HostProgram]


@dataclass(frozen=True)
class Library:
    """A call runs the first of the `variants` that takes its shapes. `name` is a C identifier.

    If there is a `stride_dependence`, it says why an input must not be copied into its order.
    """

    name: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    stride_dependence: str | None
    weights: Path
    state: Sequence[State]
    targets: Mapping[str, Target]
    variants: Sequence[Variant]


# Gives each source's artifact, from the cache or else from the target's `build`.
Builder = Callable[[Target, Sequence[Source]], Sequence[bytes]]


class LibraryWriter(abc.ABC):
    """Writes host code that runs executables without Python, and links it with their kernels."""

    @abc.abstractmethod
    def targets(self, dtypes: Collection[DType]) -> Mapping[str, Target]:
        """By name, a target for each kind of hardware, for programs that have these types.

        Those that would give the same kernels may be one object; only the first name is then
        built. Their `has_library` is False, and their launchers are never called.
        """

    @abc.abstractmethod
    def takes(self, call: Call) -> bool:
        """Whether host code can make this call. Any other needs PyTorch, and is refused."""

    @abc.abstractmethod
    def write(self, library: Library, build: Builder, workshop: Workshop) -> Mapping[str, bytes]:
        """The library's files by name, besides the weights."""
