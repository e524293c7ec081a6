"""Replace work on a field of up to four bits by a lookup in a register.

The table is the same work done on all sixteen values, so it keeps each rounding. It is made once
for as long as the rest of the work, such as a scale, stays the same.
"""

from __future__ import annotations

from collections.abc import Sequence

from polyfuse.sdk import (
    Axis,
    Const,
    Copier,
    DType,
    Index,
    Indirect,
    Load,
    Loop,
    NestBuilder,
    Op,
    Statement,
    Value,
    access,
    dependencies,
    holds_all,
    index_value,
    indices,
    needed_for,
    value_range,
)
from polyfuse.targets.cpu.simplifier import Simplifier

ENTRIES = 16
_FEWEST_STEPS = 4  # Less work than this is as quick as its lookup.
I32 = DType.I32


def with_lookups(nest: Loop, lane: Axis, count: int) -> Loop:
    """`nest`, whose vectors have `count` lanes along `lane`."""
    fields, builder = _fields(nest, lane), NestBuilder(axis.extent for axis in nest.axes)
    copier = Simplifier(builder, dict(zip(nest.axes, builder.at, strict=True)))
    wanted = {
        item
        for statement in nest.body
        if statement not in fields
        for item in dependencies(statement)
        if item in fields and isinstance(item, Value) and item.dtype is DType.F32
    }
    for statement in nest.body:
        copier.copy([statement])
        if isinstance(statement, Op) and statement.op == "dword_of" and len(statement.args) == 2:
            first, second = map(copier.value, statement.args)
            if (both := _in_one_lookup(first, second, lane, builder)) is not None:
                copier.values[statement] = both
        if statement not in wanted:
            continue
        field = fields[statement]
        needed = needed_for([statement], nest.body)
        steps = [s for s in needed if fields.get(s) is field and s is not field]
        if len(steps) >= _FEWEST_STEPS or any(isinstance(s, Load) for s in steps):
            starts = range(0, ENTRIES, count)
            table = [_table(copier, field, steps, lane.index + start) for start in starts]
            key = builder.place(_with_low_bits_of(copier.value(field)))
            assert isinstance(statement, Value)
            copier.values[statement] = builder.place(Op("look_up", (key, *table), DType.F32))
    return builder.finish()


def _fields(nest: Loop, lane: Axis) -> dict[object, Value]:
    """For each statement that differs between lanes only through one small integer, that one."""
    varying, fields = access.dependence(nest), dict[object, Value]()
    for statement in nest.body:
        if not isinstance(statement, (Value, Indirect)) or lane not in varying[statement]:
            continue
        sources = {fields.get(x) for x in dependencies(statement) if lane in varying.get(x, ())}
        is_direct = any(lane in index.symbols for index in indices(statement))
        if not is_direct and len(sources) == 1 and (field := sources.pop()) is not None:
            fields[statement] = field
        elif isinstance(statement, Value) and statement.dtype.is_integer:
            if (known := value_range(statement)) and known[1] - known[0] < ENTRIES:
                fields[statement] = statement
    return fields


def _table(outer: Copier, field: Value, steps: Sequence[Statement], entry: Index) -> Value:
    """The last step's value, where the field's lowest four bits are `entry`."""
    known = value_range(field)
    assert known is not None and isinstance(steps[-1], Value)
    offset = (index_value(entry, I32) - known[0] % ENTRIES) & ENTRIES - 1
    wide = offset if holds_all(I32, (known[0], known[0] + ENTRIES)) else offset.to(field.dtype)
    copier = Simplifier(outer.builder, outer.symbols)
    copier.values = {**outer.values, field: (wide + known[0]).to(field.dtype)}
    copier.copy(steps)
    return copier.value(steps[-1])


def _in_one_lookup(first: Value, second: Value, lane: Axis, builder: NestBuilder) -> Value | None:
    """A dword of two bf16 from one table. Each half of its key picks one."""
    match first, second:
        case Op("look_up", (low, table)), Op("look_up", (high, other)) if other is table:
            entries = builder.place(Op("as_bf16_table", (before_rounding(table),), DType.F32))
            keys = builder.place(_two_keys(low, high, lane))
            return builder.place(Op("look_up_two", (keys, entries), DType.F32))
    return None


def _two_keys(low: Value, high: Value, lane: Axis) -> Value:
    (a, shift), (b, other_shift) = _unshifted(low), _unshifted(high)
    if a is b and a.dtype.bits == 32 and other_shift == shift + 16 <= 28:
        return low
    if isinstance(a, Load) and isinstance(b, Load) and a.mask is None and b.mask is None:
        are_neighbours = a.buffer is b.buffer and b.address == a.address + 1
        if are_neighbours and a.dtype.bits == 8 and a.address.stride(lane) == 2:
            if shift == other_shift <= 4:
                return Op("two_bytes", (a,), I32) >> shift
    return low & 0xFFFF | high << 16


def _unshifted(key: Value) -> tuple[Value, int]:
    """The integer that the key is cut from, and the position of its first bit there."""
    shift = 0
    if isinstance(key, Op) and key.op == "shr" and isinstance(count := key.args[1], Const):
        key, shift = (key.args[0], int(count.value)) if count.value >= 0 else (key, 0)
    is_cast = isinstance(key, Op) and key.op == "cast" and key.args[0].dtype.is_integer
    return key.args[0] if isinstance(key, Op) and is_cast else key, shift


def before_rounding(value: Value) -> Value:
    """The f32 that this one is, rounded to a bf16; or else itself."""
    match value:
        case Op("cast", (Op("cast", (source,), DType.BF16),)):
            return source
    return value


def _with_low_bits_of(value: Value) -> Value:
    """An i32 with the same lowest four bits, which are all that a lookup reads."""
    match value:
        case Op("cast", (source,)) if source.dtype.is_integer:
            return _with_low_bits_of(source)
        case Op("and", (source, Const(mask))) if int(mask) % ENTRIES == ENTRIES - 1:
            return _with_low_bits_of(source)
        case Op("shr", (Op("shl", (source, Const(up))), Const(down))) if up == down:
            if 0 <= up <= source.dtype.bits - 4:
                return _with_low_bits_of(source)
        case Op("shr", (source, Const(count))) if I32.holds(source.dtype) and 0 <= count < 32:
            return source.to(I32) >> count
    return value.to(I32)
