"""Writing single statements, as scalars or as vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polyfuse.sdk import (
    Argument,
    Compound,
    Const,
    DType,
    Index,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    SourceWriter,
    Statement,
    Store,
    Value,
    conjuncts,
    nonnegative,
)
from polyfuse.targets.cpu.expressions import (
    literal,
    memory_type,
    operation,
    parameter_name,
    scalar_index,
    splat,
    split_index,
    vector_index,
)
from polyfuse.targets.cpu.lanes import Lanes, Pattern


@dataclass(frozen=True)
class Place:
    """The array and address of an access: its own buffer, or a tile or a private array."""

    base: str
    address: Index
    contiguous: bool = False  # along the lanes, whatever the access's own address says
    nontemporal: bool = False

    def pointer(self, offset: Index | None = None) -> str:
        offset = self.address if offset is None else offset
        return self.base if offset == 0 else f"{self.base} + {scalar_index(offset)}"


class StatementWriter:
    """Writes statements, and remembers what their values are called.

    Inside a vector loop, the variable `where` holds the lanes that are within its range.
    """

    def __init__(self, out: SourceWriter, place: Callable[[Load | Store], Place]) -> None:
        self.out, self._place = out, place
        self.names: dict[Value | Indirect, str] = {}

    def name(self, value: Value) -> str:
        if isinstance(value, Const):
            return literal(value)
        if isinstance(value, Argument):
            return parameter_name(value)
        return self.names.setdefault(value, f"v{len(self.names)}")

    def vector(self, value: Value, lanes: Lanes) -> str:
        """The value in every lane."""
        return self.name(value) if lanes.varies(value) else splat(self.name(value), lanes.count)

    def write(self, statement: Statement, lanes: Lanes) -> None:
        vector = lanes.varies(statement)
        if isinstance(statement, Store):
            self.out.line(
                self._store(statement, lanes) if vector else self._scalar_store(statement)
            )
        elif isinstance(statement, Indirect):
            value = self.name(statement.value)
            clamped = f"clamp_index({value}, {scalar_index(statement.extent)})"
            self.out.line(f"const {'auto' if vector else 'i64'} {statement} = {clamped};")
        else:
            assert isinstance(statement, Value)
            text = self._vector(statement, lanes) if vector else self._scalar(statement)
            kind = "auto" if vector else statement.dtype
            self.out.line(f"const {kind} {self.name(statement)} = {text};")

    def write_interleaved(self, stores: Sequence[Store], lanes: Lanes) -> None:
        if stores:
            start, values = self._place(stores[0]), (self._stored(x, lanes) for x in stores)
            self.out.line(f"store_interleaved({start.pointer()}, where, {', '.join(values)});")

    def _stored(self, store: Store, lanes: Lanes) -> str:
        value = self.vector(store.value, lanes)
        return f"from_bool<u8>({value})" if store.value.dtype.is_bool else value

    def _scalar(self, value: Value) -> str:
        if isinstance(value, Op):
            return operation(value, [self.name(arg) for arg in value.args], vector=False)
        if isinstance(value, Load):
            element = self._element(value)
            return element if value.mask is None else f"{self.name(value.mask)} ? {element} : 0"
        assert isinstance(value, (IndexValue, IndexTest))
        return scalar_index(value.index) + (" >= 0" if isinstance(value, IndexTest) else "")

    def _element(self, touch: Load | Store) -> str:
        place = self._place(touch)
        return f"{place.base}[{scalar_index(place.address)}]"

    def _scalar_store(self, store: Store) -> str:
        element, value = self._element(store), self.name(store.value)
        if (mode := _mode(store)) is not None:
            value = f"{mode}::join({element}, {value})"
        conditions = [] if store.mask is None else [self.name(store.mask)]
        text = (
            f"store_any(&{element}, {value});" if store.mode == "any" else f"{element} = {value};"
        )
        return _guarded(conditions, text, store)

    def _vector(self, value: Value, lanes: Lanes) -> str:
        if isinstance(value, Op):
            return self._vector_op(value, lanes)
        if isinstance(value, Load):
            return self._load(value, lanes)
        assert isinstance(value, (IndexValue, IndexTest))
        index = vector_index(value.index, lanes)
        if isinstance(value, IndexTest):
            return f"mask({index} >= 0)"
        return index if value.dtype is lanes.index_dtype else f"cast<{value.dtype}>({index})"

    def _vector_op(self, op: Op, lanes: Lanes) -> str:
        first = op.args[0]
        if op.op == "cast" and isinstance(first, Op) and _is_cast_to_bf16(first):
            return f"round_to_bf16({self.name(first.args[0])})"
        args = [self.vector(arg, lanes) for arg in op.args]
        if op.op == "select":
            args[0] = self.name(first)
        return operation(op, args, vector=True)

    def _where(self, mask: Value | None, lanes: Lanes) -> tuple[list[str], str]:
        """The parts of a mask that all lanes share, and the lanes that the rest allow."""
        if mask is None:
            return [], "where"
        parts = conjuncts(mask)
        shared = [self.name(part) for part in parts if not lanes.varies(part)]
        own = " & ".join(self.name(part) for part in parts if lanes.varies(part))
        return shared, f"both(where, {own})" if own else "where"

    def _load(self, load: Load, lanes: Lanes) -> str:
        conditions, where = self._where(load.mask, lanes)
        place, count = self._place(load), lanes.count
        pattern = Pattern.CONTIGUOUS if place.contiguous else lanes.pattern(load)
        stride = lanes.stride(place.address)
        if pattern is Pattern.CONTIGUOUS:
            text = f"load<{count}>({place.pointer()}, {where})"
        elif where == "where" and (part := _repeated(place.address, lanes)) is not None:
            given = f"{place.pointer(place.address - part.index)}, {scalar_index(part.left)}"
            text = f"load_repeated<{count}, {part.right}>({given}, where)"
        elif stride is None:
            shared, moving = split_index(place.address, lanes)
            given = f"{place.pointer(shared)}, {vector_index(moving, lanes)}, {where}"
            end = place.pointer(load.buffer.span)
            text = f"gather_runs({given}, {end})" if pattern is Pattern.RUNS else f"gather({given})"
        elif pattern in (Pattern.SHUFFLED, Pattern.SPACED):
            text = f"load_every<{count}, {stride}>({place.pointer()}, {where})"
        else:
            dtype = lanes.index_dtype
            offsets = f"iota<{dtype}, {count}>() * {dtype}({scalar_index(stride)})"
            text = f"gather({place.pointer()}, {offsets}, {where})"
        if conditions:
            zeros = f"Vec<{memory_type(load.dtype)}, {count}>{{}}"
            text = f"{' && '.join(conditions)} ? {text} : {zeros}"
        return f"to_bool({text})" if load.dtype.is_bool else text

    def _store(self, store: Store, lanes: Lanes) -> str:
        conditions, where = self._where(store.mask, lanes)
        place, value = self._place(store), self._stored(store, lanes)
        mode = f"<{name}>" if (name := _mode(store)) else ""
        stride = lanes.stride(place.address)
        if place.contiguous or lanes.pattern(store) is Pattern.CONTIGUOUS:
            call = (
                f"{'store_nontemporal' if place.nontemporal else 'store'}{mode}({place.pointer()}"
            )
        elif stride == 0 and store.mode == "any":
            call = f"store_any({place.pointer()}"
        elif stride is None:
            shared, moving = split_index(place.address, lanes)
            call = f"scatter{mode}({place.pointer(shared)}, {vector_index(moving, lanes)}"
        elif lanes.pattern(store) is Pattern.SHUFFLED:
            call = f"store_every<{stride}>({place.pointer()}"
        else:
            call = f"scatter{mode}({place.pointer()}, Strided{{{scalar_index(stride)}}}"
        return _guarded(conditions, f"{call}, {value}, {where});", store)


def is_looked_through(op: Op) -> bool:
    """Whether statements that use this value may name its operands instead."""
    return _is_cast_to_bf16(op) or (op.op == "and" and op.dtype.is_bool)


def _repeated(address: Index, lanes: Lanes) -> Compound | None:
    """The `(lane + start) // n` through which alone an address moves, if `n` is large."""
    part = split_index(address, lanes)[1].atom
    if not isinstance(part, Compound) or part.op != "//" or not nonnegative(part.left):
        return None
    is_long = lanes.count <= 2 * (part.right.static or 0) < 2**30
    return part if is_long and lanes.stride(part.left) == 1 else None


def _is_cast_to_bf16(op: Op) -> bool:
    return op.op == "cast" and op.dtype is DType.BF16


def _mode(store: Store) -> str | None:
    return None if store.mode in ("set", "last", "any") else store.mode.capitalize()


def _guarded(conditions: Sequence[str], text: str, store: Store) -> str:
    if not conditions:
        return text
    condition = " && ".join(conditions)
    return f"if ({f'PF_UNLIKELY({condition})' if store.mode == 'any' else condition}) {text}"
