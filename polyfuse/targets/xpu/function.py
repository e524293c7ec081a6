"""A module's one kernel function: instructions, vectors, variables and structured control flow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from polyfuse.targets.xpu import grammar
from polyfuse.targets.xpu.grammar import BuiltIn, Capability, Decoration, ExecutionMode, Storage
from polyfuse.targets.xpu.module import (
    BOOL,
    I8,
    I32,
    I64,
    VOID,
    Id,
    Instruction,
    Module,
    Operand,
    Type,
)

_LOCAL_ALIGNMENT = 64


class Function:
    """Values that cross a branch or a loop live in variables; Intel's compilers promote those."""

    def __init__(self, name: str) -> None:
        self.name, self.module = name, Module()
        self._parameters: list[Instruction] = []
        self._variables: list[Instruction] = []
        self._body: list[Instruction] = []
        self._built_ins: dict[BuiltIn, Id] = {}
        self._imports: dict[str, Id] = {}
        self._known: dict[Hashable, Id] = {}
        self._depth = 1
        self._local = self.module.fresh(I8, Storage.Workgroup, "local")
        self._local_used = self.local_bytes = 0

    def do(self, op: str, *operands: Operand) -> None:
        self._body.append(Instruction(op, operands, depth=self._depth))

    def make(self, op: str, type: Type, *operands: Operand, storage: Storage | None = None) -> Id:
        """An instruction that has a result, and perhaps an effect."""
        result = self.module.fresh(type, storage)
        declared = self.module.type(type, storage)
        self._body.append(Instruction(op, operands, result, declared, self._depth))
        return result

    def pure(self, op: str, type: Type, *operands: Operand, storage: Storage | None = None) -> Id:
        """As `make`, but shared with an equal instruction that every path has already run."""
        key = op, type, operands, storage
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self.make(op, type, *operands, storage=storage)
        return known

    def comment(self, text: object) -> None:
        self.do("", str(text))

    def parameter(
        self, name: str, type: Type, storage: Storage | None = None, no_alias: bool = False
    ) -> Id:
        result = self.module.fresh(type, storage, name)
        declared = self.module.type(type, storage)
        self._parameters.append(Instruction("FunctionParameter", (), result, declared, 1))
        if no_alias:
            self.module.decorate(result, Decoration.FuncParamAttr, grammar.NO_ALIAS)
        return result

    def call(self, name: str, type: Type, *args: Id) -> Id:
        """The result of one of the driver's functions, named as OpenCL C mangles it."""
        module = self.module
        if (callee := self._imports.get(name)) is None:
            callee = self._imports[name] = module.fresh(name=name.lstrip("_Z0123456789"))
            result, *types = (module.type(x) for x in (type, *(arg.type for arg in args)))
            signature = module.declare("signature", "TypeFunction", result, *types)
            module.code += [
                Instruction("Function", (grammar.NO_CONTROL, signature), callee, result),
                *(Instruction("FunctionParameter", (), module.fresh(), x, 1) for x in types),
                Instruction("FunctionEnd"),
            ]
            module.decorate(callee, Decoration.LinkageAttributes, name, grammar.IMPORT)
            module.capabilities.add(Capability.Linkage)
        return self.pure("FunctionCall", type, callee, *args)

    def built_in(self, which: BuiltIn) -> Id:
        """The first component of a built-in input."""
        type = I32 if which.name.startswith("Subgroup") else I64.times(3)
        if (variable := self._built_ins.get(which)) is None:
            module = self.module
            variable = self._built_ins[which] = module.fresh(type, Storage.Input, which.name)
            declared = module.type(type, Storage.Input)
            module.globals.append(Instruction("Variable", [Storage.Input], variable, declared))
            module.decorate(variable, Decoration.BuiltIn, which)
            module.decorate(variable, Decoration.Constant)
            link = f"__spirv_BuiltIn{which.name}"
            module.decorate(variable, Decoration.LinkageAttributes, link, grammar.IMPORT)
            module.capabilities.add(Capability.Linkage)
        return self.lane(self.pure("Load", type, variable), 0)

    def splat(self, value: Id, width: int) -> Id:
        if value.width == width:
            return value
        type = value.type.times(width)
        if value.value is not None:
            return self.module.constant(type, value.value)
        first = self.pure("CompositeInsert", type, value, self.module.undefined(type), 0)
        return self.shuffle(first, first, [0] * width)

    def lane(self, value: Id, lane: int | Id) -> Id:
        """One lane of a vector. A scalar stands for the same value in every lane."""
        if value.width == 1:
            return value
        op = "CompositeExtract" if isinstance(lane, int) else "VectorExtractDynamic"
        return self.pure(op, value.type.times(1), value, lane)

    def vector(self, lanes: Sequence[Id]) -> Id:
        if len(lanes) == 1:
            return lanes[0]
        result = self.module.undefined(lanes[0].type.times(len(lanes)))
        for position, lane in enumerate(lanes):
            result = self.pure("CompositeInsert", result.type, lane, result, position)
        return result

    def shuffle(self, first: Id, second: Id, lanes: Sequence[int]) -> Id:
        if len(lanes) == 1:
            return self.lane(first, lanes[0])
        return self.pure("VectorShuffle", first.type.times(len(lanes)), first, second, *lanes)

    def variable(self, name: str, type: Type, length: int = 1) -> Id:
        """A pointer to `length` uninitialised elements that are private to the work-item."""
        module = self.module
        held = module.type(type) if length == 1 else module.array(type, length)
        result = module.fresh(type, Storage.Function, name)
        declared = module.pointer(held, Storage.Function)
        self._variables.append(Instruction("Variable", [Storage.Function], result, declared, 1))
        if length == 1:
            return result
        return self.pure("Bitcast", type, result, storage=Storage.Function)

    def local_array(self, type: Type, length: int) -> Id:
        """A pointer to `length` uninitialised elements that the work-group shares."""
        start = self._local_used
        self._local_used += -(-type.bytes * length // _LOCAL_ALIGNMENT) * _LOCAL_ALIGNMENT
        self.local_bytes = max(self.local_bytes, self._local_used)
        memory = self.pure("Bitcast", I8, self._local, storage=Storage.Workgroup)
        return self.pointing(self.offset(memory, self.module.constant(I32, start)), type)

    @contextmanager
    def local_scope(self) -> Iterator[None]:
        """Later arrays reuse the memory of those that are made inside."""
        used = self._local_used
        yield
        self._local_used = used

    def offset(self, pointer: Id, elements: Id) -> Id:
        if elements.value == 0:
            return pointer
        return self.pure("PtrAccessChain", pointer.type, pointer, elements, storage=pointer.storage)

    def pointing(self, pointer: Id, type: Type) -> Id:
        if type == pointer.type:
            return pointer
        return self.pure("Bitcast", type, pointer, storage=pointer.storage)

    def read(self, pointer: Id, alignment: int | None = None) -> Id:
        aligned = () if alignment is None else (grammar.ALIGNED, alignment)
        return self.make("Load", pointer.type, pointer, *aligned)

    def write(self, pointer: Id, value: Id, alignment: int | None = None) -> None:
        aligned = () if alignment is None else (grammar.ALIGNED, alignment)
        self.do("Store", pointer, self.splat(value, pointer.width), *aligned)

    def barrier(self, global_memory: bool = False) -> None:
        order = grammar.Semantics.SequentiallyConsistent | grammar.Semantics.WorkgroupMemory
        order |= grammar.Semantics.CrossWorkgroupMemory * global_memory
        group = self.module.constant(I32, int(grammar.Scope.Workgroup))
        self.do("ControlBarrier", group, group, self.module.constant(I32, order))

    def _labels(self, *names: str) -> list[Id]:
        return [self.module.fresh(name=name) for name in names]

    def _start(self, label: Id) -> None:
        self._body.append(Instruction("Label", (), label, depth=self._depth))

    @contextmanager
    def _block(self, label: Id, then: Id) -> Iterator[None]:
        self._start(label)
        known, self._known = self._known, dict(self._known)
        self._depth += 1
        yield
        self.do("Branch", then)
        self._depth -= 1
        self._known = known

    @contextmanager
    def when(self, condition: Id | None) -> Iterator[None]:
        """Run what is inside if `condition` holds, or is None."""
        if condition is None:
            yield
            return
        taken, after = self._labels("then", "end_if")
        self.do("BranchConditional", condition, taken, after)
        with self._block(taken, after):
            yield
        self._start(after)

    def either(self, condition: Id, then: Callable[[], None], other: Callable[[], None]) -> None:
        taken, untaken, after = self._labels("then", "else", "end_if")
        self.do("BranchConditional", condition, taken, untaken)
        for label, body in ((taken, then), (untaken, other)):
            with self._block(label, after):
                body()
        self._start(after)

    def choose(self, condition: Id, then: Callable[[], Id], other: Callable[[], Id]) -> Id:
        """The value of whichever branch runs."""
        return self.choose_all(condition, lambda: [then()], lambda: [other()])[0]

    def choose_all(
        self, condition: Id, then: Callable[[], Sequence[Id]], other: Callable[[], Sequence[Id]]
    ) -> list[Id]:
        results: list[Id] = []

        def keep(values: Sequence[Id]) -> None:
            results[:] = results or [self.variable("chosen", value.type) for value in values]
            for result, value in zip(results, values, strict=True):
                self.write(result, value)

        self.either(condition, lambda: keep(then()), lambda: keep(other()))
        return [self.read(result) for result in results]

    def or_zero(self, condition: Id | None, type: Type, then: Callable[[], Id]) -> Id:
        """The value of code that runs only if `condition` holds, or is None."""
        if condition is None:
            return then()
        return self.choose(
            condition, lambda: self.splat(then(), type.width), lambda: self.module.constant(type, 0)
        )

    @contextmanager
    def repeat(self, condition: Callable[[], Id], rolled: bool = False) -> Iterator[None]:
        """A `while` loop. Compilers are told not to unroll a `rolled` one."""
        head, body, again, after = self._labels("loop", "body", "next", "end_loop")
        self.do("Branch", head)
        self._start(head)
        going = condition()
        self.do("LoopMerge", after, again, grammar.DONT_UNROLL if rolled else grammar.NO_CONTROL)
        self.do("BranchConditional", going, body, after)
        with self._block(body, again):
            yield
        self._start(again)
        self.do("Branch", head)
        self._start(after)

    @contextmanager
    def count(self, start: Id, stop: Id, step: int = 1, rolled: bool = False) -> Iterator[Id]:
        """A loop over `range(start, stop, step)`."""
        counter = self.variable("counter", start.type)
        self.write(counter, start)
        with self.repeat(lambda: self.pure("SLessThan", BOOL, self.read(counter), stop), rolled):
            current = self.read(counter)
            yield current
            increment = self.module.constant(start.type, step)
            self.write(counter, self.pure("IAdd", start.type, current, increment))

    def finish(self, group_size: int, subgroup_size: int) -> Module:
        module = self.module
        if self.local_bytes:
            self._declare_local_memory()
        types = [p.type for p in self._parameters if p.type is not None]
        signature = module.declare("signature", "TypeFunction", module.type(VOID), *types)
        entry = module.fresh(name=self.name)
        modes: list[tuple[int, ...]] = [
            (ExecutionMode.ContractionOff,),
            (ExecutionMode.LocalSize, group_size, 1, 1),
        ]
        if BuiltIn.SubgroupId in self._built_ins:
            module.capabilities.add(Capability.SubgroupDispatch)
            modes.append((ExecutionMode.SubgroupSize, subgroup_size))
        inputs = self._built_ins.values()
        module.entry += [
            Instruction("EntryPoint", (grammar.KERNEL_MODEL, entry, self.name, *inputs)),
            *(Instruction("ExecutionMode", (entry, *mode)) for mode in modes),
        ]
        module.code += [
            Instruction("Function", (grammar.NO_CONTROL, signature), entry, module.type(VOID)),
            *self._parameters,
            Instruction("Label", (), module.fresh(name="start"), depth=1),
            *self._variables,
            *self._body,
            Instruction("Return", depth=1),
            Instruction("FunctionEnd"),
        ]
        return module

    def _declare_local_memory(self) -> None:
        module = self.module
        declared = module.pointer(module.array(I8, self.local_bytes), Storage.Workgroup)
        module.globals.append(Instruction("Variable", [Storage.Workgroup], self._local, declared))
        module.decorate(self._local, Decoration.Alignment, _LOCAL_ALIGNMENT)
        # Oclgrind finds a kernel's local memory by this form of name.
        module.debug.append(Instruction("Name", (self._local, f"{self.name}.local")))
