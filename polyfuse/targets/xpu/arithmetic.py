"""The IR's scalar operations as SPIR-V, on scalars and vectors alike.

Halves are held as their 16 bits. A scalar operand beside a vector stands for all of its lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polyfuse.sdk import (
    Combiner,
    Const,
    DType,
    Op,
    Slot,
    Value,
    bf16_bits_to_f32,
    f32_to_bf16_bits,
)
from polyfuse.targets.xpu.exponential import exp_f32
from polyfuse.targets.xpu.function import Function
from polyfuse.targets.xpu.grammar import Capability, OpenCL
from polyfuse.targets.xpu.module import BOOL, I8, I32, Id, Type

DERIVED_OPERATIONS = frozenset({"mulhi", "expm1", "log1p"})

# fmt: off
_ON_FLOATS = {
    "add": "FAdd", "sub": "FSub", "mul": "FMul", "div": "FDiv", "neg": "FNegate",
    "eq": "FOrdEqual", "ne": "FUnordNotEqual", "lt": "FOrdLessThan", "le": "FOrdLessThanEqual",
}
_ON_INTEGERS = {
    "add": "IAdd", "sub": "ISub", "mul": "IMul", "neg": "SNegate", "and": "BitwiseAnd",
    "or": "BitwiseOr", "xor": "BitwiseXor", "not": "Not", "eq": "IEqual", "ne": "INotEqual",
}
# fmt: on
_ON_SIGNED = _ON_INTEGERS | {"lt": "SLessThan", "le": "SLessThanEqual"}
_ON_UNSIGNED = _ON_INTEGERS | {"lt": "ULessThan", "le": "ULessThanEqual"}
_LIBRARY_NAMES = {"abs": "fabs", "round": "rint", "mulhi": "u_mul_hi"}

_WIDE, _BITS = Slot(DType.F32), Slot(DType.U16)
_TO_BF16, _FROM_BF16 = f32_to_bf16_bits(_WIDE), bf16_bits_to_f32(_BITS)
_EXP = exp_f32(_WIDE)


def value_type(dtype: DType, width: int = 1) -> Type:
    if dtype.is_bool:
        return BOOL.times(width)
    return Type("float" if dtype.is_float and not dtype.is_half else "int", dtype.bits, width)


def memory_type(dtype: DType, width: int = 1) -> Type:
    return I8.times(width) if dtype.is_bool else value_type(dtype, width)


class Arithmetic:
    def __init__(self, function: Function, is_cpu: bool, converts_bf16: bool) -> None:
        self.function, self.is_cpu, self._converts_bf16 = function, is_cpu, converts_bf16

    def constant(self, constant: Const) -> Id:
        value = constant.dtype.encode(constant.value) if constant.dtype.is_half else constant.value
        return self.function.module.constant(value_type(constant.dtype), value)

    def like(self, value: Id, number: float) -> Id:
        return self.function.module.constant(value.type, number)

    def instruction(self, op: str, *operands: Id, result: Type | None = None) -> Id:
        """The instruction `op`; its result is like the last operand unless another is given."""
        width = max(operand.width for operand in operands)
        widened = [self.function.splat(operand, width) for operand in operands]
        return self.function.pure(op, (result or operands[-1].type).times(width), *widened)

    def select(self, condition: Id | None, if_true: Id, if_false: Id) -> Id:
        if condition is None:
            return if_true
        return self.instruction("Select", condition, if_true, if_false)

    def or_zero(self, condition: Id | None, value: Id) -> Id:
        return self.select(condition, value, self.like(value, 0))

    def both(self, first: Id | None, second: Id | None) -> Id | None:
        """The conjunction of two masks, where None is no mask."""
        if first is None or second is None:
            return first or second
        return self.instruction("LogicalAnd", first, second)

    def any(self, mask: Id | None) -> Id | None:
        return mask if mask is None or mask.width == 1 else self.function.pure("Any", BOOL, mask)

    def to_memory(self, value: Id) -> Id:
        return self.cast(value, DType.BOOL, DType.U8) if value.type.kind == "bool" else value

    def from_memory(self, stored: Id, dtype: DType) -> Id:
        return self.cast(stored, DType.U8, dtype) if dtype.is_bool else stored

    def evaluate(self, expression: Value, known: dict[Value, Id]) -> Id:
        """An expression of constants and of the `known` values, which it joins."""
        if isinstance(expression, Const):
            return self.constant(expression)
        if expression not in known:
            assert isinstance(expression, Op)
            args = [self.evaluate(arg, known) for arg in expression.args]
            known[expression] = self.operation(expression, args)
        return known[expression]

    def formula(self, function: Callable[..., Value], dtype: DType, *args: Id) -> Id:
        """The IR expression that `function` makes of arguments of this type."""
        known: dict[Value, Id] = {Slot(dtype): arg for arg in args}
        return self.evaluate(function(*known), known)

    def identity(self, combiner: Combiner) -> list[Id]:
        return [self.constant(constant) for constant in combiner.identity]

    def join(self, combiner: Combiner, left: Sequence[Id], right: Sequence[Id]) -> list[Id]:
        known: dict[Value, Id] = dict(
            zip(combiner.left + combiner.right, [*left, *right], strict=True)
        )
        width = max(part.width for part in known.values())
        return [self.function.splat(self.evaluate(r, known), width) for r in combiner.results]

    def or_identity(self, combiner: Combiner, mask: Id | None, state: Sequence[Id]) -> list[Id]:
        pairs = zip(state, self.identity(combiner), strict=True)
        return [self.select(mask, part, identity) for part, identity in pairs]

    def operation(self, op: Op, args: Sequence[Id]) -> Id:
        if op.op == "cast":
            return self.cast(args[0], op.args[0].dtype, op.dtype)
        if op.op == "bitcast":
            return self.bitcast(args[0], value_type(op.dtype))
        if op.op == "select":
            return self.select(*args)
        return self.apply(op.op, op.args[0].dtype, *args)

    def apply(self, op: str, dtype: DType, *args: Id) -> Id:
        """The operation `op` on operands of type `dtype`."""
        if dtype.is_bool:
            return self._logic(op, *args)
        integers = _ON_UNSIGNED if dtype.is_unsigned else _ON_SIGNED
        direct = _ON_FLOATS if dtype.is_float else integers
        if op in direct:
            result = BOOL if op in ("eq", "ne", "lt", "le") else None
            return self.instruction(direct[op], *args, result=result)
        if op in ("min", "max"):
            return self._extreme(op, dtype, *args)
        if op == "exp" and dtype is DType.F32 and self.is_cpu:
            return self.evaluate(_EXP, {_WIDE: args[0]})
        if op == "rem" and dtype.is_float:
            return self._remainder(dtype, *args)
        if dtype.is_float or op == "mulhi":
            return self._library(OpenCL[_LIBRARY_NAMES.get(op, op)], args)
        if op == "abs":
            negative = self.apply("lt", dtype, args[0], self.like(args[0], 0))
            return self.select(negative, self.apply("neg", dtype, *args), args[0])
        if op in ("shl", "shr"):
            return self._shift(op, dtype, *args)
        return self._divide(op, dtype, *args)

    def multiply_add(self, dtype: DType, a: Id, b: Id, total: Id) -> Id:
        if dtype.is_float:
            return self.apply("fma", dtype, a, b, total)
        return self.apply("add", dtype, self.apply("mul", dtype, a, b), total)

    def _logic(self, op: str, *args: Id) -> Id:
        if op in ("and", "or"):
            return self.instruction(f"Logical{op.title()}", *args)
        # Intel's GPU compiler 22.43 dies on OpLogicalNot and on OpLogicalNotEqual.
        first, last = args[0], args[-1]
        negated = self.select(last, self.like(last, False), self.like(last, True))
        if op == "not":
            return negated
        return self.select(first, *((last, negated) if op == "eq" else (negated, last)))

    def _library(self, which: OpenCL, args: Sequence[Id]) -> Id:
        function, width = self.function, max(arg.width for arg in args)
        widened = [function.splat(arg, width) for arg in args]
        return function.pure("ExtInst", widened[0].type, function.module.opencl, which, *widened)

    def _remainder(self, dtype: DType, a: Id, b: Id) -> Id:
        # The CPU runtime's vector fmod gives a subnormal back when it is divided by itself.
        remainder = self._library(OpenCL.fmod, [a, b])
        whole = self.apply("eq", dtype, *(self.apply("abs", dtype, x) for x in (remainder, b)))
        return self.select(whole, self.apply("mul", dtype, a, self.like(a, 0)), remainder)

    def _extreme(self, op: str, dtype: DType, a: Id, b: Id) -> Id:
        b_wins = self.apply("lt", dtype, *((a, b) if op == "max" else (b, a)))
        # OpenCL's fmin and fmax drop a NaN.
        if dtype.is_float and (b.value is None or b.value != b.value):
            b_wins = self.apply("or", DType.BOOL, b_wins, self.apply("ne", dtype, b, b))
        return self.select(b_wins, b, a)

    def _shift(self, op: str, dtype: DType, a: Id, count: Id) -> Id:
        signed = op == "shr" and not dtype.is_unsigned
        name = "ShiftLeft" if op == "shl" else "ShiftRight"
        name += "Arithmetic" if signed else "Logical"
        if count.value is not None and 0 <= count.value < dtype.bits:
            return self.instruction(name, a, count)
        last = self.like(count, dtype.bits - 1)
        fits = self.instruction("ULessThanEqual", count, last, result=BOOL)
        shifted = self.instruction(name, a, self.select(fits, count, last))
        return shifted if signed else self.select(fits, shifted, self.like(a, 0))

    def _divide(self, op: str, dtype: DType, a: Id, b: Id) -> Id:
        names = ("UDiv", "UMod") if dtype.is_unsigned else ("SDiv", "SRem")
        name = names[op == "rem"]
        if b.value is not None and b.value > 0:
            return self.instruction(name, a, b)
        # Divide by 1 where the hardware would trap, then multiply by the 0 or -1 that was asked.
        traps = self.apply("eq", dtype, b, self.like(b, 0))
        if not dtype.is_unsigned:
            traps = self.apply(
                "or", DType.BOOL, traps, self.apply("eq", dtype, b, self.like(b, -1))
            )
        result = self.instruction(name, a, self.select(traps, self.like(b, 1), b))
        return result if op == "rem" else self.select(traps, self.apply("mul", dtype, a, b), result)

    def small_to_float(self, integer: Id, offset: float) -> Id:
        """Its f32 plus a whole offset, with no conversion: its bits are the last of 2^23."""
        word = self.resize(integer, I32, signed=False)
        word = self.apply("or", DType.I32, word, self.like(word, DType.F32.encode(2.0**23)))
        raised = self.bitcast(word, value_type(DType.F32))
        return self.apply("add", DType.F32, raised, self.like(raised, offset - 2.0**23))

    def bitcast(self, value: Id, type: Type) -> Id:
        if value.type.times(1) == type:
            return value
        return self.instruction("Bitcast", value, result=type)

    def resize(self, value: Id, type: Type, signed: bool = True) -> Id:
        """An integer as one of another size."""
        if value.type.bits == type.bits:
            return value
        return self.instruction("SConvert" if signed else "UConvert", value, result=type)

    def cast(self, value: Id, source: DType, result: DType) -> Id:
        type, half = value_type(result), Type("float", 16)
        if source is DType.BF16:
            return self.evaluate(_FROM_BF16, {_BITS: value})
        if result is DType.BF16 and self._converts_bf16:
            self.function.module.capabilities.add(Capability.BFloat16ConversionINTEL)
            return self.instruction("ConvertFToBF16INTEL", value, result=type)
        if result is DType.BF16:
            return self.evaluate(_TO_BF16, {_WIDE: value})
        if source is DType.F16:
            return self.instruction("FConvert", self.bitcast(value, half), result=type)
        if result is DType.F16:
            return self.bitcast(self.instruction("FConvert", value, result=half), type)
        if result.is_bool:
            return self.apply("ne", source, value, self.like(value, 0))
        if source.is_bool:
            return self.select(value, *(self.function.module.constant(type, n) for n in (1, 0)))
        if source.is_float and result.is_float:
            return self.instruction("FConvert", value, result=type)
        if result.is_float:
            op = "ConvertUToF" if source.is_unsigned else "ConvertSToF"
            return self.instruction(op, value, result=type)
        if not source.is_float:
            return self.resize(value, type, signed=not source.is_unsigned)
        if result.bits < 32:  # Out of range these then wrap, as they do in eager PyTorch.
            return self.resize(self.instruction("ConvertFToS", value, result=I32), type)
        op = "ConvertFToU" if result.is_unsigned else "ConvertFToS"
        return self.instruction(op, value, result=type)
