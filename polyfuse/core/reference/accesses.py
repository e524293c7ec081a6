"""Loads and stores for every point of a box at once."""

from __future__ import annotations

import torch
from torch import Tensor

from polyfuse.core.errors import PolyfuseError
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.kernel import Store
from polyfuse.core.ir.scalar import Load
from polyfuse.core.reference.arithmetic import carrier
from polyfuse.core.reference.boxes import Box

_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}


class WildAccess(PolyfuseError):
    """A kernel touched memory outside a buffer, so whatever made the kernel is wrong."""


def elements_of(buffer: Buffer, tensor: Tensor) -> Tensor:
    """The memory of `buffer`'s root, which is `tensor`, as one run of `buffer`'s elements."""
    storage, size = tensor.untyped_storage(), buffer.dtype.itemsize
    from_storage = buffer.root.offset.static is None
    start = 0 if from_storage else int(tensor.storage_offset()) * tensor.element_size() // size
    length = max(storage.nbytes() // size - start, 0)
    elements = torch.empty(0, dtype=carrier(buffer.dtype), device=tensor.device)
    return elements.set_(storage, start, (length,), (1,))


def load(elements: Tensor, access: Load, box: Box, mask: Tensor | None) -> Tensor:
    """The loaded values, which may be a view of `elements`."""
    _check_range(elements, access, box, mask)
    if mask is not None:
        address = torch.where(mask, box.tensor(access.address), 0)
        if not elements.numel():
            return elements.new_zeros(address.shape)
        return torch.where(mask, elements.take(address), elements.new_zeros(()))
    window = _window(elements, access.address, box)
    return elements.take(box.tensor(access.address)) if window is None else window


def store(elements: Tensor, access: Store, box: Box, value: Tensor, mask: Tensor | None) -> None:
    if mask is not None and not mask.any():
        return
    _check_range(elements, access, box, mask)
    if mask is None and (window := _window(elements, access.address, box)) is not None:
        if access.mode == "set" and window.shape == box.shape:
            window.copy_(value)
            return
    address, value = box.tensor(access.address), value.expand(box.shape)
    if access.mode == "add" and mask is None and address.shape != value.shape:
        value = value.sum_to_size(address.shape)  # A tree is more accurate than a running total.
    address, value = address.expand(value.shape), value.to(elements.dtype)
    if mask is not None:
        address, value = address[mask.expand(box.shape)], value[mask.expand(box.shape)]
    address, value = address.reshape(-1), value.reshape(-1)
    if access.mode in _SCATTER_REDUCTIONS:
        elements.scatter_reduce_(0, address, value, _SCATTER_REDUCTIONS[access.mode])
        return
    if access.mode != "set":
        address, order = address.sort(stable=True)
        is_last = torch.ones_like(address, dtype=torch.bool)
        is_last[:-1] = address[:-1] != address[1:]
        address, value = address[is_last], value[order[is_last]]
    elements[address] = value


def _window(elements: Tensor, address: Index, box: Box) -> Tensor | None:
    """The addressed elements as a view, if strides can describe them."""
    affine = box.affine(address)
    if affine is None or any(stride < 0 for stride in affine.strides):
        return None
    shape = [n if stride else 1 for n, stride in zip(box.shape, affine.strides, strict=True)]
    return elements.as_strided(shape, affine.strides, elements.storage_offset() + affine.first)


def _check_range(elements: Tensor, access: Load | Store, box: Box, mask: Tensor | None) -> None:
    buffer = access.buffer
    limits = {access.address: elements.numel()}
    for index, extent in zip(access.index, buffer.shape, strict=True):
        limit = extent.evaluate(box.sizes)
        limits[index] = min(limit, limits.get(index, limit))
    for index, limit in limits.items():
        if (affine := box.affine(index)) is not None:
            low, high = affine.bounds(box.shape)
            if low >= 0 and high < limit:
                continue
        values = box.tensor(index)
        outside = (values < 0) | (values >= limit)
        outside = outside if mask is None else outside & mask
        if outside.any():
            verb = "load from" if isinstance(access, Load) else "store to"
            first = int(values.expand(outside.shape)[outside][0])
            where = f" (in {access.origin})" if access.origin else ""
            raise WildAccess(
                f"a {verb} {buffer} is out of range: {index} is {first}, "
                f"and the limit is {limit}{where}"
            )
