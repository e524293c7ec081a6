"""Facts about tensors, and about the containers that hold them, that no public function gives."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, _prims_common
from torch.utils import _pytree

# Counts the writes to a tensor and its views, which shows a write without reading any data.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
# The tensor that autograd knows this one as a view of.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")

# The rules by which eager's kernels lay their results out. They take symbolic sizes too.
suggested_memory_format = _prims_common.suggest_memory_format
contiguous_strides = _prims_common.make_contiguous_strides_for

# Private pytree functions, which alone know the containers that libraries have registered.
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_leaves, tree_is_leaf = _pytree.tree_leaves, _pytree.tree_is_leaf
tree_map_only = _pytree.tree_map_only


def storage_id(tensor: Tensor) -> int:
    """An id that views of one storage share. Fake and empty tensors have no address to use."""
    return int(tensor.untyped_storage()._cdata)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zero tensors, which claim strides and have no memory."""
    return tensor._is_zerotensor()


def is_under_transform(tensor: Tensor) -> bool:
    """Whether `vmap` or `grad` has wrapped it, so that its strides are not its memory's."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def has_sole_use(tensors: list[Tensor], at: int) -> bool:
    """Whether nothing but this entry of the list holds the tensor, or any of its memory."""
    return _holders(tensors, at) == _holders_of_a_new_tensor()


@functools.cache
def _holders_of_a_new_tensor() -> tuple[int, int, int]:
    return _holders([torch.empty(1, device="cpu")], 0)


def _holders(tensors: list[Tensor], at: int) -> tuple[int, int, int]:
    tensor: Any = tensors[at]
    storages = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return sys.getrefcount(tensor), tensor._use_count(), storages
