"""Turn an executable into one straight-line Python function.

No text of the user's reaches the source: variables are numbered, and objects are looked up.
"""

from __future__ import annotations

import keyword
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Atom, Compound, Index, Size, nonnegative
from polyfuse.core.ir.lifetimes import bytes_of
from polyfuse.core.ir.program import Call, Host, Program, leaves
from polyfuse.core.runtime import operators
from polyfuse.core.runtime.arena import last_uses
from polyfuse.core.runtime.executable import Executable, KernelCall
from polyfuse.core.runtime.faults import FaultRecord
from polyfuse.core.target.interface import Launcher, Runner, Target

_LONGEST_RUN = 32  # launches; the device waits while a run's arguments are worked out
_MOST_HELD = 1 << 17  # bytes


@dataclass(frozen=True)
class Bindings:
    """The live objects that an executable's numbers and names stand for."""

    target: Target
    launchers: Sequence[Launcher]
    replacements: Mapping[Call, Launcher]
    constants: Sequence[Any]  # the last inputs
    subprogram: Callable[[Program], Runner]
    general: Runner  # for inputs that break the executable's assumptions
    fault_record: Callable[[], FaultRecord] | None
    polls_faults: bool  # after each kernel that checks, which needs launches to be synchronous


def host_function(executable: Executable, bindings: Bindings) -> Runner:
    writer = _Writer(executable, bindings)
    source = "def run(inputs):\n" + "".join(f"    {line}\n" for line in writer.lines)
    exec(compile(source, "<polyfuse executable>", "exec"), writer.objects)
    run: Runner = writer.objects.pop("run")
    return run


def input_sizes(inputs: Sequence[Any]) -> dict[Size, tuple[int, str]]:
    """Each size that the inputs define: which input, and the Python that reads it off that."""
    found: dict[Size, tuple[int, str]] = {}
    for position, item in enumerate(inputs):
        if isinstance(item, Index) and isinstance(item.atom, Size):
            found.setdefault(item.atom, (position, ""))
    for position, item in enumerate(inputs):
        if isinstance(item, Buffer):
            places = [(n, f".size({d})") for d, n in enumerate(item.shape)]
            places += [(stride, f".stride({d})") for d, stride in enumerate(item.strides)]
            for index, reader in (*places, (item.offset, ".storage_offset()")):
                if isinstance(index.atom, Size):
                    found.setdefault(index.atom, (position, reader))
    return found


def _too_small(value: int, low: int) -> None:
    raise RuntimeError(f"a data-dependent size is {value}, but must be at least {low}")


def _null_address(tensor: torch.Tensor) -> int:
    if tensor.numel():
        raise RuntimeError(
            f"an input of shape {list(tensor.shape)} has no memory: it is a fake tensor, or its "
            "storage has been freed, as FSDP does outside a module's forward and backward"
        )
    return 0


def _outside_storage(position: int) -> None:
    raise RuntimeError(f"as_strided reaches outside the storage of input {position}")


