"""Tracing a function to a pure ATen graph that autograd differentiates as it did the function.

No operator is decomposed, so each keeps its own derivatives. `detach` stands exactly where autograd
did not connect a value to its use.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.aot.dispatch import keeping_operators_whole
from polyfuse.core.capture.eager.dry_run import REGIONS
from polyfuse.core.capture.nodes import aten, example, storage_of
from polyfuse.core.runtime.operators import conform
from polyfuse.core.torch_internals import autograd, dispatcher, fakes
from polyfuse.core.torch_internals.dispatcher import DispatchMode, higher_order_name, written_values
from polyfuse.core.torch_internals.tensors import tree_leaves, tree_map_only

_REGION_WRITES = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}


@dataclass(frozen=True)
class Operand:
    """All that tracing knows of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(x: Tensor) -> Operand:
        return Operand(tuple(x.shape), x.stride(), x.dtype, x.device, x.requires_grad)

    def made(self, tracked: bool = True) -> Tensor:
        empty = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return empty.requires_grad_(tracked and self.requires_grad)

    def laid_out(self, x: Tensor) -> Tensor:
        """The tensor, or a copy with these strides. No guard sees a saved tensor, or a clone."""
        if x.stride() == self.strides and x.dtype is self.dtype and x.shape == self.shape:
            return x
        return conform(x, self.shape, self.strides, self.dtype, 1, "unpacking a saved tensor")


@dataclass(frozen=True)
class Trace:
    """`obstacle` is what the function used, if anything, that the graph has no derivatives of."""

    module: GraphModule
    requires_grad: list[bool]
    obstacle: str | None


class Inliner(Interpreter):
    """Runs a graph, with its checkpointed and nested regions as plain calls."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if (name := higher_order_name(target)) in REGIONS:
            return Inliner(args[0]).run(*args[REGIONS[name] :])
        if target is aten.copy.default:  # Only the form that writes has a derivative.
            return torch.empty_like(args[0]).copy_(args[1])
        if target in _REGION_WRITES and args[0].is_complex():  # Likewise for complex numbers.
            whole = args[0].clone()
            _REGION_WRITES[target](whole, *args[2:], **kwargs).copy_(args[1])
            return whole
        return target(*args, **kwargs)


@contextlib.contextmanager
def tracing() -> Iterator[fakes.FakeMode]:
    """Fake tensors, apart from any trace or backward pass that is under way."""
    with (
        keeping_operators_whole(),
        fakes.fresh_mode() as mode,
        autograd.without_saved_tensor_hooks(),
        torch.autograd.set_multithreading_enabled(False),
        dispatcher.python_kernels_enabled(),
        torch.fx.traceback.preserve_node_meta(),
    ):
        yield mode


def traced(function: Callable[..., Sequence[Tensor]], operands: Sequence[Operand]) -> Trace:
    """The function must not write to its operands."""
    connections, outputs = _Connections(), list[Tensor]()

    def connected(*given: Tensor) -> list[Tensor]:
        with connections:
            outputs.extend(function(*given))
        return [x if x.requires_grad else x.detach() for x in outputs]

    with tracing(), torch.enable_grad():
        module = autograd.make_fx(connected)(*[x.made() for x in operands])
        if any(map(nodes.written_arguments, module.graph.nodes)):
            with dispatcher.without_autocast():
                pure = torch.func.functionalize(Inliner(module).run)
                module = autograd.make_fx(lambda *given: pure(*given))(
                    *[x.made(tracked=False) for x in operands]
                )
    for node in module.graph.nodes:  # The next trace names its own data-dependent sizes.
        node.meta.pop("unbacked_bindings", None)
    remove_dead(module)
    obstacle = connections.obstacle or _custom_function(outputs)
    return Trace(module, [x.requires_grad for x in outputs], obstacle)


def remove_dead(module: GraphModule) -> None:
    """Each part of a result that has several keeps a node, since a gradient may need it."""
    graph = module.graph
    graph.eliminate_dead_code(is_impure_node=lambda node: node.is_impure(impure_random=False))
    for node in list(graph.nodes):
        if node.op == "call_function" and isinstance(parts := example(node), (list, tuple)):
            for n in sorted(set(range(len(parts))) - {user.args[1] for user in node.users}):
                with graph.inserting_after(node):
                    part = graph.call_function(operator.getitem, (node, n))
                part.meta = node.meta | {"val": parts[n]}
    module.recompile()


def is_tensor(node: Node) -> bool:
    return isinstance(example(node), Tensor)


class _Connections(DispatchMode):
    """Puts a `detach` before each use of a tensor that is detached, or is under `no_grad`.

    Autograd detaches what it saves, and runs custom operators under `no_grad`, and connects both
    afterwards. So for those `loose` results, only the next use shows what was meant.
    """

    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._loose: dict[int, Tensor] = {}
        self._views: dict[int, Tensor] = {}
        self._tracked: dict[int | None, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_recorded, is_aten = torch.is_grad_enabled(), func.namespace == "aten"
        if func is torch.ops.prim.device.default:
            return func(*args)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        self._tracked.update({storage_of(x): x for x in tensors if x.requires_grad})
        written = [x for x in tree_leaves(written_values(func, args, kwargs)) if x is not None]
        if is_aten and not is_recorded and len(written) == 1 and self._is_whole(*written):
            return _straight_through(lambda: func(*args, **kwargs), *written)
        if any(map(self._is_unrecorded, written)):
            self.obstacle = f"{func}, a write that autograd does not record"

        def cut(x: Tensor) -> Any:
            is_cut = id(x) in self._loose and not x.requires_grad
            is_cut = is_cut or (x.requires_grad and not is_recorded and is_aten)
            return aten.detach.default(x) if is_cut and not any(x is y for y in written) else x

        args, kwargs = tree_map_only(Tensor, cut, (args, kwargs))
        is_detach = func is aten.detach.default
        results = (aten.alias.default if is_detach else func)(*args, **kwargs)
        if is_detach or not (is_recorded or is_aten):
            made = [x for x in tree_leaves(results) if isinstance(x, Tensor)]
            self._loose.update({id(x): x for x in made})
            self._tracked.update({storage_of(x): x for x in made if not is_detach})
        if func.is_view:
            self._views.update({id(x): x for x in tree_leaves(results)})
        return results

    def _is_whole(self, x: Tensor) -> bool:
        return x.requires_grad and x.is_floating_point() and id(x) not in self._views

    def _is_unrecorded(self, x: Tensor) -> bool:
        return storage_of(x) in self._tracked and not (x.requires_grad and torch.is_grad_enabled())


def _straight_through(write: Callable[[], Any], x: Tensor) -> Tensor:
    """A write under `no_grad` changes a value and not its gradient, as in `cosine_similarity`."""
    zero = (aten.detach.default(x) - x).nan_to_num(0)
    write()
    return x.copy_(aten.detach.default(x) - zero)


def _custom_function(outputs: Sequence[Tensor]) -> str | None:
    """Its calls are in the graph, but its own backward is not. A custom operator's is."""
    for node in autograd.reachable([x.grad_fn for x in outputs]):
        if autograd.is_custom_function(node):
            return "a custom autograd function"
    return None
