"""The rules within one nest: structure, scope, types and local arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Axis, Index, Size, ravel
from polyfuse.core.ir.kernel import (
    ACCUMULATIONS,
    STORE_MODES,
    Attend,
    Attention,
    Check,
    Contraction,
    Dot,
    Loop,
    Reduce,
    Scan,
    Statement,
    Store,
    indices,
    needed_for,
    operands,
)
from polyfuse.core.ir.operations import COMPARISONS
from polyfuse.core.ir.scalar import (
    Argument,
    Const,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Value,
    check_operands,
)

_POSITIONS = (DType.I32, DType.I64)
_ARGUMENTS = (DType.I64, DType.F32, DType.F64)
_ACCUMULATED = (DType.I32, DType.I64, DType.F32, DType.F64)


def verify_scopes(nest: Loop) -> None:
    _Scope().enter(nest, is_stage=False)


def verify_nest(nest: Loop) -> None:
    verify_scopes(nest)
    _verify_nodes(nest)
    _verify_locals(nest)


def _verify_nodes(nest: Loop) -> None:
    if type(nest) is not Loop:
        raise InvalidIR("a node must be inside a nest")
    written = {access.buffer.root for access in nest.accesses if isinstance(access, Store)}
    for stage in (s for s in nest.statements() if isinstance(s, Loop)):
        effects = {type(s) for s in stage.body if not isinstance(s, (Value, Indirect, Check))}
        if isinstance(stage, Contraction):
            if effects != {Dot}:
                raise InvalidIR("a contraction takes dot products, and does nothing else")
        elif isinstance(stage, Attention):
            if not (stage.sums and effects <= {Attend, Dot, Store, Contraction}):
                raise InvalidIR(
                    "attention holds contractions and stores, and ends in attend or dot"
                )
            if len(stage.axes) != 1:
                raise InvalidIR(f"attention has one axis, not {len(stage.axes)}")
        elif effects & {Attend, Dot}:
            raise InvalidIR("dot belongs in a contraction or in attention, and attend in attention")
        elif effects & {Loop, Attention}:
            raise InvalidIR("a stage cannot hold another stage, except for a contraction")
        # A target may compute an inner contraction ahead, for all of the stage's iterations.
        if stage.stages and any(x.buffer.root in written for x in _loads_until(nest, stage)):
            raise InvalidIR("a nest cannot write what an inner contraction reads")


def _loads_until(nest: Loop, stage: Loop) -> list[Load]:
    """The loads that the stage's contractions may depend on."""
    inner = [part for contraction in stage.stages for part in contraction.body]
    return [s for s in needed_for(inner, nest.statements()) if isinstance(s, Load)]


