"""Kernels: nests of loops around scalar statements.

A nest is a parallel loop over *rows*. Its body holds statements and inner loops, the *stages*,
which hold statements and contractions. Rows are independent of each other; within a row, the body
runs in order, and a stage sees all that earlier stages stored.

Two kinds of stage are *nodes*: `Contraction` and `Attention`. A node names its operands, for a
target with matrix instructions. Its body is also its definition in plain loops, for all else.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.index import Axis, Index, Size, product
from polyfuse.core.ir.scalar import (
    Argument,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Origin,
    Slot,
    Value,
)

ACCUMULATIONS = ("add", "mul", "min", "max")
STORE_MODES = ("set", "last", "any", *ACCUMULATIONS)


@dataclass(frozen=True, eq=False, slots=True)
class Store:
    """Write an element, unless `mask` is false. `mode` says what iterations that collide do.

    "set": none collide, and the verifier proves it. "any": one of them wins. "last": the last in
    row-major order wins on a target with `ordered_scatter`, and any one elsewhere. The
    `ACCUMULATIONS` join every value into the element, which is an i32, i64, f32 or f64.
    """

    buffer: Buffer
    index: tuple[Index, ...]
    value: Value
    mask: Value | None
    mode: str
    address: Index
    origin: Origin | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Check:
    """Record a fault unless `low <= value < limit` or `mask` is false; the run goes on.

    `subject` names what was indexed, or if the value is no index, is the whole message. Targets
    never see a check: it becomes masked stores.
    """

    value: Value
    low: Index
    limit: Index
    mask: Value | None
    subject: str
    origin: Origin | None = None
    is_index: bool = True


@dataclass(frozen=True, eq=False, slots=True)
class Reduce:
    """Join `values` over the whole stage. `results` exist once the stage has ended."""

    combiner: Combiner
    values: tuple[Value, ...]
    results: tuple[Slot, ...]
    origin: Origin | None = None


class Bounds(NamedTuple):
    """Only the iterations with `first <= position < limit` count. The ends may come from data."""

    position: Value
    first: Value
    limit: Value


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class NodeSum(Reduce):
    """A sum in a node. Where `needed` is false a term adds nothing, so a target may skip it."""

    bounds: Bounds | None
    needed: Value | None

    @property
    def conditions(self) -> tuple[Value, ...]:
        return *(self.bounds or ()), *(() if self.needed is None else (self.needed,))


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Dot(NodeSum):
    """The sum of `left * right`. They have the type that is multiplied in, and the result that of
    the accumulator. A target may fuse each multiplication with its addition.
    """

    left: Value
    right: Value

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.left, self.right, *self.conditions


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Attend(NodeSum):
    """The mean of `value` weighted by `softmax(score)`, the scores' log-sum-exp, and their maximum.

    A target may round the weights to the type of `value`, and may read keys outside the bounds.
    With `skips_hidden`, a key whose score is -inf need not be read even if it holds a NaN.
    """

    score: Value
    value: Value
    skips_hidden: bool

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.score, self.value, *self.conditions


@dataclass(frozen=True, eq=False, slots=True)
class Scan:
    """`results` join `values` up to and including this iteration. The stage has one axis."""

    combiner: Combiner
    values: tuple[Value, ...]
    results: tuple[Slot, ...]
    origin: Origin | None = None


@dataclass(frozen=True, eq=False)
class Loop:
    """A body run for each point of `axes`, which are listed from slowest to fastest."""

    axes: tuple[Axis, ...]
    body: tuple[Statement, ...]

    @cached_property
    def kind(self) -> str:
        """ "scan" or "reduce" if the body itself holds such a statement, else "parallel"."""
        if any(isinstance(statement, Scan) for statement in self.body):
            return "scan"
        return "reduce" if any(isinstance(s, Reduce) for s in self.body) else "parallel"

    @cached_property
    def extent(self) -> Index:
        """The number of iterations."""
        return product(axis.extent for axis in self.axes)

    @cached_property
    def stages(self) -> tuple[Loop, ...]:
        return tuple(statement for statement in self.body if isinstance(statement, Loop))

    @cached_property
    def nodes(self) -> tuple[Contraction | Attention, ...]:
        """The contractions and attention stages inside this loop, at any depth."""
        return tuple(s for s in self.statements() if isinstance(s, (Contraction, Attention)))

    @cached_property
    def accesses(self) -> tuple[Load | Store, ...]:
        return tuple(s for s in self.statements() if isinstance(s, (Load, Store)))

    @cached_property
    def locals(self) -> tuple[Buffer, ...]:
        """Those of the kernel's `locals` that are used here."""
        return tuple(dict.fromkeys(a.buffer for a in self.accesses if a.buffer.role is Role.LOCAL))

    def statements(self) -> Iterator[Statement]:
        """Every statement in order; a stage comes just before its own statements."""
        for statement in self.body:
            yield statement
            if isinstance(statement, Loop):
                yield from statement.statements()


class Contraction(Loop):
    """A stage that only takes dot products. Its axes are the depth, and the statements that an
    operand needs are that operand's body. What follows it in the row is its epilogue.
    """

    @cached_property
    def dots(self) -> tuple[Dot, ...]:
        return tuple(statement for statement in self.body if isinstance(statement, Dot))


class Attention(Loop):
    """A stage that takes scores from contractions, and weighs operands by a function of them.

    The forward pass ends in `Attend`. A gradient recomputes the weights from the log-sum-exp,
    and ends in `Dot`s.
    """

    @cached_property
    def sums(self) -> tuple[Attend | Dot, ...]:
        return tuple(statement for statement in self.body if isinstance(statement, (Attend, Dot)))


