"""Programs: inputs, steps that run in order, and outputs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import Index, Size
from polyfuse.core.ir.kernel import Kernel, Loop
from polyfuse.core.ir.scalar import Origin

OPAQUE = "call"
ONCE = "once"


@dataclass(frozen=True)
class Host:
    """A Python object that the IR only hands on: a float, a bool, or a tensor of a foreign type."""

    name: str


class CallKind(enum.Enum):
    LIBRARY = "library"  # GEMM, convolution, attention, FFT, linear algebra, sort, collectives
    FALLBACK = "fallback"  # anything else that eager PyTorch runs; never counts as compiled
    HOST = "host"  # arithmetic on Python numbers, assertions, and views that touch no data
    CONTROL = "control"  # "cond", "while_loop" or "once", over programs among the arguments
    USER = "user"  # a kernel that the user wrote


@dataclass(frozen=True, eq=False)
class Call:
    """A step that calls an operator by name, such as "aten.mm.default" or "operator.add".

    An argument is a `Buffer`, an `Index`, a `Host`, a `Program`, a tuple of arguments, or a
    literal: None, a bool, int, float, complex or str, or a torch dtype, device, layout or memory
    format. `results` has an entry for each leaf of what the operator returns: a buffer with the
    role RESULT, a `Size` or a `Host` that the step defines, or None for one that is not used.
    `sizes` are defined by those results, each as `(size, result, "size" or "stride", dimension)`.
    `mutates` are the arguments that are written, an `out=` among them. `ordered` calls have
    effects (random draws, collectives, assertions), and keep their order. A `definition` is a
    kernel that does the same to the same memory, and that a target may have in the call's place.
    """

    op: str
    kind: CallKind
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    results: tuple[Buffer | Size | Host | None, ...] = ()
    sizes: tuple[tuple[Size, int, str, int], ...] = ()
    mutates: tuple[Buffer, ...] = ()
    ordered: bool = False
    reason: str = ""
    origin: Origin | None = None
    definition: Kernel | None = None

    @property
    def is_opaque(self) -> bool:
        """Whether it calls its first argument, a Python function that no text can name."""
        return self.op == OPAQUE

    @property
    def is_complex_view(self) -> bool:
        return self.op in ("aten.view_as_complex.default", "aten.view_as_real.default")

    @property
    def name(self) -> str:
        """What to call it before a user."""
        return self.origin.operator if self.is_opaque and self.origin else self.op

    @property
    def is_collective(self) -> bool:
        return self.op.startswith(("_c10d_functional", "_dtensor"))

    @property
    def is_wait(self) -> bool:
        """Whether it waits for a collective, whose results are not ready before that."""
        return self.op == "_c10d_functional.wait_tensor.default"

    @property
    def may_keep_operands(self) -> bool:
        """Whether a result may be a view of an argument, or the operator may use one later."""
        if self.kind is CallKind.LIBRARY:
            # Collectives finish later, and an operator with effects hands its token back.
            return self.ordered and not self.op.startswith("aten.")
        if self.kind is not CallKind.HOST or self.is_complex_view:
            return True
        return any(isinstance(x, Buffer) for x in self.results)

    @cached_property
    def operands(self) -> tuple[Any, ...]:
        """The leaves of all the arguments."""
        return tuple(leaves((self.args, tuple(value for _, value in self.kwargs))))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        found = (x for x in (*self.operands, *self.results) if isinstance(x, Buffer))
        return tuple(dict.fromkeys(found))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """The roots of the arguments, but for an `out=`."""
        given = leaves((self.args, tuple(value for name, value in self.kwargs if name != "out")))
        return tuple(dict.fromkeys(x.root for x in given if isinstance(x, Buffer)))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        written = (x.root for x in (*self.mutates, *self.results) if isinstance(x, Buffer))
        return tuple(dict.fromkeys(written))


Step = Kernel | Call


@dataclass(frozen=True)
class Refusal:
    """Why two kernels that share data were left apart."""

    first: tuple[Origin, ...]
    second: tuple[Origin, ...]
    reason: str


@dataclass(frozen=True, eq=False)
class Program:
    """A function of buffers, sizes and host values. An input of None is ignored.

    A size is defined by the first input that is that size, or has it as an extent, a stride or an
    offset, or else by a call. Outputs are arguments as for `Call`. The program may write to its
    inputs. `refusals` are notes for `explain`, and no part of the meaning.
    """

    inputs: tuple[Buffer | Index | Host | None, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]
    refusals: tuple[Refusal, ...] = ()

    def with_steps(self, steps: list[Step]) -> Program:
        return replace(self, steps=tuple(steps))

    def map_nests(self, change: Callable[[Loop], Loop]) -> Program:
        """The program with each nest changed. A kernel that is unchanged stays the same object."""

        def changed(kernel: Kernel) -> Kernel:
            nests = tuple([change(nest) for nest in kernel.nests])
            return kernel if nests == kernel.nests else replace(kernel, nests=nests)

        return self.with_steps([changed(s) if isinstance(s, Kernel) else s for s in self.steps])

    def buffers_at(self, positions: Iterable[int]) -> set[Buffer]:
        """Those of these inputs that are buffers."""
        return {x for at in positions if isinstance(x := self.inputs[at], Buffer)}

    @cached_property
    def returned(self) -> frozenset[Buffer]:
        """The roots of the outputs."""
        return frozenset(x.root for x in leaves(self.outputs) if isinstance(x, Buffer))


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def map_leaves(argument: Any, change: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple([map_leaves(item, change) for item in argument])
    return change(argument)
