"""Compiles a function for the target, and judges it against eager PyTorch."""

from __future__ import annotations

import copy
import linecache
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polyfuse.core.capture.backend import Backend
from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.runtime.faults import synchronize
from polyfuse_conformance.bench import Bench, Wrong
from polyfuse_conformance.torch_private import lean_tracing, tree_leaves, tree_map

Function = Callable[..., Any]
Observed = dict[str, list[Any]]

_RELATIVE_ERROR = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3}
_RELATIVE_ERROR |= {torch.bfloat16: 1.6e-2, torch.complex64: 2e-5, torch.complex128: 1e-9}
# A result that is not close to eager's may have this many times eager's error against float64.
_TIMES_EAGERS_ERROR = 3


def defined(source: str, **names: Any) -> Function:
    """The function `program` that this source defines. Dynamo sees a new function each time."""
    namespace = {"torch": torch, **names}
    # Torch 2.11 runs all functions that have no source file through one frame, and its one cache.
    file = f"<program {zlib.crc32(source.encode()):x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    function: Function = namespace["program"]
    return function


@dataclass
class Trial:
    """One function, which is compiled once and compared with eager for each call."""

    bench: Bench
    function: Function
    grad: bool = False
    dynamic: bool | None = False
    exact: bool = False
    signed_zeros: bool = False
    # False for results that are random or uninitialised: only their layout is compared.
    values: bool = True
    # For a function with a code object of its own, whose traces can live beside other trials'.
    postponed: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    programs: list[CompiledProgram] = field(default_factory=list)

    def __post_init__(self) -> None:
        options = replace(self.bench.options, **self.options)
        if self.postponed:
            options = replace(options, target=self.bench.postponed.name)
        else:
            torch.compiler.reset()
        backend = Backend(options, self.bench.device, lambda made, _: self.programs.append(made))
        self.compiled = self._compiled_by(backend)

    def check(self, *inputs: Any) -> None:
        """Raise unless values, types, strides, aliases and mutations are eager's."""
        if self.bench.capabilities.dtypes != frozenset(DType):
            with _DTypesSeen() as seen:
                self.observe(self.function, inputs)
            self.bench.require(seen.dtypes)
        # Compiled code runs first, so that it cannot find the answer in memory that eager freed.
        got = self.observe(self.compiled, inputs)
        synchronize()
        want = self.observe(self.function, inputs)
        truth = cache(lambda: self._in_float64(inputs))
        if problem := next(self._differences(got, want, truth), None):
            raise Wrong(problem)
        if not self.programs:
            raise Wrong("no graph was captured")

    def attempt(self, *inputs: Any) -> None:
        self.observe(self.compiled, inputs)

    def traces(self, *inputs: Any) -> bool:
        """Whether torch itself can capture the function."""
        try:
            self.observe(self._compiled_by("aot_eager"), inputs)
        except Exception:
            return False
        return True

    def observe(self, function: Function, inputs: Sequence[Any]) -> Observed:
        arguments = copied(inputs)
        with lean_tracing():
            outputs = tree_leaves(function(*arguments))
        given = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
        observed: Observed = {"output": outputs, "input": given, "gradient": []}
        roots = [x for x in outputs if isinstance(x, Tensor) and x.requires_grad]
        if self.grad and roots:
            generator = torch.Generator().manual_seed(1)
            seeds = [torch.randn(x.shape, generator=generator).to(x) for x in roots]
            leaves = [x for x in given if x.requires_grad]
            found = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
            observed["gradient"] = list(found)
        return observed

    def _compiled_by(self, backend: Any) -> Function:
        return torch.compile(self.function, backend=backend, dynamic=self.dynamic, fullgraph=True)

    def _in_float64(self, inputs: Sequence[Any]) -> Observed:
        def widened(x: Any) -> Any:
            if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()):
                wide = x.detach().to(torch.complex128 if x.is_complex() else torch.float64)
                return wide.requires_grad_(x.requires_grad)
            return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

        try:
            return self.observe(self.function, tree_map(widened, inputs))
        except Exception:
            return {}

    def _differences(
        self, got: Observed, want: Observed, truth: Callable[[], Observed]
    ) -> Iterator[str]:
        for role, wanted in want.items():
            if len(got[role]) != len(wanted):
                yield f"there are {len(got[role])} {role}s, and should be {len(wanted)}"
                continue
            for n, (ours, theirs) in enumerate(zip(got[role], wanted, strict=True)):
                facts = _facts(ours, got, role), _facts(theirs, want, role)
                if facts[0] != facts[1]:
                    yield f"{role} {n} is {facts[0]}, and should be {facts[1]}"
                elif isinstance(theirs, Tensor) and self.values:
                    ours, theirs = _plain(ours), _plain(theirs)
                    wrong = ~self._agrees(ours, theirs)
                    if wrong.any() and not self.exact and len(truth().get(role, ())) > n:
                        wrong &= ~_as_accurate(ours, theirs, _plain(truth()[role][n]))
                    if wrong.any():
                        yield (
                            f"{int(wrong.sum())} of {wrong.numel()} values of {role} {n} differ;"
                            f" at {wrong.nonzero()[0].tolist()} it is {ours[wrong][0].item()},"
                            f" and should be {theirs[wrong][0].item()}"
                        )

    def _agrees(self, got: Tensor, want: Tensor) -> Tensor:
        if want.is_floating_point() and want.itemsize == 1:  # These must be the same numbers.
            return (got.view(torch.uint8) == want.view(torch.uint8)) | (got.isnan() & want.isnan())
        if want.dtype not in _RELATIVE_ERROR:
            return got == want
        same = got == want
        if not self.exact:
            same |= (got - want).abs() <= _allowance(want, want.dtype)
        if self.signed_zeros:
            same &= got.signbit() == want.signbit()
        return same | (got.isnan() & want.isnan())


