"""Operators, their schemas and kernels, and the dispatcher's modes."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import _decomp
from torch._dispatch import python
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

# Dispatch keys, which name the kernels that tracing replaces.
DispatchKey = torch._C.DispatchKey
# The only way to see, or change, the ATen calls that a Python function makes.
DispatchMode = _python_dispatch.TorchDispatchMode
# Suspends the modes, to compute on real tensors during a trace.
without_modes = _python_dispatch._disable_current_modes
# Turns on the Python kernels, which unlike eager's take symbolic sizes.
python_kernels_enabled = python.enable_python_dispatcher
# Torch's own decompositions of some operators, as a table.
stock_decompositions = _decomp.get_decompositions
# Turns autocast off for every device at once.
without_autocast = torch._C._DisableAutocast
# Restores the dispatch keys, since a graph that raises may leave on a mode that it entered.
restoring_dispatch_keys = torch._C._PreserveDispatchKeyGuard
# Whether `torch.profiler` is on. It is cheap enough to ask at each call.
is_profiling = torch.autograd._profiler_enabled


def is_operator(target: Any) -> TypeGuard[torch._ops.OpOverload]:
    """Whether it is one overload of a registered operator, and so has a schema."""
    return isinstance(target, torch._ops.OpOverload)


def higher_order_name(target: Any) -> str | None:
    """The name of an operator that takes graphs or other operators, such as `cond`."""
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def schema_of(target: Any) -> Any:
    """The parameters and results, with what each writes or is a view of. None for a function."""
    return getattr(target, "_schema", None)


def written_parameters(operator: Any) -> dict[int, str]:
    """By position, the names of the parameters that an operator changes in place."""
    parameters = enumerate(schema_of(operator).arguments)
    return {at: p.name for at, p in parameters if p.alias_info and p.alias_info.is_write}


def written_values(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What a call gives for those parameters, with None for one that it leaves out."""
    parameters = written_parameters(operator).items()
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in parameters]


def overload_of(operator: Any) -> Any:
    """The one overload of a `torch.library.custom_op` or of a packet; anything else as it is."""
    if isinstance(operator, torch._ops.OpOverloadPacket) and len(operator.overloads()) == 1:
        return getattr(operator, operator.overloads()[0])
    return getattr(operator, "_opoverload", operator)


def quantized_decomposed_kernels() -> dict[Any, Callable[..., Any]]:
    """Those operators' own kernels, which are Python. They exist once a user has imported them."""
    if (module := sys.modules.get("torch.ao.quantization.fx._decomposed")) is None:
        return {}
    kinds = "tensor", "channel", "token"
    names = [f"{way}_per_{kind}" for way in ("quantize", "dequantize") for kind in kinds]
    return {getattr(torch.ops.quantized_decomposed, x).default: getattr(module, x) for x in names}


def is_composite(operator: Any) -> bool:
    """Whether eager runs it as other operators, which its `decompose` calls."""
    # A subclass is asked for its sizes by operators that the dispatcher does not know. An exception
    # from one of those ends the process.
    return torch._C._dispatch_has_kernel(operator.name()) and bool(operator._can_decompose())


def is_autocast_on() -> bool:
    """Whether autocast is on for any device."""
    return torch._C._is_any_autocast_enabled()


def has_tangents() -> bool:
    """Whether forward-mode differentiation is on. Dynamo does not notice it."""
    return forward_ad._current_level >= 0


def kernel_of(operator: Any, key: DispatchKey) -> Callable[..., Any]:
    """What tracing runs at that key, for a replacement to fall back on."""
    kernel: Callable[..., Any] = operator.py_kernels.get(key, partial(operator._op_dk, key))
    return kernel


@contextlib.contextmanager
def traced_as(operator: Any, kernels: dict[Any, Any]) -> Iterator[None]:
    """Replace some of an operator's Python kernels for a while; None removes one."""

    def install(table: dict[Any, Any]) -> None:
        operator.py_kernels.clear()
        operator.py_kernels.update({key: run for key, run in table.items() if run is not None})
        operator._dispatch_cache.clear()

    usual = dict(operator.py_kernels)
    install(usual | kernels)
    try:
        yield
    finally:
        install(usual)


def library_kernels() -> list[list[str]]:
    """The namespace, the operator and the key of each kernel that `torch.library` has added."""
    return [registration.split("/") for registration in [*torch.library._impls]]


def registered_at(operator: str, key: str) -> str | None:
    """The file and the line of the kernel now in force for an operator such as `aten::sin`."""
    table = torch._C._dispatch_dump(operator)
    place = re.search(rf"^{key}(?:\[alias\])?: registered at (.*)", table, re.MULTILINE)
    return place[1] if place else None
