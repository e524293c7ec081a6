"""Finding the calls that eager's kernels refuse, whatever the data, and that tracing lets through.

Most are found by asking the kernel itself, on small tensors of the same types and with the same
numbers. What depends on the sizes has a rule, which adds a guard where they are symbolic.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.dispatch import EXPANDED
from polyfuse.core.capture.eager import shape_rules
from polyfuse.core.capture.eager.dry_run import AtenCall, Layout, layouts_in
from polyfuse.core.capture.nodes import aten, is_random
from polyfuse.core.lowering.library import LIBRARY_OPERATORS
from polyfuse.core.lowering.registry import lowering_of
from polyfuse.core.torch_internals.dispatcher import schema_of, without_autocast
from polyfuse.core.torch_internals.fakes import guard_or_false, hint, real_tensors
from polyfuse.core.torch_internals.tensors import tree_leaves, tree_map_only

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, OverflowError)
# Operators whose refusals do not depend on shapes, besides the pointwise and the random ones.
_ANY_SHAPE = """
    _log_softmax _softmax _safe_softmax _to_copy all amax amin aminmax any argmax argmin copy
    count_nonzero cummax cummin cumprod cumsum fill full full_like linalg_vector_norm logcumsumexp
    logsumexp max mean min nansum new_full prod scalar_tensor std std_mean sum tril triu var
    var_mean elu gelu hardshrink hardsigmoid hardswish hardtanh heaviside leaky_relu masked_fill
    softplus softshrink threshold floor_divide rsub mse_loss huber_loss smooth_l1_loss
    binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss zero