class _Writer:
    def __init__(self, executable: Executable, bindings: Bindings) -> None:
        self.executable, self.bindings = executable, bindings
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self._object_names: dict[int, str] = {}
        self._variables: dict[Any, str] = {}
        self._addresses: set[Buffer] = set()
        self._arena_views: dict[str, str] = {}
        self._typed_arenas: set[DType] = set()
        # The launches that are not yet written, and what can be released after them.
        self._run: list[tuple[KernelCall, list[str]]] = []
        self._dead: list[Buffer | Host] = []
        self._allocate = self._object(bindings.target.allocator())
        self._addressed = {
            buffer.root
            for step in executable.steps
            if isinstance(step, KernelCall)
            for buffer in step.buffers
        }
        self._enter()
        dying = self._released_after()
        for number, step in enumerate(executable.steps):
            needed = [x.root for x in step.buffers if self._is_unallocated(x.root)]
            if isinstance(step, Call) or (needed and self._run_holds_memory()):
                self._end_run()
            for root in needed:
                self._provide(root)
            if isinstance(step, KernelCall):
                self._launch(step)
            else:
                self._call(step)
            self._dead += [item for item in dying[number] if item in self._variables]
            if isinstance(step, Call) or bindings.polls_faults or len(self._run) >= _LONGEST_RUN:
                self._end_run()
        self._end_run()
        for output in leaves(executable.outputs):
            if isinstance(output, Buffer):
                self._provide(output.root)
        self.lines.append(f"return ({''.join(map(self._output, executable.outputs))})")

    def _output(self, output: Any) -> str:
        # Autograd refuses in-place changes to a view that was made where it could not see.
        hidden = isinstance(output, Buffer) and output.base and output.role is not Role.INPUT
        return f"{self._argument(output)}{'.detach()' if hidden else ''}, "

    def _released_after(self) -> dict[int, list[Buffer | Host]]:
        """The buffers and host values that can be released after each step."""
        ends: dict[Any, int] = dict(last_uses(self.executable.steps))
        for number, step in enumerate(self.executable.steps):
            if isinstance(step, Call):
                ends.update({x: number for x in step.operands if isinstance(x, Host)})
            else:
                ends.update({Host(argument.name): number for argument in step.arguments})
        for output in leaves(self.executable.outputs):
            if isinstance(output, (Buffer, Host)):
                ends.pop(output.root if isinstance(output, Buffer) else output, None)
        dying = defaultdict(list)
        for item, number in ends.items():
            dying[number].append(item)
        return dying

    def _object(self, value: Any) -> str:
        name = self._object_names.setdefault(id(value), f"k{len(self._object_names)}")
        self.objects[name] = value
        return name

    def _define(self, item: Buffer | Size | Host) -> str:
        key = item.name if isinstance(item, Size) else item
        return self._variables.setdefault(key, f"v{len(self._variables)}")

    def _index(self, index: Index) -> str:
        terms = [
            "*".join(
                [*([str(coefficient)] if coefficient != 1 else []), *map(self._atom, monomial)]
            )
            for monomial, coefficient in index.terms
        ]
        return " + ".join([*terms, *([str(index.constant)] if index.constant or not terms else [])])

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Compound):
            if atom.text not in self._variables:
                raise InvalidIR(f"the size {atom} is used before anything defines it")
            return self._variables[atom.text]
        left, right = self._index(atom.left), self._index(atom.right)
        if atom.op in ("min", "max"):
            return f"{atom.op}({left}, {right})"
        divisor = right if atom.right.interval[0] > 0 else f"({right}) or 1"
        return f"(({left}) {atom.op} ({divisor}))"

    def _indices(self, indices: Sequence[Index]) -> str:
        return f"({''.join(f'{self._index(index)}, ' for index in indices)})"

    def _enter(self) -> None:
        executable, constants = self.executable, self.bindings.constants
        names = [
            self._define(item) if isinstance(item, (Buffer, Host)) else f"input{position}"
            for position, item in enumerate(executable.inputs)
        ]
        given = len(names) - len(constants)
        self.lines.append(f"[{', '.join(names[:given])}] = inputs")
        for name, constant in zip(names[given:], constants, strict=True):
            self.lines.append(f"{name} = {self._object(constant)}")
        for size, (position, reader) in input_sizes(executable.inputs).items():
            self.lines.append(f"{self._define(size)} = {names[position]}{reader}")
        if executable.inputs_were_saved:
            self._conform_saved(executable.inputs[:given])
        self._check_reach()
        read = [x for x in executable.inputs if isinstance(x, Buffer) and x in self._addressed]
        broken = [f"{self._index(index)} < 0" for index in executable.assumptions]
        if executable.alignment > 1 and read:
            # In a list, because Python's compiler recurses over a long chain of operators.
            groups = [read[start : start + 32] for start in range(0, len(read), 32)]
            bits = [" | ".join(self._address(buffer) for buffer in group) for group in groups]
            broken += [f"({group}) % {executable.alignment}" for group in bits]
        if broken:
            general = self._object(self.bindings.general)
            self.lines.append(f"if {' or '.join(broken)}: return {general}(inputs)")
        self.lines.append("inputs.clear()")
        if executable.fault_record is not None:
            self.lines.append(f"faults = {self._object(self.bindings.fault_record)}()")
            self.lines.append(f"{self._define(executable.fault_record)} = faults.tensor")
        if executable.arena.offsets:
            length = self._index(executable.arena.size)
            self.lines.append(
                f"arena = {self._allocate}(({length},), (1,), {self._object(torch.uint8)})"
            )
            self.lines.append("start = arena.data_ptr()")

    def _conform_saved(self, inputs: Sequence[Any]) -> None:
        """Give saved tensors their layouts. An unused input, such as a token, may be None."""
        used = {buffer.root for step in self.executable.steps for buffer in step.buffers}
        used |= {x.root for x in leaves(self.executable.outputs) if isinstance(x, Buffer)}
        for item in inputs:
            if isinstance(item, Buffer) and item.shape and item in used:
                self._conform(item, "a saved tensor's unpacking hook", alignment=1)

    def _check_reach(self) -> None:
        """Views that reach past the end of an input must still lie within its storage."""
        reaches = {
            (buffer.root, buffer.span * buffer.dtype.itemsize)
            for step in self.executable.steps
            if isinstance(step, KernelCall)
            for buffer in step.buffers
            if buffer.role is Role.INPUT and buffer.root is not self.executable.fault_record
        }
        for root, reach in sorted(reaches, key=str):
            if not nonnegative(root.span * root.dtype.itemsize - reach):
                name, position = self._variables[root], self.executable.inputs.index(root)
                start = "0" if root.offset.terms else f"{name}.storage_offset() * {name}.itemsize"
                self.lines.append(
                    f"if {start} + {self._index(reach)} > {name}.untyped_storage().nbytes(): "
                    f"{self._object(_outside_storage)}({position})"
                )

    def _is_unallocated(self, root: Buffer) -> bool:
        is_own = root.role is Role.TEMPORARY and root not in self.executable.arena.offsets
        return is_own and root not in self._variables

    def _provide(self, root: Buffer) -> None:
        if self._is_unallocated(root):
            layout = f"{self._indices(root.shape)}, {self._indices(root.strides)}"
            dtype = self._object(root.dtype.torch)
            self.lines.append(f"{self._define(root)} = {self._allocate}({layout}, {dtype})")

    def _address(self, root: Buffer) -> str:
        if (offset := self.executable.arena.offsets.get(root)) is not None:
            return f"start + {self._index(offset)}"
        name = self._variables[root]
        if root not in self._addresses:
            self._addresses.add(root)
            back = (
                f" - {self._index(root.offset * root.dtype.itemsize)}" if root.offset.terms else ""
            )
            start = f"{name}.data_ptr()"
            if root.role is Role.INPUT:
                start = f"({start} or {self._object(_null_address)}({name}))"
            self.lines.append(f"at_{name} = {start}{back}")
        return f"at_{name}"

    def _tensor(self, buffer: Buffer) -> str:
        root, dtype = buffer.root, buffer.dtype
        layout = f"{self._indices(buffer.shape)}, {self._indices(buffer.strides)}"
        if (start := self.executable.arena.offsets.get(root)) is not None:
            if dtype not in self._typed_arenas:
                self._typed_arenas.add(dtype)
                self.lines.append(f"arena_{dtype} = arena.view({self._object(dtype.torch)})")
            offset = self._index(start // dtype.itemsize + buffer.offset)
            # Layers reuse the same slots, so most views have been made before.
            view = f"arena_{dtype}.as_strided({layout}, {offset})"
            if view not in self._arena_views:
                self._arena_views[view] = f"view{len(self._arena_views)}"
                self.lines.append(f"{self._arena_views[view]} = {view}")
            return self._arena_views[view]
        name = memory = self._variables[root]
        if buffer is root:
            return name
        offset = self._index(buffer.offset)
        if dtype is not root.dtype:
            memory = f"{self._object(operators.retyped)}({name}, {self._object(dtype.torch)})"
        if root.role is Role.TEMPORARY or root.offset.terms:
            return f"{memory}.as_strided({layout}, {offset})"
        if dtype is root.dtype and buffer.offset == 0:
            return f"{name}.as_strided({layout})"
        first = f"{name}.storage_offset() * {root.dtype.itemsize} // {dtype.itemsize}"
        return f"{memory}.as_strided({layout}, {first} + {offset})"

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"({''.join(f'{self._argument(item)}, ' for item in argument)})"
        if isinstance(argument, Buffer):
            return self._tensor(argument)
        if isinstance(argument, Index):
            return self._index(argument)
        if isinstance(argument, Host):
            return self._variables[argument]
        if isinstance(argument, Program):
            return self._object(self.bindings.subprogram(argument))
        if argument is None or type(argument) in (bool, int):
            return repr(argument)
        return self._object(argument)

    def _launch(self, step: KernelCall) -> None:
        parts = [
            self._address(buffer.root) if step.takes_addresses else self._tensor(buffer)
            for buffer in step.buffers
        ]
        parts += [self._atom(size) for size in step.sizes]
        for argument in step.arguments:
            kind = "float" if argument.dtype.is_float else "int"
            parts.append(f"{kind}({self._variables[Host(argument.name)]})")
        self._run.append((step, parts))

    def _run_holds_memory(self) -> bool:
        """Whether to allocate more before the run has been launched would raise the peak."""
        frees_inputs = self.executable.inputs_were_saved
        dead = (x for x in self._dead if isinstance(x, Buffer))
        return (
            sum(bytes_of(x) for x in dead if frees_inputs or x.role is not Role.INPUT) > _MOST_HELD
        )

    def _end_run(self) -> None:
        run, bindings, record = self._run, self.bindings, self.executable.fault_record
        calls = [(bindings.launchers[step.kernel], parts) for step, parts in run]
        if run and (joined := bindings.target.joined([launcher for launcher, _ in calls])):
            calls = [(joined, [part for _, parts in run for part in parts])]
        self.lines += [f"{self._object(x)}({', '.join(parts)})" for x, parts in calls]
        if bindings.polls_faults and any(x.root is record for step, _ in run for x in step.buffers):
            self.lines.append("faults.poll()")
        if self._dead:
            self.lines.append(f"del {', '.join(self._variables[item] for item in self._dead)}")
        self._run, self._dead = [], []

    def _call(self, step: Call) -> None:
        function = self._object(self.bindings.replacements.get(step) or operators.resolve(step.op))
        parts = [self._argument(argument) for argument in step.args]
        for name, value in step.kwargs:
            text = self._argument(value)
            plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
            parts.append(f"{name}={text}" if plain else f"**{{{self._object(name)}: {text}}}")
        call = f"{function}({', '.join(parts)})"
        if all(result is None for result in step.results):
            self.lines.append(call)
            return
        names = ["_" if result is None else self._define(result) for result in step.results]
        unpack = self._object(operators.result_leaves)
        if len(names) == 1 and isinstance(step.results[0], Host) and step.is_opaque:
            self.lines.append(f"{names[0]} = {call}")  # Nothing is known of what it holds.
        else:
            self.lines.append(f"[{', '.join(names)}] = {unpack}({call}); _ = None")
        for size, position, what, dimension in step.sizes:
            reader = "size" if what == "size" else "stride"
            self.lines.append(
                f"{self._define(size)} = {names[position]}.{reader}({int(dimension)})"
            )
        for result in (*step.results, *(entry[0] for entry in step.sizes)):
            if isinstance(result, Size) and result.low is not None:
                name, fail = self._atom(result), self._object(_too_small)
                self.lines.append(f"if {name} < {result.low}: {fail}({name}, {result.low})")
        # A copy of a collective's result would be taken too early. That of its wait is checked.
        pending = step.is_collective and not step.is_wait
        for result in step.results:
            if isinstance(result, Buffer) and (not pending or result in self._addressed):
                alignment = self.executable.alignment if result in self._addressed else 1
                self._conform(result, step.op, alignment)

    def _conform(self, result: Buffer, maker: str, alignment: int) -> None:
        name, dtype = self._variables[result], self._object(result.dtype.torch)
        shape, strides = self._indices(result.shape), self._indices(result.strides)
        differs = f"{name}.stride() != {strides} or {name}.shape != {shape}"
        differs += f" or {name}.dtype is not {dtype}"
        if alignment > 1:
            differs += f" or {name}.data_ptr() % {alignment}"
        given = f"{name}, {shape}, {strides}, {dtype}, {alignment}, {self._object(maker)}"
        self.lines.append(f"if {differs}: {name} = {self._object(operators.conform)}({given})")
