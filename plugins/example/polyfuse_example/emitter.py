"""A flat kernel as a C function: a `for` for each axis, and a variable for each value."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Sequence

from polyfuse import sdk
from polyfuse.sdk import DType

C_TYPES = {DType.BOOL: "bool", DType.F32: "float", DType.F64: "double"}
C_TYPES |= {d: f"{'u' * d.is_unsigned}int{d.bits}_t" for d in DType if d.is_integer}

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_FORMS = {op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()}
_FORMS |= {"neg": "-{0}", "select": "{0} ? {1} : {2}", "cast": "{0}"}
_FORMS |= {"min": "MIN({0}, {1})", "max": "MAX({0}, {1})"}
_INTEGER_FORMS = {op: f"{op.upper()}({{0}}, {{1}})" for op in ("div", "rem", "shl", "shr")}
_INTEGER_FORMS |= {"abs": "{0} < 0 ? -{0} : {0}", "not": "~{0}"}
# Any other operation on floats has its own name in C's library.
_FLOAT_FUNCTIONS = {"abs": "fabs", "rem": "fmod", "round": "nearbyint"}
_INDEX_FUNCTIONS = {"//": "index_div", "%": "index_mod", "min": "MIN", "max": "MAX"}


def _operation(op: str, source: DType, result: DType, args: Sequence[str]) -> str:
    if op in _FORMS:
        return _FORMS[op].format(*args)
    if op == "bitcast":
        return f"BITCAST({C_TYPES[source]}, {C_TYPES[result]}, {args[0]})"
    if source.is_bool:
        return f"!{args[0]}"
    if source.is_integer:
        return _INTEGER_FORMS[op].format(*args)
    if op == "div":
        return " / ".join(args)
    return f"{_FLOAT_FUNCTIONS.get(op, op)}{'f' * (source is DType.F32)}({', '.join(args)})"


def _constant(constant: sdk.Const) -> str:
    number = constant.value
    if not constant.dtype.is_float:
        text = f"{int(number)}{'ull' if abs(number) >= 2**31 else ''}"
    elif math.isfinite(number):
        text = repr(number)
    else:
        text = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return f"(({C_TYPES[constant.dtype]}){text})"


def _index(index: sdk.Index) -> str:
    terms = [
        " * ".join([str(coefficient)] * (coefficient != 1) + [_atom(atom) for atom in factors])
        for factors, coefficient in index.terms
    ]
    return " + ".join([*terms, str(index.constant)] if index.constant or not terms else terms)


def _atom(atom: object) -> str:
    if isinstance(atom, sdk.Compound):
        return f"{_INDEX_FUNCTIONS[atom.op]}({_index(atom.left)}, {_index(atom.right)})"
    assert isinstance(atom, (sdk.Axis, sdk.Size))
    return f"{atom.name}_"  # The suffix keeps a name apart from C's keywords.


def _element(access: sdk.Load | sdk.Store) -> str:
    return f"{access.buffer.name}_data[{_index(access.address)}]"


class Emitter:
    def __init__(self, kernel: sdk.Kernel) -> None:
        self.kernel = kernel
        self.out = sdk.SourceWriter()
        self.names: dict[sdk.Value, str] = {}
        self.totals: dict[sdk.Reduce | sdk.Scan, list[str]] = {}
        self.fresh = sdk.Names().fresh

    def function(self) -> tuple[str, str]:
        """A symbol, and its definition. Different kernels of one batch may have one name."""
        kernel = self.kernel
        parameters = [f"{C_TYPES[b.dtype]} *{b.name}_data" for b in kernel.buffers]
        parameters += [f"int64_t {_atom(size)}" for size in kernel.sizes]
        parameters += [f"{C_TYPES[x.dtype]} {self.value(x)}" for x in kernel.arguments]
        with self.out.block(f"({', '.join(parameters)}) {{", "}"):
            self.out.origins(kernel)
            for nest in kernel.nests:
                with self.out.block("{", "}"):  # So that the nests' arrays share their stack.
                    for x in nest.locals:
                        self.out.line(f"{C_TYPES[x.dtype]} {x.name}_data[{x.shape[0]}];")
                    self.loop(nest)
        text = self.out.text()
        symbol = f"{kernel.name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        return symbol, f"void {symbol}{text}"

    def value(self, value: sdk.Value) -> str:
        if isinstance(value, sdk.Argument):
            return f"{value.name}_{value.dtype}"
        return _constant(value) if isinstance(value, sdk.Const) else self.names[value]

    def define(self, value: sdk.Value, expression: str, dtype: DType | None = None) -> None:
        name = self.names[value] = self.fresh("v")
        self.out.line(f"{C_TYPES[dtype or value.dtype]} {name} = {expression};")

    def loop(self, loop: sdk.Loop) -> None:
        accumulators = [s for s in loop.body if isinstance(s, (sdk.Reduce, sdk.Scan))]
        for accumulator in accumulators:
            for total, identity in zip(
                accumulator.combiner.left, accumulator.combiner.identity, strict=True
            ):
                # A running f32 total would lose the digits of a long sum.
                wider = accumulator.combiner.op == "add" and total.dtype is DType.F32
                self.define(total, _constant(identity), DType.F64 if wider else None)
            self.totals[accumulator] = [self.names[total] for total in accumulator.combiner.left]
        with contextlib.ExitStack() as blocks:
            for axis in loop.axes:
                i, extent = _atom(axis), _index(axis.extent)
                header = f"for (int64_t {i} = 0; {i} < {extent}; ++{i}) {{"
                blocks.enter_context(self.out.block(header, "}"))
            if not loop.axes:
                blocks.enter_context(self.out.block("{", "}"))
            for statement in loop.body:
                self.statement(statement)
        for accumulator in accumulators:
            if isinstance(accumulator, sdk.Reduce):
                self.publish(accumulator)

    def statement(self, statement: sdk.Statement) -> None:
        match statement:
            case sdk.Op(op, args, dtype):
                operands = [self.value(arg) for arg in args]
                self.define(statement, _operation(op, args[-1].dtype, dtype, operands))
            case sdk.Load(mask=None):
                self.define(statement, _element(statement))
            case sdk.Load(mask=sdk.Value() as mask):
                self.define(statement, f"{self.value(mask)} ? {_element(statement)} : 0")
            case sdk.Store():
                self.store(statement)
            case sdk.IndexValue(index):
                self.define(statement, _index(index))
            case sdk.IndexTest(index):
                self.define(statement, f"{_index(index)} >= 0")
            case sdk.Indirect():
                clamped = f"MIN({self.value(statement.value)}, {_index(statement.extent - 1)})"
                self.out.line(f"int64_t {_atom(statement)} = MAX({clamped}, 0);")
            case sdk.Reduce() | sdk.Scan():
                self.join(statement)
            case sdk.Loop():
                self.loop(statement)

    def store(self, store: sdk.Store) -> None:
        element, value = _element(store), self.value(store.value)
        # With one thread, the modes "set", "any" and "last" are all a plain store.
        if store.mode in _FORMS:
            value = _FORMS[store.mode].format(element, value)
        guard = "" if store.mask is None else f"if ({self.value(store.mask)}) "
        self.out.line(f"{guard}{element} = {value};")

    def join(self, accumulator: sdk.Reduce | sdk.Scan) -> None:
        combiner, totals = accumulator.combiner, self.totals[accumulator]
        given = [*totals, *map(self.value, accumulator.values)]
        if combiner.op == "add":
            self.out.line(f"{given[0]} += {given[1]};")
        else:
            # Copies, so that updating one total cannot change what another is given.
            for parameter, text in zip(combiner.left + combiner.right, given, strict=True):
                self.define(parameter, text)
            for op in combiner.body:
                self.statement(op)
            for total, result in zip(totals, combiner.results, strict=True):
                self.out.line(f"{total} = {self.value(result)};")
        if isinstance(accumulator, sdk.Scan):
            self.publish(accumulator)

    def publish(self, accumulator: sdk.Reduce | sdk.Scan) -> None:
        for result, total in zip(accumulator.results, self.totals[accumulator], strict=True):
            self.define(result, total)
