"""An executable as one C++ function, which allocates, launches and checks.

A subprogram is written inside its caller's function. Nothing here frees memory after a failure:
the `Call` that gave it does.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyfuse.sdk import Buffer, DType, Index, Role, Size, SourceWriter, nonnegative
from polyfuse.sdk.c_library import ONCE, Call, Host, HostProgram, KernelCall, last_uses, leaves
from polyfuse.targets.cpu.c_library.spelling import (
    DIVISIONS,
    OPERATORS,
    braced,
    index_text,
    number,
    string,
)

_ITEMS = "aten.item.default", "aten._local_scalar_dense.default"
_ASSERTIONS = "require", "aten._assert_scalar.default"
_SEED = "aten.randint.low_out"
_SUM = "torch.sym_sum"


def takes(call: Call) -> bool:
    if call.op in _ITEMS:
        return isinstance(x := call.args[0], Buffer) and not x.dtype.is_storage_only
    if call.op == "cond":
        return not any(isinstance(result, Host) for result in call.results)
    if call.op == "while_loop":
        return all(isinstance(carried, Buffer) for carried in call.args[2])
    if call.op == _SEED:
        return call.args[:2] == (-(2**63), 2**63 - 1)
    is_numeric = all(isinstance(x, (Index, Host, int, float, str)) for x in call.operands)
    return call.op == ONCE or (call.op in (*OPERATORS, _SUM, *_ASSERTIONS) and is_numeric)


@dataclass(frozen=True)
class Array:
    """A tensor as C++ expressions. `offset` counts elements from `memory`."""

    memory: str
    shape: Sequence[str]
    strides: Sequence[str]
    itemsize: int
    offset: str = "0"

    @property
    def first(self) -> str:
        if self.offset == "0":
            return self.memory
        return f"{self.memory} + {self.itemsize} * ({self.offset})"

    def measure(self, what: str, dimension: int) -> str:
        """Its "size" or its "stride" along a dimension, as `Call.sizes` asks."""
        return (self.shape if what == "size" else self.strides)[dimension]


class Function:
    """What the programs in one function share. `kept` counts the slots that `once` has taken."""

    def __init__(self, out: SourceWriter, kept: itertools.count[int]) -> None:
        self.out, self.kept = out, kept
        self.symbols: dict[str, None] = {}  # the kernels that it launches
        self._numbers = itertools.count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def attempt(self, text: str) -> None:
        self.out.line(f"PF_TRY({text});")

    def write(self, program: HostProgram, inputs: Sequence[Array | None]) -> None:
        """The body of the function, which hands its outputs to the call."""
        scope = _Scope(self, program, inputs)
        for port, output in enumerate(program.executable.outputs):
            memory = scope.owned(output, scope.array(output))
            shape = scope.array(output).shape
            self.attempt(f"call.give({port}, {memory}, {_list(shape)})")
        scope.close()
        self.out.line("return true;")


def _list(items: Sequence[str]) -> str:
    return f"Extents<{len(items)}>{{{braced(items)}}}.values"


class _Scope:
    """One run of a program. Making it writes the steps; `close` frees what is left."""

    def __init__(self, function: Function, program: HostProgram, inputs: Sequence[Any]) -> None:
        self._function, self._out, self._program = function, function.out, program
        self._executable = executable = program.executable
        self._names: dict[Buffer | Host | str, str] = {}  # A size is found by its name.
        self._own: dict[Buffer | None, str] = {}  # the memory that is to be released
        self._bind(inputs)
        for index in executable.assumptions:
            function.attempt(f"call.assume({self._real(index)} >= 0)")
        self._provide_arena()
        if (record := executable.fault_record) is not None:
            self._provide_record(record)
        returned = {x.root for x in leaves(executable.outputs) if isinstance(x, Buffer)}
        dying = defaultdict(list)
        for root, last in last_uses(executable.steps).items():
            if root not in returned and root is not record:
                dying[last].append(root)
        for at, step in enumerate(executable.steps):
            for buffer in step.buffers:
                if buffer.role is Role.TEMPORARY:
                    self._provide(buffer.root)
            if isinstance(step, KernelCall):
                self._launch(step)
            else:
                self._call(step)
            for root in filter(self._own.__contains__, dying[at]):
                self._out.line(f"call.release({self._own.pop(root)});")
        for output in leaves(executable.outputs):
            if isinstance(output, Buffer):
                self._provide(output.root)

    def close(self) -> None:
        for memory in self._own.values():
            self._out.line(f"call.release({memory});")

    def _bind(self, given: Sequence[Any]) -> None:
        sizes: list[tuple[Index, str]] = []
        for item, value in zip(self._executable.inputs, given, strict=True):
            if isinstance(item, Buffer) and value is not None:
                self._names[item] = value.memory if item.offset.terms else value.first
                indices = *item.shape, *item.strides, item.offset
                sizes += zip(indices, (*value.shape, *value.strides, value.offset), strict=True)
            elif isinstance(item, Index):
                sizes.insert(0, (item, value))
            elif isinstance(item, Host):
                self._names[item] = value
        for index, value in sizes:
            if isinstance(size := index.atom, Size) and size.name not in self._names:
                self._out.line(f"const i64 {self._define(size)} = {value};")

    def _define(self, item: Buffer | Size | Host) -> str:
        stem = "n" if isinstance(item, Size) else "x" if isinstance(item, Host) else "memory"
        key = item.name if isinstance(item, Size) else item
        self._names[key] = self._function.fresh(stem)
        return self._names[key]

    def _exact(self, index: Index) -> str:
        return index_text(index, self._names.__getitem__)

    def _real(self, index: Index) -> str:
        """In f64, which absurd sizes cannot overflow, and which is exact for any that fit."""
        return index_text(index, lambda size: f"f64({self._names[size]})")

    def _value(self, operand: Any) -> Any:
        if isinstance(operand, Buffer):
            return self.array(operand)
        if isinstance(operand, Index):
            return f"i64({self._exact(operand)})"
        return self._names[operand] if isinstance(operand, Host) else number(operand)

    def array(self, buffer: Buffer, memory: str | None = None) -> Array:
        shape, strides = ([*map(self._exact, part)] for part in (buffer.shape, buffer.strides))
        offset = "0" if memory else self._exact(buffer.offset)
        memory = memory or self._names[buffer.root]
        return Array(memory, shape, strides, buffer.dtype.itemsize, offset)

    def _provide_arena(self) -> None:
        arena, slots = self._executable.arena, dict[Index, str]()
        if arena.offsets:
            start = self._own[None] = self._function.fresh("arena")
            self._allocate(start, self._real(arena.size))
        for root, offset in arena.offsets.items():
            if offset not in slots:
                slots[offset] = self._function.fresh("slot")
                self._out.line(f"char* const {slots[offset]} = {start} + ({self._exact(offset)});")
            self._names[root] = slots[offset]

    def _allocate(self, name: str, length: str, how: str = "allocate") -> None:
        self._out.line(f"char* const {name} = call.{how}({length});")
        self._function.attempt(name)

    def _provide(self, root: Buffer, how: str = "allocate") -> None:
        if root not in self._names:
            self._own[root] = self._define(root)
            self._allocate(self._own[root], self._real(root.span * root.dtype.itemsize), how)

    def owned(self, output: Buffer, like: Array) -> str:
        """Memory with the output's values, laid out as `like`, which this scope then forgets."""
        source = self.array(output)
        if output.root in self._own and (source.strides, source.offset) == (like.strides, "0"):
            return self._own.pop(output.root)
        return self._copy(source, like)

    def _copy(self, source: Array, like: Array) -> str:
        name, lists = self._function.fresh("copy"), (source.shape, source.strides, like.strides)
        given = source.first, source.itemsize, len(source.shape), *map(_list, lists)
        self._allocate(name, ", ".join(map(str, given)), "copy")
        return name

    def _launch(self, step: KernelCall) -> None:
        for view in (buffer for buffer in step.buffers if buffer.role is Role.INPUT):
            spare = view.root.span * view.root.dtype.itemsize - view.span * view.dtype.itemsize
            if not nonnegative(spare):
                message = string("as_strided reaches outside an input")
                self._function.attempt(f"call.require({self._real(spare)} >= 0, {message})")
        symbol = self._program.sources[step.kernel].facts["symbol"]
        self._function.symbols[symbol] = None
        words = [self._names[buffer.root] for buffer in step.buffers]
        words += [self._names[size.name] for size in step.sizes]
        for argument in step.arguments:
            kind = "f64" if argument.dtype.is_float else "i64"
            words.append(f"{kind}({self._names[Host(argument.name)]})")
        self._function.attempt(f"call.launch({', '.join([symbol, *words])})")
        for buffer in step.buffers:
            if buffer.root is self._executable.fault_record:
                record = self._names[buffer.root]
                self._function.attempt(f"call.check({record}, {record}_sites)")

    def _provide_record(self, record: Buffer) -> None:
        """Provide the fault record, and list what each of its entries means."""
        self._provide(record, "allocate_zeros")
        with self._out.block(f"static const Site {self._names[record]}_sites[] = {{", "};"):
            for site in self._program.sites:
                texts = site.subject, f"\n  in {site.origin}" if site.origin else ""
                self._out.line(f"{braced([*map(string, texts), number(site.is_index)])},")

    def _call(self, call: Call) -> None:
        if call.op == ONCE:
            self._once(call)
        elif call.op == "cond":
            self._cond(call)
        elif call.op == "while_loop":
            self._while_loop(call)
        elif call.op == _SEED:
            self._function.attempt(f"call.draw_seed({self.array(call.mutates[0]).first})")
        elif call.op in _ASSERTIONS:
            test = self._value(call.args[0]) + " >= 0" * (call.op == "require")
            status = "INDEX" if call.args[1] == "IndexError" else "VALUE"
            message = string(call.args[-1])
            self._function.attempt(f"call.require({test}, {message}, POLYFUSE_BAD_{status})")
        elif (result := call.results[0]) is not None:
            value = self._arithmetic(call)
            kind = "i64" if isinstance(result, Size) else "auto"
            self._out.line(f"const {kind} {self._define(result)} = {value};")
        for size in (*call.results, *(entry[0] for entry in call.sizes)):
            if isinstance(size, Size) and size.low is not None:
                message = string(f"a data-dependent size must be at least {size.low}")
                self._function.attempt(
                    f"call.require({self._names[size.name]} >= {size.low}, {message})"
                )

    def _arithmetic(self, call: Call) -> str:
        if call.op in _ITEMS:
            return self._item(call.args[0])
        operands = [self._value(operand) for operand in call.operands]
        if call.op in DIVISIONS:
            self._function.attempt(f'call.require({operands[1]} != 0, "division by zero")')
        return " + ".join(operands) if call.op == _SUM else OPERATORS[call.op].format(*operands)

    def _item(self, operand: Any) -> str:
        if not isinstance(operand, Buffer):
            return str(self._value(operand))
        dtype = operand.dtype
        kind = "bool" if dtype.is_bool else "f64" if dtype.is_float else "i64"
        stored = {DType.BOOL: "uint8_t", DType.F32: "float", DType.F64: "double"}.get(dtype)
        stored = stored or f"{'u' * dtype.is_unsigned}int{dtype.bits}_t"
        return f"{kind}(*reinterpret_cast<const {stored}*>({self.array(operand).first}))"

    def _enter(self, program: Any, operands: Sequence[Any]) -> _Scope:
        values = [x if isinstance(x, Array) else self._value(x) for x in operands]
        return _Scope(self._function, self._program.subprograms[program], values)

    def _declare_results(self, call: Call) -> None:
        for item in (*call.results, *(entry[0] for entry in call.sizes)):
            if item is not None:
                self._out.line(
                    f"{'i64' if isinstance(item, Size) else 'char*'} {self._define(item)};"
                )

    def _run_for_results(self, call: Call, program: Any, operands: Sequence[Any]) -> None:
        inner = self._enter(program, operands)
        outputs = inner._executable.outputs
        for size, position, what, dimension in call.sizes:
            value = inner.array(outputs[position]).measure(what, dimension)
            self._out.line(f"{self._names[size.name]} = {value};")
        for result, output in zip(call.results, outputs, strict=True):
            if isinstance(result, Size):
                self._out.line(f"{self._names[result.name]} = {inner._value(output)};")
            elif isinstance(result, Buffer):
                memory = inner.owned(output, self.array(result))
                self._out.line(f"{self._names[result]} = {memory};")
        inner.close()

    def _once(self, call: Call) -> None:
        """The first slot says that the others are filled."""
        self._declare_results(call)
        done = next(self._function.kept)
        slots = {
            self._names[x]: next(self._function.kept) for x in call.buffers if x in call.results
        }
        with self._out.block(f"if (call.begin_once({done})) {{", "}"):
            self._run_for_results(call, *call.args)
            for name, slot in slots.items():
                self._out.line(f"call.keep({slot}, {name});")
            self._out.line(f"call.end_once({done});")
        for name, slot in slots.items():
            self._out.line(f"{name} = call.kept({slot});")

    def _cond(self, call: Call) -> None:
        test, yes, no, operands, *constants = call.args
        self._declare_results(call)
        for opening, program, own in zip(
            (f"if ({self._item(test)})", "else"), (yes, no), constants, strict=True
        ):
            with self._out.block(f"{opening} {{", "}"):
                self._run_for_results(call, program, [*operands, *own])
        self._own |= {x: self._names[x] for x in call.results if isinstance(x, Buffer)}

    def _while_loop(self, call: Call) -> None:
        test, body, carried, fixed, *constants = call.args
        state = [self.array(x, self._function.fresh("carried")) for x in carried]
        for array, first in zip(state, carried, strict=True):
            self._out.line(f"char* {array.memory} = {self._copy(self.array(first), array)};")
        with self._out.block("for (;;) {", "}"):
            inner = self._enter(test, [*state, *fixed, *constants[0]])
            goes_on = self._function.fresh("goes_on")
            self._out.line(f"const bool {goes_on} = {inner._item(inner._executable.outputs[0])};")
            inner.close()
            self._out.line(f"if (!{goes_on}) break;")
            inner = self._enter(body, [*state, *fixed, *constants[1]])
            pairs = zip(inner._executable.outputs, state, strict=True)
            memories = [inner.owned(output, array) for output, array in pairs]
            inner.close()
            for array, memory in zip(state, memories, strict=True):
                self._out.line(f"call.release({array.memory}), {array.memory} = {memory};")
        for size, position, what, dimension in call.sizes:
            value = state[position].measure(what, dimension)
            self._out.line(f"const i64 {self._define(size)} = {value};")
        for result, array in zip(call.results, state, strict=True):
            if isinstance(result, Buffer):
                memory = self._copy(array, self.array(result, "result"))
                self._own[result] = self._names[result] = memory
            self._out.line(f"call.release({array.memory});")
