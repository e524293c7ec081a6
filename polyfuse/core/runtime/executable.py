"""An executable: launches, calls and a memory plan, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import Index, Size
from polyfuse.core.ir.program import Call, Host
from polyfuse.core.ir.scalar import Argument
from polyfuse.core.options import Options
from polyfuse.core.target.interface import Target


@dataclass(frozen=True)
class Use:
    """How a program will be called. `constants` are its last inputs; see also `ReplayFacts`."""

    constants: tuple[Any, ...] = ()
    stable: frozenset[int] = frozenset()
    saved_outputs: frozenset[int] = frozenset()
    is_backward: bool = False
    activations: frozenset[int] = frozenset()  # inputs that were made only to be saved
    eager: Callable[..., Sequence[Any]] | None = None  # the graph that was lowered, to compare with
    values: Mapping[Any, Any] | None = None  # what each of that graph's nodes was lowered to
    cached: Callable[..., Sequence[Any]] | None = None  # what a warm start would run in its place

    @property
    def trains(self) -> bool:
        return self.is_backward or bool(self.saved_outputs)

    def frozen(self, options: Options, target: Target) -> frozenset[int]:
        """The inputs that `freezing` applies to."""
        # A recorded graph could not ask whether the weights have changed.
        replays = options.replays and type(target).replayer is not Target.replayer
        applies = options.freezing and not (self.trains or replays or options.checked)
        return self.stable if applies else frozenset()


@dataclass(frozen=True, eq=False)
class KernelCall:
    """A launch of kernel number `kernel`; `buffers` are flat views of the program's buffers."""

    kernel: int
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    arguments: tuple[Argument, ...]
    takes_addresses: bool


@dataclass(frozen=True)
class Arena:
    """One allocation for each call, with the byte offset of each buffer that lives in it."""

    size: Index
    offsets: Mapping[Buffer, Index]


@dataclass(frozen=True, eq=False)
class Executable:
    """Its kernels are right only for inputs at a multiple of `alignment` bytes, and sizes for
    which every index in `assumptions` is at least 0. `fault_record` is given apart from the inputs.
    """

    inputs: tuple[Buffer | Index | Host | None, ...]
    steps: tuple[KernelCall | Call, ...]
    outputs: tuple[Any, ...]
    arena: Arena
    alignment: int
    assumptions: tuple[Index, ...]
    fault_record: Buffer | None
    inputs_were_saved: bool = False  # by autograd, whose hooks may give back other strides
    overwritten: tuple[int, ...] = ()  # the saved activations that it writes over, by position
    copyable: tuple[int, ...] = ()  # the inputs that it only reads, and gives to nobody else