class _Scope:
    """The values and symbols that a statement may use."""

    def __init__(self, outer: _Scope | None = None) -> None:
        self.values: set[Value] = set(outer.values) if outer else set()
        self.symbols: dict[str, Axis] = dict(outer.symbols) if outer else {}
        self.checked: set[Index] = set()

    def enter(self, loop: Loop, is_stage: bool) -> None:
        if is_stage and not loop.axes:
            raise InvalidIR("a stage needs an axis")
        for axis in loop.axes:
            self._define_symbol(axis)
        for statement in loop.body:
            if isinstance(statement, Loop):
                _Scope(self).enter(statement, is_stage=True)
                reductions = [s for s in statement.body if isinstance(s, Reduce)]
                self._define(result for reduction in reductions for result in reduction.results)
                continue
            if isinstance(statement, (Reduce, Scan)) and not is_stage:
                raise InvalidIR("a reduction or a scan must be inside a stage")
            if isinstance(statement, Scan) and len(loop.axes) != 1:
                raise InvalidIR(f"a stage with a scan has one axis, not {len(loop.axes)}")
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        for operand in operands(statement):
            if isinstance(operand, Argument):
                _need_type("an argument", operand.dtype, _ARGUMENTS)
            elif operand not in self.values and not isinstance(operand, Const):
                raise InvalidIR(f"{_described(statement)} uses a value that is not in scope")
        for index in indices(statement):
            self._index(index)
        if isinstance(statement, (Load, Store)):
            for index in statement.index:
                self._index(index)
        _verify_types(statement)
        if isinstance(statement, Indirect):
            self._define_symbol(statement)
        elif isinstance(statement, Scan):
            self._define(statement.results)
        elif isinstance(statement, Value):
            self._define([statement])

    def _define(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.values:
                raise InvalidIR("a value is defined twice")
            self.values.add(value)

    def _define_symbol(self, axis: Axis) -> None:
        if axis.name in self.symbols:
            raise InvalidIR(f"two axes or positions in one scope are both named {axis}")
        if axis.extent.varies:
            raise InvalidIR(f"the extent of {axis} must depend on sizes alone, not {axis.extent}")
        if axis.extent.interval[1] < 0:
            raise InvalidIR(f"the extent of {axis} is negative")
        self.symbols[axis.name] = axis
        self._index(axis.extent)

    def _index(self, index: Index) -> None:
        if not index.terms or index in self.checked:
            return
        for symbol in index.symbols:
            if isinstance(symbol, Size):
                if symbol.name in self.symbols:
                    raise InvalidIR(f"a size and an axis are both named {symbol}")
            elif self.symbols.get(symbol.name) is not symbol:
                raise InvalidIR(f"{symbol} is not in scope in the index {index}")
        for atom in index.compounds():
            if atom.op in ("//", "%") and (atom.right.varies or atom.right.interval[1] < 1):
                raise InvalidIR(f"the divisor in {atom} must be positive, and of sizes alone")
        self.checked.add(index)


def _described(statement: Statement) -> str:
    if isinstance(statement, Op):
        return f"an operation ({statement.op})"
    if isinstance(statement, (Load, Store)):
        return f"an access to {statement.buffer.name}"
    return f"a statement ({type(statement).__name__.lower()})"


def _need_type(what: str, dtype: DType, allowed: Sequence[DType]) -> None:
    if dtype not in allowed:
        raise InvalidIR(f"{what} must be {' or '.join(map(str, allowed))}, not {dtype}")


def _verify_types(statement: Statement) -> None:
    if isinstance(statement, (Load, Store, Check)) and statement.mask is not None:
        _need_type("a mask", statement.mask.dtype, [DType.BOOL])
    match statement:
        case Op():
            _verify_op(statement)
        case Load() | Store():
            _verify_access(statement)
        case IndexValue():
            _need_type("an index as a value", statement.dtype, _POSITIONS)
        case IndexTest():
            _need_type("a test of an index", statement.dtype, [DType.BOOL])
        case Indirect():
            _need_type("a position", statement.value.dtype, _POSITIONS)
        case Check():
            if not statement.value.dtype.is_integer:
                raise InvalidIR(f"a checked value must be an integer, not {statement.value.dtype}")
        case Reduce() | Scan():
            _verify_combiner(statement.combiner)
            _need_state(statement.combiner, statement.values, "is given")
            _need_state(statement.combiner, statement.results, "has results of")
        case _:
            raise InvalidIR(f"a {type(statement).__name__} is not a statement")


def _verify_op(op: Op) -> None:
    check_operands(op.op, op.args)
    source, result = op.args[-1].dtype, op.dtype
    if op.op == "cast":
        if source is result:
            raise InvalidIR(f"a cast from {source} must be to another type")
        if not source.casts_directly_to(result):
            raise InvalidIR(f"a cast from {source} to {result} must go by way of f32")
    elif op.op == "bitcast":
        if source.bits != result.bits or result.is_bool:
            raise InvalidIR(f"the bits of a {source} are not a {result}")
    else:
        _need_type(
            f"the result of {op.op}", result, [DType.BOOL if op.op in COMPARISONS else source]
        )


def _verify_access(access: Load | Store) -> None:
    buffer = access.buffer
    if len(access.index) != len(buffer.shape):
        raise InvalidIR(f"{buffer} takes {len(buffer.shape)} indices, not {len(access.index)}")
    value = access if isinstance(access, Load) else access.value
    _need_type(f"an element of {buffer.name}", value.dtype, [buffer.dtype])
    if isinstance(access, Store):
        if access.mode not in STORE_MODES:
            raise InvalidIR(f"there is no store mode {access.mode!r}")
        if access.mode in ACCUMULATIONS:
            _need_type(f"{buffer.name}, which accumulates,", buffer.dtype, _ACCUMULATED)


def _need_state(combiner: Combiner, values: Sequence[Value], verb: str) -> None:
    dtypes = [value.dtype for value in values]
    if tuple(dtypes) != combiner.dtypes:
        raise InvalidIR(f"{combiner.name} joins {list(combiner.dtypes)}, but {verb} {dtypes}")


def _verify_combiner(combiner: Combiner) -> None:
    _need_state(combiner, combiner.right, "its second tuple is")
    _need_state(combiner, combiner.identity, "its identity is")
    _need_state(combiner, combiner.results, "yields")
    own = {*combiner.left, *combiner.right, *combiner.body}
    for value in (*combiner.results, *(arg for op in combiner.body for arg in op.args)):
        if value not in own and not isinstance(value, Const):
            raise InvalidIR(f"{combiner.name} may use only its parameters and constants")
    for op in combiner.body:
        _verify_op(op)


def _verify_locals(nest: Loop) -> None:
    if not any(access.buffer.role is Role.LOCAL for access in nest.accesses):
        return
    for statement in nest.body:
        if isinstance(statement, (Load, Store)) and statement.buffer.role is Role.LOCAL:
            raise InvalidIR(f"the local array {statement.buffer} is accessed outside a stage")
    writers: dict[Buffer, Loop] = {}
    for stage in nest.stages:
        own = ravel(stage.axes)
        for access in stage.accesses:
            local = access.buffer
            if local.role is not Role.LOCAL:
                continue
            if local.span.static is None or local.base is not None:
                raise InvalidIR(f"the local array {local} must be of static size, and no view")
            if access.address != own or stage.extent.interval[1] > local.span.constant:
                raise InvalidIR(f"{local} must be accessed at {own}, and be long enough for that")
            if isinstance(access, Load):
                if writers.get(local, stage) is stage:
                    raise InvalidIR(f"{local} is loaded, but no earlier stage stores it")
            elif access.mode != "set" or writers.setdefault(local, stage) is not stage:
                raise InvalidIR(f"{local} must be stored by one stage, with a plain store")