""".split()
_MOST_ELEMENTS = 1 << 16
# Operators that refuse some values, so a trial on dummy data says nothing.
_READ_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNASKED = {aten._assert_async, aten.masked_scatter, aten.masked_scatter_, aten.segment_reduce}
_UNASKED |= {aten._padded_dense_to_jagged_forward}


def broken_rule(calls: Sequence[AtenCall]) -> AtenCall | None:
    """The first call whose sizes or overlaps eager refuses."""
    return next((call for call in calls if shape_rules.is_refused(call)), None)


def refused_by_kernel(calls: Sequence[AtenCall], decomposed: Mapping[Any, Any]) -> AtenCall | None:
    """The first call that a real kernel refuses. Those that eager will run anyway are not tried."""
    asked = set()
    for call in (call for call in calls if _is_compiled(call.operator, decomposed)):
        kinds: tuple[type[Exception], ...] = _REFUSALS
        if _takes_any_shape(call.operator):
            given = _with_dummies(call, 2, divides=True)
        elif _is_small(call):
            given = _with_dummies(call, _MOST_ELEMENTS)
        else:  # These sizes may not fit together, so only a refusal of the types counts.
            given, kinds = _with_dummies(call, 8), (NotImplementedError,)
            given = None if _is_ordinary(call) else given
        if given is not None and (key := repr((call.operator, given))) not in asked:
            asked.add(key)
            if isinstance(_raised(call.operator, given), kinds):
                _specialise(call)
                return call
    return None


def _is_compiled(operator: Any, decomposed: Mapping[Any, Any]) -> bool:
    packet = operator.overloadpacket
    if operator.is_view or packet in _UNASKED or _READ_DATA.intersection(operator.tags):
        return False
    if schema_of(operator).is_mutable:
        return torch.Tag.inplace_view not in operator.tags and packet not in LIBRARY_OPERATORS
    if packet in (aten.complex, aten.polar):  # `split_complex` has rules for them.
        return True
    return operator in decomposed or operator in EXPANDED or lowering_of(operator) is not None


def _takes_any_shape(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    is_listed = name.removesuffix("_") in _ANY_SHAPE or name.startswith("_foreach_")
    is_draw = is_random(operator) and not any(word in name for word in ("attention", "multinomial"))
    return is_listed or is_draw or torch.Tag.pointwise in operator.tags


def _is_small(call: AtenCall) -> bool:
    tensors: list[Any] = [x for x in nodes.example_leaves(call.node) if isinstance(x, torch.Tensor)]
    shapes = [[*map(hint, x.shape)] for x in (*tensors, *layouts_in(call.arguments))]
    return all(None not in shape and math.prod(shape) <= _MOST_ELEMENTS for shape in shapes)


def _is_ordinary(call: AtenCall) -> bool:
    """Whether it computes on floats of 16 bits or more, or makes a tensor of only its sizes."""
    first = layouts_in(call.arguments)[:1]
    return all(x.dtype.is_floating_point and x.dtype.itemsize > 1 for x in first)


def _with_dummies(call: AtenCall, most: int, divides: bool = False) -> dict[str, Any] | None:
    """The arguments as plain values, with no extent above `most`. None if they cannot be had."""

    def extents(shape: Sequence[Any]) -> tuple[int, ...]:
        return tuple([most if n is None else min(n, most) for n in map(hint, shape)])

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        if not isinstance(value, Layout):
            return hint(value)
        repeats = [hint(step) == 0 for step in value.strides]
        return _Dummy(value.dtype, value.device, extents(value.shape), repeats, divides)

    others = [value for name, value in call.arguments.items() if name != "size"]
    if any(torch.is_tensor(x) or (x is not None and hint(x) is None) for x in tree_leaves(others)):
        return None
    # What a mask selects is data. And on a GPU, an index into nothing would end the context.
    if any(x.dtype in (torch.bool, torch.uint8) for x in layouts_in(call.arguments.get("indices"))):
        return None
    tensors = layouts_in(call.arguments)
    if any(0 in extents(x.shape) and x.device.type != "cpu" for x in tensors):
        if not divides and any(not x.dtype.is_floating_point for x in tensors[1:]):
            return None
    given = {name: plain(x) for name, x in call.arguments.items()}
    return given | ({"size": extents(given["size"])} if isinstance(given.get("size"), list) else {})


class _Dummy:
    """A tensor of values that every kernel accepts: as a probability, a divisor or an index."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, shape: Any, repeats: Any, divides: bool
    ) -> None:
        self.dtype, self.device, self.shape = dtype, device, shape
        self._stored = [min(n, 1) if same else n for n, same in zip(shape, repeats, strict=True)]
        self._value = 0.5 if dtype.is_floating_point else int(divides)

    def __repr__(self) -> str:
        return repr(vars(self))

    def made(self) -> torch.Tensor:
        stored = torch.full(self._stored, self._value, dtype=self.dtype, device=self.device)
        return stored.expand(self.shape)


def _raised(operator: Any, given: dict[str, Any]) -> Exception | None:
    devices = [x.device if isinstance(x, _Dummy) else x for x in tree_leaves(given)]
    with _leaving_no_trace({x for x in devices if isinstance(x, torch.device)}, operator):
        try:
            real = tree_map_only(_Dummy, _Dummy.made, given)
        except RuntimeError:
            return None
        by_position = [p.name for p in schema_of(operator).arguments if not p.kwarg_only]
        try:
            operator(*[real.pop(name) for name in by_position], **real)
        except _REFUSALS as error:
            return None if "allocate" in str(error) else error
    return None


@contextlib.contextmanager
def _leaving_no_trace(devices: set[torch.device], operator: Any) -> Iterator[None]:
    with real_tensors(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        stack.enter_context(torch.no_grad())
        stack.enter_context(without_autocast())
        if is_random(operator):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            for device in (x for x in devices if x.type not in ("cpu", "meta")):
                owner = torch.get_device_module(device)
                stack.callback(owner.set_rng_state, owner.get_rng_state(device), device)
        yield


def _specialise(call: AtenCall) -> None:
    """Guard on a refused call's sizes and numbers, since others may be accepted and compiled."""
    extents = [n for x in layouts_in(call.arguments) for n in x.shape]
    for number in (*extents, *tree_leaves(dict(call.arguments))):
        if isinstance(number, _SYMBOLIC) and hint(number) is not None:
            guard_or_false(number == hint(number))
