"""Running generated kernels on CPU tensors, in Triton's interpreter."""

from __future__ import annotations

import ast
import ctypes
import ctypes.util
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, TensorHandle

from polyfuse.sdk import Launcher, Source
from polyfuse.targets.cuda.geometry import program_counter

_NUMBERS = {"i32": np.int32, "i64": np.int64, "fp64": np.float64}
# The interpreter patches `triton.language` itself while it runs.
_ONE_AT_A_TIME = threading.Lock()


def load(source: Source) -> Launcher:
    function = getattr(_execute(source.text, source.name, lib=_library()), source.name)
    types, count = source.facts["types"], program_counter(source.facts)
    names = function.__code__.co_varnames[: len(types)]

    def launch(*arguments: Any) -> None:
        values = [_argument(kind, value) for kind, value in zip(types, arguments, strict=True)]
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            GridExecutor(function, names, (count(*arguments),))(*values)

    return launch


def _argument(kind: str, value: float) -> Any:
    dtype = tl.str_to_ty(kind, None)
    data = np.array([value]).astype(_NUMBERS.get(kind, np.uint64))
    return tl.tensor(TensorHandle(data, dtype), dtype)


def _execute(text: str, name: str, **modules: Any) -> SimpleNamespace:
    """The functions of a Triton module, as plain Python that calls the intrinsics below."""
    tree = ast.parse(text)
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    jit = SimpleNamespace(jit=lambda function: function)
    scope = {"triton": jit, "tl": tl, "gpu": _Intrinsics, "libdevice": _Libdevice, **modules}
    scope |= {"range": _range, _as_bools.__name__: _as_bools}
    tree = ast.fix_missing_locations(_ComparisonsGiveBools().visit(tree))
    exec(compile(tree, f"<triton {name}>", "exec"), scope)
    return SimpleNamespace(**scope)


