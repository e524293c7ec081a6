"""Types, literals, operations and index arithmetic, spelt in C++."""

from __future__ import annotations

import math
from collections.abc import Sequence

from polyfuse.sdk import (
    Argument,
    Buffer,
    Compound,
    Const,
    DType,
    Index,
    Indirect,
    Op,
    Size,
    nonnegative,
)
from polyfuse.targets.cpu.lanes import Lanes

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_DIVISIONS = {"//": "quotient", "%": "modulo"}


def parameter_name(parameter: Buffer | Size | Argument) -> str:
    """The prefix keeps a name clear of keywords, macros and generated names."""
    if isinstance(parameter, Argument):
        return f"a_{parameter.name}_{parameter.dtype}"
    return f"{'b' if isinstance(parameter, Buffer) else 'n'}_{parameter.name}"


def memory_type(dtype: DType) -> str:
    return "u8" if dtype.is_bool else dtype.text


def value_type(dtype: DType, lanes: int) -> str:
    if lanes == 1:
        return dtype.text
    return f"Mask<{lanes}>" if dtype.is_bool else f"Vec<{dtype}, {lanes}>"


def splat(text: str, lanes: int) -> str:
    return text if lanes == 1 else f"splat<{lanes}>({text})"


def literal(constant: Const) -> str:
    """An expression of exactly the constant's type."""
    dtype, number = constant.dtype, constant.value
    if dtype.is_bool:
        return "true" if number else "false"
    if dtype.is_integer:
        if number == dtype.lowest and not dtype.is_unsigned:
            return f"{dtype}({number + 1} - 1)"
        return f"{dtype}({number}{'u' * dtype.is_unsigned})"
    if dtype.is_storage_only:
        return f"{dtype}({dtype.encode(number):#x})"
    suffix = "f" if dtype is DType.F32 else ""
    sign = "-" if math.copysign(1, number) < 0 else ""
    if math.isnan(number):
        text = f'__builtin_nan{suffix}("")'
    elif math.isinf(number):
        text = f"__builtin_inf{suffix}()"
    else:
        spellings = (float(f"{abs(number):.{digits}g}") for digits in (6, 7, 8, 9, 17))
        text = repr(next(x for x in spellings if dtype.convert(x) == abs(number))) + suffix
    return f"({sign}{text})" if sign else text


def operation(op: Op, args: Sequence[str], vector: bool) -> str:
    """`op` on operands that are all scalars or all vectors, but for a select's condition."""
    name, source = op.op, op.args[-1].dtype
    if name in _INFIX or (name == "div" and source.is_float):
        text = f"{args[0]} {_INFIX.get(name, '/')} {args[1]}"
        return f"settled({text})" if vector and _is_nested_logic(op) else text
    if name in _COMPARISONS:
        text = f"{args[0]} {_COMPARISONS[name]} {args[1]}"
        return f"mask({text})" if vector else text
    if name == "neg":
        return f"-{args[0]}"
    if name == "not":
        return f"{'!' if source.is_bool and not vector else '~'}{args[0]}"
    if name == "cast":
        return _cast(args[0], source, op.dtype)
    if name == "bitcast":
        return f"bits_as<{op.dtype}>({args[0]})"
    if name in ("min", "max") and isinstance(op.args[1], Const):
        args = args[::-1]  # The first operand's test for NaN then folds away.
    return f"{name}({', '.join(args)})"


def _is_nested_logic(op: Op) -> bool:
    operands = (arg for arg in op.args if isinstance(arg, Op))
    return op.dtype.is_bool and any(arg.op in ("and", "or", "xor") for arg in operands)


def _cast(text: str, source: DType, target: DType) -> str:
    if source is target:
        return text
    if source.is_storage_only or source.is_bool:
        return f"from_{source}{f'<{target}>' * source.is_bool}({text})"
    if target.is_storage_only or target.is_bool:
        return f"to_{target}({text})"
    return f"cast<{target}>({text})"


def scalar_index(index: Index) -> str:
    """An integer expression. In a vector loop, it is the first lane's."""
    terms = [(c, [_scalar_atom(atom) for atom in monomial]) for monomial, c in index.terms]
    return _sum([*terms, *([(index.constant, [])] if index.constant or not terms else [])])


def grouped(index: Index) -> str:
    text = scalar_index(index)
    return text if text.isidentifier() or text.isdigit() else f"({text})"


def _sum(terms: Sequence[tuple[int, Sequence[str]]]) -> str:
    text = ""
    for coefficient, factors in terms:
        scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + " * ".join([*scale, *factors])
    return text


def _scalar_atom(atom: object) -> str:
    if not isinstance(atom, Compound):
        return parameter_name(atom) if isinstance(atom, Size) else str(atom)
    return f"{_function(atom)}<i64>({scalar_index(atom.left)}, {scalar_index(atom.right)})"


def _function(atom: Compound) -> str:
    if atom.op in _DIVISIONS:
        return ("" if nonnegative(atom.left) else "floor_") + _DIVISIONS[atom.op]
    return atom.op


def split_index(index: Index, lanes: Lanes) -> tuple[Index, Index]:
    """The part of an index that all lanes share, and the rest."""
    moving = tuple(term for term in index.terms if lanes.moves(Index((term,), 0)))
    return index - Index(moving, 0), Index(moving, 0)


def vector_index(index: Index, lanes: Lanes) -> str:
    """A vector of `lanes.index_dtype`."""
    dtype = lanes.index_dtype
    shared, moving = split_index(index, lanes)
    if moving == 0:
        return splat(f"{dtype}({scalar_index(shared)})", lanes.count)
    terms = []
    for monomial, coefficient in moving.terms:
        fixed = tuple(atom for atom in monomial if not lanes.moves(atom.index))
        factors = [_vector_atom(atom, lanes) for atom in monomial if atom not in fixed]
        scale = Index(((fixed, abs(coefficient)),), 0) if fixed else Index((), abs(coefficient))
        if scale != 1:
            factors.append(f"{dtype}({scalar_index(scale)})")
        terms.append((1 if coefficient > 0 else -1, factors))
    return _sum([*terms, *([] if shared == 0 else [(1, [f"{dtype}({scalar_index(shared)})"])])])


def _vector_atom(atom: object, lanes: Lanes) -> str:
    dtype = lanes.index_dtype
    if isinstance(atom, Indirect):
        return f"cast<{dtype}>({atom})"
    if not isinstance(atom, Compound):
        return f"(iota<{dtype}, {lanes.count}>() + {dtype}({atom}))"
    right = scalar_index(atom.right) if atom.op in _DIVISIONS else vector_index(atom.right, lanes)
    return f"{_function(atom)}({vector_index(atom.left, lanes)}, {right})"
