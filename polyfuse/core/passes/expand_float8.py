"""Rewrite a flat kernel for a target that does not know the 8-bit floats: they become u8s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.combiners import Combiner, State
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Axis, Index
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Scan, Store, operands
from polyfuse.core.ir.scalar import Const, Load, Op, Value, load, reapply
from polyfuse.core.target.expansions import f32_to_float8_bits, float8_bits_to_f32
from polyfuse.core.target.interface import Capabilities


def expand_float8(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """`kernel` itself if there is nothing to do. Otherwise its parameters keep their names."""
    if capabilities.native_float8 or not any(map(_has_float8, kernel.nests)):
        return kernel
    buffers = (*kernel.buffers, *kernel.locals)
    as_bytes = {x: replace(x, dtype=DType.U8) for x in buffers if x.dtype.is_float8}
    nests = [rewrite(x, _Expander, as_bytes) if _has_float8(x) else x for x in kernel.nests]
    return replace(kernel, nests=tuple(nest for nest in nests if nest.body))


def _has_float8(nest: Loop) -> bool:
    statements = list(nest.statements())
    statements += [
        op for s in statements if isinstance(s, (Reduce, Scan)) for op in s.combiner.body
    ]
    return any(value.dtype.is_float8 for s in statements for value in operands(s))


class _Expander(Copier):
    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Axis, Index], as_bytes: Mapping[Buffer, Buffer]
    ) -> None:
        super().__init__(builder, symbols)
        self._as_bytes = as_bytes

    def value(self, old: Value) -> Value:
        known = super().value(old)
        return _constant(known) if isinstance(known, Const) else known

    def op(self, old: Op, args: list[Value]) -> Value:
        return _on_bytes(old, args)

    def combiner(self, old: Combiner) -> Combiner:
        return _combiner_on_bytes(old)

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        return load(self._as_bytes.get(old.buffer, old.buffer), index, mask)

    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        self.builder.store(self._as_bytes.get(old.buffer, old.buffer), index, value, mask, old.mode)


def _constant(old: Const) -> Const:
    return Const(old.dtype.encode(old.value), DType.U8) if old.dtype.is_float8 else old


def _on_bytes(old: Op, args: Sequence[Value]) -> Value:
    source = old.args[0].dtype
    if old.op == "cast" and source.is_float8:
        return float8_bits_to_f32(args[0], source)
    if old.op == "cast" and old.dtype.is_float8:
        return f32_to_float8_bits(args[0], old.dtype)
    if old.op == "bitcast" and old.dtype.is_float8:
        return args[0].bitcast(DType.U8)
    return reapply(old, args)


@cache  # Combiners are compared by identity.
def _combiner_on_bytes(old: Combiner) -> Combiner:
    used = [*old.left, *(arg for op in old.body for arg in op.args)]
    if not any(value.dtype.is_float8 for value in used):
        return old

    def join(left: State, right: State) -> State:
        done: dict[Value, Value] = dict(zip(old.left + old.right, [*left, *right], strict=True))
        done |= {x: _constant(x) for x in (*used, *old.results) if isinstance(x, Const)}
        for op in old.body:
            done[op] = _on_bytes(op, [done[arg] for arg in op.args])
        return [done[result] for result in old.results]

    return Combiner.of(old.name, [_constant(x) for x in old.identity], join)