class _ComparisonsGiveBools(ast.NodeTransformer):
    """The interpreter gives a comparison its operands' type, and would broadcast it as that."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        return ast.Call(ast.Name(_as_bools.__name__, ast.Load()), [node], [])


def _as_bools(compared: Any) -> Any:
    if isinstance(compared, tl.tensor):
        compared.handle.dtype = tl.int1
    return compared


def _range(*bounds: Any) -> range:
    """Triton 3.6 cannot make an int of a scalar under NumPy 2.4."""
    return range(*(x if isinstance(x, int) else x.handle.data.item() for x in bounds))


@cache
def _library() -> SimpleNamespace:
    return _execute(Path(__file__).with_name("library.py").read_text(), "library")


def _tile(data: Any, dtype: Any, scalar: bool = False) -> Any:
    handle = TensorHandle(np.ascontiguousarray(data).reshape(-1 if scalar else data.shape), dtype)
    return tl.tensor(handle, dtype if scalar else tl.block_type(dtype, list(data.shape)))


def _elementwise(function: Callable[..., Any], dtype: Any = None) -> Any:
    def call(*tiles: Any) -> Any:
        data = function(*np.broadcast_arrays(*(tile.handle.data for tile in tiles)))
        return _tile(data, dtype or tiles[0].dtype, not any(tile.shape for tile in tiles))

    return staticmethod(call)


def _in_f64(function: Callable[..., torch.Tensor]) -> Any:
    def call(*arrays: Any) -> Any:
        wide = [torch.from_numpy(array.astype(np.float64)) for array in arrays]
        return function(*wide).numpy().astype(arrays[0].dtype)

    return _elementwise(call)


def _fma(a: Any, b: Any, c: Any) -> Any:
    number = np.ctypeslib.as_ctypes_type(a.dtype)
    fused = _libm()["fmaf" if a.dtype == np.float32 else "fma"]
    fused.argtypes, fused.restype = [number] * 3, number
    return np.frompyfunc(fused, 3, 1)(a, b, c).astype(a.dtype)


@cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("m"))


def _to_bf16(x: Any) -> Any:
    return torch.from_numpy(x.copy()).bfloat16().view(torch.uint16).numpy()


def _from_bf16(bits: Any) -> Any:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _float8_conversions(dtype: torch.dtype) -> tuple[Any, Any]:
    def saturate(x: Any) -> Any:
        most = torch.finfo(dtype).max
        return torch.from_numpy(x.copy()).clamp(-most, most).to(dtype).view(torch.uint8).numpy()

    def widen(bits: Any) -> Any:
        return torch.from_numpy(bits.copy()).view(dtype).float().numpy()

    return _elementwise(saturate, tl.uint8), _elementwise(widen, tl.float32)


class _Libdevice:
    exp, log, sin, cos = map(_in_f64, (torch.exp, torch.log, torch.sin, torch.cos))
    expm1, log1p, tanh = map(_in_f64, (torch.expm1, torch.log1p, torch.tanh))
    erf, erfc, rsqrt = map(_in_f64, (torch.erf, torch.erfc, torch.rsqrt))
    atan2, pow = _in_f64(torch.atan2), _in_f64(torch.pow)
    floor, ceil, trunc, rint = map(_elementwise, (np.floor, np.ceil, np.trunc, np.rint))
    sqrt_rn, fmod, copysign = map(_elementwise, [np.sqrt, np.fmod, np.copysign])
    fma = _elementwise(_fma)


def _part(tiles: Sequence[Any], axis: int, run: slice) -> list[Any]:
    return [_tile(t.handle.data[(slice(None),) * axis + (run,)], t.dtype) for t in tiles]


def _joined(join: Callable[..., Any], left: Sequence[Any], right: Sequence[Any]) -> Sequence[Any]:
    results = join(*left, *right)
    return results if isinstance(results, tuple) else [results]


class _Intrinsics:
    """`intrinsics.py` in NumPy. Reductions and scans take whole tiles, unlike Triton's own."""

    divide = divide_for_bf16 = _elementwise(np.divide)
    rough_reciprocal = _elementwise(np.reciprocal)
    rough_exp2 = _elementwise(np.exp2)
    to_bf16 = _elementwise(_to_bf16, tl.bfloat16)
    from_bf16 = _elementwise(_from_bf16, tl.float32)
    round_to_bf16 = _elementwise(lambda x: _from_bf16(_to_bf16(x)))
    saturate_to_f8e4m3, from_f8e4m3 = _float8_conversions(torch.float8_e4m3fn)
    saturate_to_f8e5m2, from_f8e5m2 = _float8_conversions(torch.float8_e5m2)

    @staticmethod
    def dot(a: Any, b: Any, total: Any) -> Any:
        left, right = a.handle.data, b.handle.data
        if b.dtype == tl.int8:
            return _tile(total.handle.data + left.astype(np.int32) @ right, tl.int32)
        if b.dtype == tl.bfloat16:
            left, right = (
                _from_bf16(left if a.dtype == b.dtype else _to_bf16(left)),
                _from_bf16(right),
            )
        else:
            left, right = (x.astype(right.dtype).astype(np.float32) for x in (left, right))
        return _tile(total.handle.data + left @ right, tl.float32)

    @staticmethod
    def fma_halves(*operands: Any) -> Any:
        dtype, is_bf16 = operands[0].dtype, operands[0].dtype == tl.bfloat16
        data = (_from_bf16(x.handle.data) if is_bf16 else x.handle.data for x in operands)
        a, b, c = (x.astype(np.float64) for x in data)
        result = a * b + c
        rounded = _to_bf16(result) if is_bf16 else result.astype(np.float16)
        return _tile(rounded, dtype, not any(x.shape for x in operands))

    @staticmethod
    def field(packed: Any, low: int, mask: int, flip: int, dtype: Any) -> Any:
        bits = ((packed.handle.data.astype(np.int64) >> low) & mask ^ flip).astype(np.uint16)
        return _tile(bits if dtype == tl.bfloat16 else bits.view(np.float16), dtype)

    @staticmethod
    def field_pair(packed: Any, first: int, second: int, *others: Any) -> Any:
        return tuple(_Intrinsics.field(packed, low, *others) for low in (first, second))

    @staticmethod
    def as_loaded(x: Any) -> Any:
        return x

    @staticmethod
    def look_up(table: Any, offset: Any, dtype: Any) -> Any:
        addresses = table.handle.data + offset.handle.data * (dtype.primitive_bitwidth // 8)
        return tl.load(_tile(addresses.astype(np.uint64), tl.pointer_type(dtype)))

    @staticmethod
    def prefetch(pointer: Any) -> None:
        """The host's cache needs no such hint."""

    @staticmethod
    def reduce(state: Any, axis: int, join: Callable[..., Any], keep_dims: bool) -> Any:
        tiles: Sequence[Any] = state if isinstance(state, tuple) else [state]
        while tiles[0].handle.data.shape[axis] > 1:
            halves = [_part(tiles, axis, slice(start, None, 2)) for start in (0, 1)]
            tiles = _joined(join, *halves)
        if not keep_dims:
            tiles = [_tile(t.handle.data.squeeze(axis), t.dtype, len(t.shape) == 1) for t in tiles]
        return tuple(tiles) if isinstance(state, tuple) else tiles[0]

    @staticmethod
    def scan(state: Any, axis: int, join: Callable[..., Any]) -> Any:
        tiles: Sequence[Any] = state if isinstance(state, tuple) else [state]
        length = tiles[0].handle.data.shape[axis]
        for reach in (1 << bit for bit in range(length.bit_length() - 1)):
            earlier = [_tile(np.roll(t.handle.data, reach, axis), t.dtype) for t in tiles]
            heads = _part(tiles, axis, slice(reach))
            joined = [_tile(t.handle.data.copy(), t.dtype) for t in _joined(join, earlier, tiles)]
            for tile, head in zip(joined, heads, strict=True):
                tile.handle.data[(slice(None),) * axis + (slice(reach),)] = head.handle.data
            tiles = joined
        return tuple(tiles) if isinstance(state, tuple) else tiles[0]

    @staticmethod
    def store_any(pointer: Any, value: Any, mask: Any) -> None:
        values, masks = np.broadcast_arrays(value.handle.data, mask.handle.data)
        if masks.any():
            tl.store(pointer, _tile(values[masks][:1], value.dtype, scalar=True))

    @staticmethod
    def wait_for_predecessor() -> None:
        """Launches on the host never overlap."""

    admit_successor = wait_for_predecessor
