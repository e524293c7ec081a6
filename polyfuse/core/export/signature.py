"""What an exported program takes, and the check that a call's arguments fit it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from polyfuse.core.errors import TargetError
from polyfuse.core.export import structure

# In a condition, dimension `d` of tensor argument `t` is spelt `shapes[t][d]`.
_EXTENT = re.compile(r"shapes\[(\d+)\]\[(\d+)\]")
_AT_MOST = re.compile(r"^(.+) == min\((\d+), \1\)$")  # What slicing a table leaves.

Shapes = Sequence[Sequence[int]]


def _is_dense(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    return tensor.permute(tuple(order)).is_contiguous()


def laid_out(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor, or a copy, dense in memory with its dimensions in `order` from the slowest."""
    if _is_dense(tensor, order) and not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    copy = torch.empty_permuted(tensor.shape, [*order], dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)


class Signature:
    """`facts` are made by `saving.save`."""

    def __init__(self, facts: Mapping[str, Any], device: torch.device) -> None:
        self._positional: list[str] = facts["positional"]
        self._arguments: dict[str, structure.Node] = facts["arguments"]
        self._tensors: list[dict[str, Any]] = facts["tensors"]
        self._conditions: list[str] = facts["conditions"]
        self._stride_dependence: str | None = facts.get("stride_dependence")
        self._dtypes = [getattr(torch, tensor["dtype"]) for tensor in self._tensors]
        self._devices = [torch.device(tensor["device"] or device) for tensor in self._tensors]
        self.written = [number for number, tensor in enumerate(self._tensors) if tensor["written"]]

    def __str__(self) -> str:
        return ", ".join(f"{t['name']}: {t['dtype']}{_shape(t['shape'])}" for t in self._tensors)

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The tensors among the arguments, if all fits but perhaps their shapes and memory."""
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self._arguments.keys():
            got = [*(self._positional + ["another"] * len(args))[: len(args)], *kwargs]
            raise TypeError(
                f"the exported program takes ({self._parameters()}), "
                f"but was given ({', '.join(got)})"
            )
        found: list[Any] = [None] * len(self._tensors)
        for name, node in self._arguments.items():
            structure.match(name, node, given[name], found)
        for number, tensor in enumerate(found):
            self._check_kind(number, tensor)
        return found

    def check_memory(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._stride_dependence:
            for number, tensor in enumerate(tensors):
                self._check_strides(number, tensor)
        for number in self.written:
            self._check_apart(number, tensors)

    def has_fixed_sizes(self, shapes: Shapes) -> bool:
        return admits([tensor["shape"] for tensor in self._tensors], (), shapes)

    def misfit(self, shapes: Shapes) -> str | None:
        """Why the program does not take tensors of these shapes, if it does not."""
        names = [tensor["name"] for tensor in self._tensors]
        for facts, shape in zip(self._tensors, shapes, strict=True):
            if not admits([facts["shape"]], (), [shape]):
                wanted = _shape(facts["shape"])
                return f"the argument {facts['name']} must have the shape {wanted}, not {[*shape]}"
        for condition in self._conditions:
            if not _holds(condition, shapes):
                named = dict.fromkeys(int(number) for number, _ in _EXTENT.findall(condition))
                given = " and ".join(f"{names[n]} has the shape {[*shapes[n]]}" for n in named)
                return f"the argument {given}, but the export needs {in_words(condition, names)}"
        return None

    def laid_out(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(tensors, self._tensors, strict=True)
        return [laid_out(tensor, facts["order"]) for tensor, facts in pairs]

    def _parameters(self) -> str:
        """The signature's text. Parameters after one that the example left out are keyword-only."""
        leading = list(itertools.takewhile(self._arguments.__contains__, self._positional))
        named = [name for name in self._arguments if name not in leading]
        return ", ".join([*leading, "*", *named] if named else leading)

    def _check_strides(self, number: int, tensor: torch.Tensor) -> None:
        name, order = self._tensors[number]["name"], self._tensors[number]["order"]
        if not _is_dense(tensor, order):
            layout = "contiguous" if order == sorted(order) else f"dense in the order {order}"
            raise ValueError(
                f"the argument {name} has the strides {list(tensor.stride())}, but must be "
                f"{layout}, because the model {self._stride_dependence}"
            )

    def _check_kind(self, number: int, tensor: torch.Tensor) -> None:
        name, dtype = self._tensors[number]["name"], self._dtypes[number]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(f"the argument {name} must be a plain tensor, not {type(tensor)}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(f"the argument {name} must be a dense tensor")
        if tensor.dtype is not dtype:
            raise TypeError(f"the argument {name} must be {dtype}, not {tensor.dtype}")
        if tensor.device != (device := self._devices[number]):
            raise TargetError(
                f"the argument {name} is on {tensor.device}, but must be on {device}; "
                f"move it with .to({str(device)!r})"
            )

    def _check_apart(self, written: int, tensors: Sequence[torch.Tensor]) -> None:
        memory = tensors[written].untyped_storage().data_ptr()
        for number, tensor in enumerate(tensors):
            if number != written and memory and tensor.untyped_storage().data_ptr() == memory:
                first, second = (self._tensors[n]["name"] for n in (written, number))
                raise ValueError(
                    f"the argument {first} is written to, so it must share no memory with {second}"
                )


def admits(
    wanted: Sequence[Sequence[int | None]], conditions: Sequence[str], shapes: Shapes
) -> bool:
    """Whether the shapes have the wanted extents, where None is any, and meet the conditions."""
    for extents, shape in zip(wanted, shapes, strict=True):
        pairs = zip(extents, shape, strict=False)
        if len(extents) != len(shape) or any(want not in (None, got) for want, got in pairs):
            return False
    return all(_holds(condition, shapes) for condition in conditions)


def in_words(condition: str, names: Sequence[str]) -> str:
    """A condition as a user would write it, with the arguments' names."""
    need = _EXTENT.sub(lambda m: f"{names[int(m[1])]}.shape[{m[2]}]", condition)
    return _AT_MOST.sub(r"\1 <= \2", need)


def _holds(condition: str, shapes: Shapes) -> bool:
    try:
        return bool(eval(condition, {"shapes": shapes, "math": math, "torch": torch}))
    except ZeroDivisionError:
        return False


def _shape(extents: Sequence[int | None]) -> str:
    return f"[{', '.join('any' if extent is None else str(extent) for extent in extents)}]"
