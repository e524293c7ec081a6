"""The Triton spelling of the IR's types, constants and operations."""

from __future__ import annotations

import math
from collections.abc import Sequence

from polyfuse.sdk import Const, DType, Op, Value

# Triton fails to build a reduction of its own 8-bit floats, so tiles hold their bits.
_NAMES = {"bool": "int1", "bf16": "bfloat16", "f8e4m3": "uint8", "f8e5m2": "uint8"}
_IN_SIGNATURES = {"bool": "i8", "f8e4m3": "u8", "f8e5m2": "u8"}
_FAMILIES = {"i": "int", "u": "uint", "f": "float"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LIBDEVICE = {"rem": "fmod", "round": "rint", "sqrt": "sqrt_rn"}
_INTEGERS = {8: DType.I8, 16: DType.I16, 32: DType.I32, 64: DType.I64}
_UNSIGNED = {8: DType.U8, 16: DType.U16, 32: DType.U32, 64: DType.U64}


def type_name(dtype: DType) -> str:
    return "tl." + (_NAMES.get(dtype.text) or f"{_FAMILIES[dtype.text[0]]}{dtype.bits}")


def pointer_type(dtype: DType) -> str:
    """A buffer's type in a kernel's signature. Bools are bytes in memory."""
    usual = dtype.text.replace("f", "fp", dtype.text[0] == "f")
    return "*" + _IN_SIGNATURES.get(dtype.text, usual)


def same_width_integer(dtype: DType) -> DType:
    return _INTEGERS[dtype.bits]


def bitcast(text: str, dtype: DType) -> str:
    return f"{text}.to({type_name(dtype)}, bitcast=True)"


def constant(value: Const, shape: Sequence[int] = ()) -> str:
    """A constant with its type."""
    dtype, number = value.dtype, value.value
    negative_zero = number == 0 and math.copysign(1, number) < 0
    if dtype.is_float8:
        return f"tl.full({list(shape)}, {dtype.encode(number):#x}, tl.uint8)"
    if dtype is DType.BF16 or negative_zero:  # Triton makes +0 of any zero.
        bits, word = dtype.encode(number), type_name(_UNSIGNED[dtype.bits])
        return bitcast(f"tl.full({list(shape)}, {bits:#x}, {word})", dtype)
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({list(shape)}, {text}, {type_name(dtype)})"


def literal(value: Const) -> str:
    """A constant beside a value of its type: a bare number, where Triton reads that rightly."""
    number = value.value
    ordinary = 1e-37 < abs(number) < 1e38 or (number == 0 and math.copysign(1, number) > 0)
    small = value.dtype in (DType.I32, DType.I64) and abs(number) < 2**31
    if small or (value.dtype is DType.F32 and ordinary):
        return repr(number)
    return constant(value)


def expression(op: Op, names: Sequence[str | None], wide: bool = False) -> str:
    """`op` on operands with these names, None for a constant.

    `wide` says that each thread holds several elements of the result.
    """
    bare = (op.op in _INFIX or op.op == "select") and any(names[-2:])
    args = [name or _spelt(arg, bare) for name, arg in zip(names, op.args, strict=True)]
    source = op.args[-1].dtype
    if op.op in _INFIX:
        return f"{args[0]} {_INFIX[op.op]} {args[1]}"
    if op.op == "select":
        return f"tl.where({', '.join(args)})"
    if op.op == "cast":
        return cast(args[0], source, op.dtype)
    if op.op == "bitcast":
        return bitcast(args[0], op.dtype)
    if source.is_float:
        return _on_floats(op.op, args, source, wide)
    return _on_integers(op, args)


def _spelt(value: Value, bare: bool) -> str:
    assert isinstance(value, Const)
    return literal(value) if bare else constant(value)


def cast(text: str, source: DType, dtype: DType) -> str:
    if dtype.is_bool:
        return f"{text} != 0"
    if DType.BF16 in (source, dtype):
        return f"gpu.{'to' if dtype is DType.BF16 else 'from'}_bf16({text})"
    if source.is_float8:
        return f"gpu.from_{source}({text})"
    if dtype.is_float8:
        return (
            f"gpu.saturate_to_f8e4m3({text})" if dtype is DType.F8E4M3 else f"lib.to_f8e5m2({text})"
        )
    return f"{text}.to({type_name(dtype)})"


def _on_floats(op: str, args: Sequence[str], dtype: DType, wide: bool) -> str:
    listed = ", ".join(args)
    match op:
        case "neg":
            return f"{args[0]} * -1.0"  # Triton's own minus subtracts from +0.
        case "abs":
            return f"tl.abs({listed})"
        case "min" | "max":
            return f"tl.{op}imum({listed}, propagate_nan=tl.PropagateNan.ALL)"
        case "div" if dtype is DType.F64:
            return f"{args[0]} / {args[1]}"
        case "div":
            return f"gpu.divide({listed})" if wide else f"tl.div_rn({listed})"
    return f"libdevice.{_LIBDEVICE.get(op, op)}({listed})"


def _on_integers(op: Op, args: Sequence[str]) -> str:
    dtype, a, b, last = op.dtype, args[0], args[-1], op.args[-1]
    known = int(last.value) if isinstance(last, Const) else None
    zero, one, top = (constant(Const(n, dtype)) for n in (0, 1, dtype.bits - 1))
    match op.op:
        case "not":
            return (
                f"~{a}" if dtype.is_bool else f"{a} ^ {constant(Const(dtype.convert(-1), dtype))}"
            )
        case "neg":
            return f"{zero} - {a}"
        case "abs":
            return a if dtype.is_unsigned else f"tl.where({a} < 0, {zero} - {a}, {a})"
        case "min" | "max":
            return f"tl.{op.op}imum({a}, {b})"
        case "mulhi":
            return f"tl.umulhi({a}, {b})"
        case "div" | "rem":
            sign = "//" if op.op == "div" else "%"
            if known is not None and known > 0:
                return f"{a} {sign} {b}"
            special = f"{b} == {zero}" if dtype.is_unsigned else f"({b} == 0) | ({b} == -1)"
            # For those divisors, the quotient is the product and the remainder is 0.
            safe = f"{a} {sign} tl.where({special}, {one}, {b})"
            return safe if op.op == "rem" else f"tl.where({special}, {a} * {b}, {safe})"
    sign = "<<" if op.op == "shl" else ">>"
    if known is not None and 0 <= known < dtype.bits:
        return f"{a} {sign} {b}"
    fits = f"({b} & {top}) == {b}"
    if op.op == "shr" and not dtype.is_unsigned:
        return f"{a} >> tl.where({fits}, {b}, {top})"
    return f"tl.where({fits}, {a} {sign} ({b} & {top}), {zero})"