class _DTypesSeen(TorchFunctionMode):
    """Notes the type of every tensor that a function makes."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[DType | None] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.dtypes.update(DType.of(x.dtype) for x in tree_leaves(result) if isinstance(x, Tensor))
        return result


def _plain(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
    return dense.to(torch.complex64) if dense.dtype is torch.complex32 else dense


def _allowance(want: Tensor, dtype: torch.dtype) -> Tensor:
    """The error allowed: relative to each value, or for a small one to the typical value."""
    size = want.abs().double().nan_to_num(0, 0, 0)
    typical = max(float(size.median()), 0.1) if size.numel() else 0
    return _RELATIVE_ERROR[dtype] * (size + typical)


def _as_accurate(got: Tensor, eager: Tensor, truth: Tensor) -> Tensor:
    if eager.dtype not in _RELATIVE_ERROR or truth.shape != eager.shape:
        return torch.zeros(eager.shape, dtype=torch.bool)
    scale = _allowance(truth, eager.dtype)
    eagers_worst = ((eager - truth).abs() / scale).nan_to_num(0, 0, 0).max()
    close = (got - truth).abs() <= scale * (1 + _TIMES_EAGERS_ERROR * eagers_worst)
    return close | (got == truth.to(got.dtype))


def _facts(value: Any, observed: Observed, role: str) -> Any:
    """A result's metadata: everything but its values."""
    if not isinstance(value, Tensor):
        return repr(value)
    facts: dict[str, Any] = {"dtype": value.dtype, "shape": list(value.shape), "on": value.device}
    if role != "gradient" and value.numel() and value.layout is torch.strided:
        facts["strides"] = [s for n, s in zip(value.shape, value.stride(), strict=True) if n > 1]
        inputs = enumerate(observed["input"])
        facts["aliases"] = [n for n, x in inputs if _memory(x) == _memory(value)]
    return facts


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else None


def copied(inputs: Sequence[Any], device: torch.device | str | None = None) -> Any:
    """The inputs in new memory, with the same strides, offsets and overlaps."""
    bases: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def duplicate(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.layout is not torch.strided:
            return x.detach().clone().requires_grad_(x.requires_grad)
        if x.is_conj() or x.is_neg() or not x.numel():
            return copy.deepcopy(x.detach()).requires_grad_(x.requires_grad)
        if (key := (_memory(x), x.dtype)) not in bases:
            bases[key] = x.new_empty(0).set_(x.untyped_storage()).to(device, copy=True)
        view = bases[key].as_strided(x.shape, x.stride(), x.storage_offset())
        return view.detach().requires_grad_() if x.requires_grad else view

    return tree_map(duplicate, inputs)
