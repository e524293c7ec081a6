"""Finding out whether a model's values depend on how its arguments lie in memory.

A loaded program copies an argument into the example's layout, which is right only if they do not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polyfuse.core.torch_internals.tensors import version_of

_ASKING = {"is_contiguous", "stride", "dim_order", "as_strided", "as_strided_", "as_strided_copy"}
_VIEWING_OR_COPYING = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}


class StrideWatch(TorchFunctionMode):
    """Watches the model's calls of torch during tracing, for any that depend on strides."""

    def __init__(self) -> None:
        super().__init__()
        self._asked: list[str] = []
        self._maybe_shared: list[tuple[str, Tensor, int]] = []  # each with its version at the time

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **kwargs or {})
        if torch.compiler.is_dynamo_compiling():  # as in a branch of torch.cond
            return result
        name = getattr(function, "__name__", "")
        if name in _ASKING:
            self._asked.append(name)
        elif name in _VIEWING_OR_COPYING or (name == "to" and "memory_format" in (kwargs or ())):
            tensors = [x for x in (*args[:1], result) if isinstance(x, Tensor)]
            self._maybe_shared += [
                (name, x, version_of(x)) for x in tensors if not x.is_inference()
            ]
        return result

    def dependence(self) -> str | None:
        """What the model has done that other strides could change the meaning of."""
        for name, tensor, version in self._maybe_shared:
            if version_of(tensor) != version:
                return f"writes in place after `{name}`, which gives a view or a copy"
        return f"calls `{self._asked[0]}`" if self._asked else None