def make_stage(axes: Sequence[Axis], body: Sequence[Statement]) -> Loop:
    """A node, if the body has a node's statements, and else a plain stage."""
    kinds = {type(statement) for statement in body}
    if Attend in kinds or {Dot, Contraction} <= kinds:
        return Attention(tuple(axes), tuple(body))
    return (Contraction if Dot in kinds else Loop)(tuple(axes), tuple(body))


Statement = Op | Load | IndexValue | IndexTest | Indirect | Store | Check | Reduce | Scan | Loop


def loaded(value: Value) -> Load | None:
    """The load that a value is, or is the widening of."""
    if isinstance(value, Op) and value.op == "cast" and value.args[0].dtype.is_half:
        value = value.args[0]
    return value if isinstance(value, Load) else None


def operands(statement: Statement) -> tuple[Value, ...]:
    """The values that a statement reads directly."""
    match statement:
        case Op():
            return statement.args
        case Load():
            return () if statement.mask is None else (statement.mask,)
        case Store() | Check():
            mask = statement.mask
            return (statement.value,) if mask is None else (statement.value, mask)
        case Dot() | Attend():
            return *statement.values, *statement.parts
        case Reduce() | Scan():
            return statement.values
        case Indirect():
            return (statement.value,)
    return ()


def indices(statement: Statement) -> tuple[Index, ...]:
    """The index expressions that a statement evaluates."""
    match statement:
        case Load() | Store():
            return (statement.address,)
        case IndexValue() | IndexTest():
            return (statement.index,)
        case Check():
            return statement.low, statement.limit
        case Indirect():
            return (statement.extent,)
        case Loop():
            return tuple(axis.extent for axis in statement.axes)
    return ()


def dependencies(statement: Statement) -> list[Value | Indirect]:
    """The values and indirect indices that must be computed before a statement."""
    parts = statement.index if isinstance(statement, (Load, Store)) else indices(statement)
    found = [s for part in parts for s in part.symbols if isinstance(s, Indirect)]
    return [*operands(statement), *sorted(found, key=lambda indirect: indirect.name)]


def needed_for(goals: Iterable[Statement | Value], body: Iterable[Statement]) -> list[Statement]:
    """The statements of `body`, in order, that are among the goals or that those need."""
    needed: set[object] = set(goals)
    kept = []
    for statement in reversed(list(body)):
        if statement in needed:
            kept.append(statement)
            needed.update(dependencies(statement))
    return kept[::-1]


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch: nests that touch nothing that another of them writes.

    The kernels that a target receives are *flat*. Each buffer has one dimension and stride 1, and
    one that is written overlaps no other, so an access is just its `buffer` and `address`.
    `narrow` says that every index fits in an i32, and `alignment` is a number of bytes that
    every parameter's address is a multiple of.
    """

    name: str
    nests: tuple[Loop, ...]
    narrow: bool = False
    alignment: int = 1

    def statements(self) -> Iterator[Statement]:
        for nest in self.nests:
            yield nest
            yield from nest.statements()

    @cached_property
    def accesses(self) -> tuple[Load | Store, ...]:
        return tuple(access for nest in self.nests for access in nest.accesses)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The buffers that a launch is given, in the order of their first use."""
        used = dict.fromkeys(access.buffer for access in self.accesses)
        return tuple(buffer for buffer in used if buffer.role is not Role.LOCAL)

    @cached_property
    def locals(self) -> tuple[Buffer, ...]:
        """Arrays of static size, private to a row.

        Each is stored by one stage and loaded by later ones, always at the row-major position of
        the stage's own iteration, so whichever lane stored an element is the one that loads it.
        """
        return tuple(dict.fromkeys(buffer for nest in self.nests for buffer in nest.locals))

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        """The sizes that a launch is given after the buffers, as i64."""
        parts = [index for statement in self.statements() for index in indices(statement)]
        parts += [extent for buffer in self.buffers for extent in buffer.shape]
        found = {s for part in parts for s in part.symbols if isinstance(s, Size)}
        return tuple(sorted(found, key=lambda size: size.name))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """The host numbers that a launch is given last. Tell them apart by name and dtype."""
        used = (x for s in self.statements() for x in operands(s) if isinstance(x, Argument))
        return tuple({(x.name, x.dtype): x for x in used}.values())

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """The roots of what is loaded or accumulated into."""
        return self._roots(
            [a for a in self.accesses if isinstance(a, Load) or a.mode in ACCUMULATIONS]
        )

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        """The roots of what is stored."""
        return self._roots([access for access in self.accesses if isinstance(access, Store)])

    @staticmethod
    def _roots(accesses: list[Load | Store]) -> tuple[Buffer, ...]:
        roots = dict.fromkeys(access.buffer.root for access in accesses)
        return tuple(root for root in roots if root.role is not Role.LOCAL)

    @cached_property
    def nodes(self) -> tuple[Contraction | Attention, ...]:
        return tuple(node for nest in self.nests for node in nest.nodes)

    @cached_property
    def checks(self) -> tuple[Check, ...]:
        return tuple(statement for statement in self.statements() if isinstance(statement, Check))

    @cached_property
    def origins(self) -> tuple[Origin, ...]:
        found = (getattr(statement, "origin", None) for statement in self.statements())
        return tuple(origin for origin in dict.fromkeys(found) if origin is not None)


def described(kernel: Kernel) -> str:
    """The kernel's name and its last origin, for messages."""
    return f"kernel {kernel.name}: {next(reversed(kernel.origins), 'an unknown operator')}"
