"""The private names that only warm starts need. If this fails to import, only they are lost.

AOTAutograd can already describe its run-time wrappers, for Inductor's cache. It is made to do so
here, for Polyfuse's.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks
from torch.fx import Node
from torch.fx.experimental import _config as shape_config

Function = Callable[..., Any]

_CACHE: Any = autograd_cache.AOTAutogradCache
_SETTINGS = {
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    "bundled_autograd_cache": False,
    # AOTAutograd describes a training graph when the backward compiler returns, so that is not
    # lazy.
    "force_non_lazy_backward_lowering": True,
}


def input_facts(placeholder: Node, value: torch.Tensor) -> tuple[Any, ...]:
    """An input's private properties that AOTAutograd depends on, for a cache key."""
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return value._is_view(), static, torch._C._dispatch_keys(value)


def global_state() -> Any:
    """Grad mode, autocast, the default dtype, determinism, the number of threads and more."""
    return torch._C._dynamo.guards.GlobalStateGuard().__getstate__()


def settings() -> list[dict[str, Any]]:
    """All that users can configure of tracing after Dynamo, for a key."""
    return [c.get_config_copy() for c in (autograd_config, shape_config, torch.compiler.config)]


def active_extension() -> str | None:
    """An active mode or hook that changes tracing and cannot be put in a cache key, if any."""
    extensions = {
        "hooks on saved tensors": top_saved_tensors_hooks() is not None,
        "a functorch transform": torch._C._functorch.peek_interpreter_stack() is not None,
        "a torch function mode": torch._C._len_torch_function_stack(),
        "compiled autograd": compiled_autograd.compiled_autograd_enabled,
    }
    return next((name for name, is_active in extensions.items() if is_active), None)


class Sizes:
    """The symbolic sizes among a graph's inputs, in the order that saved guards name them."""

    def __init__(self, examples: list[Any]) -> None:
        self._sizes = _CACHE._filter_backed_symints(examples)
        self._shapes = _CACHE._get_shape_env()

    def meet(self, guards: str | None) -> bool:
        """Whether the example inputs' sizes meet the saved guards. No guard is added."""
        return self._evaluate(guards, [size.node.hint for size in self._sizes])

    def assume(self, guards: str | None) -> bool:
        """As `meet`, and Dynamo then guards the outcome."""
        return self._evaluate(guards, self._sizes)

    def _evaluate(self, guards: str | None, sizes: Sequence[Any]) -> bool:
        return not guards or self._shapes.evaluate_guards_expression(guards, sizes)


class Wrappers:
    """AOTAutograd's description of all that it does around the compiled graphs."""

    def __init__(self, entry: Any) -> None:
        self._entry = entry

    @property
    def has_backward(self) -> bool:
        return self._entry.compiled_bw is not None

    @property
    def reshapes_an_input(self) -> bool:
        return any(facts.mutates_metadata for facts in self._entry.runtime_metadata.input_info)

    @property
    def size_guards(self) -> str | None:
        guards: str | None = self._entry.guards_expr
        return guards

    def pickled(self) -> bytes:
        """The description as a pickle, without the guards and the graphs' long texts."""
        entry = copy.copy(self._entry)
        entry.guards_expr = entry.aot_joint_graph_str = None
        entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
        return pickle.dumps(entry)

    def around(self, forward: Function, backward: Function | None = None) -> Function:
        """The graphs inside their wrappers, as a function that takes one list of inputs."""
        entry = self._entry
        entry.compiled_fw = _Ready(forward)
        if backward is not None:
            facts, run = entry.compiled_bw, torch._dynamo.disable(backward)
            entry.compiled_bw = _Ready(
                run, facts.backward_state_indices, facts.num_symints_saved_for_bw_
            )
        wrapped: Function = entry.wrap_post_compile([], entry.sanitized_aot_config, {})
        return wrapped


@contextlib.contextmanager
def describing(
    key: str, receive: Callable[[Wrappers], None]
) -> Iterator[Callable[[Function], Function]]:
    """AOTAutograd finds nothing in its own cache, and gives `receive` what it would save there.

    It does that only for a forward compiler that has passed through the function given here.
    """
    usual_save = _CACHE.save

    def save(given: str, entry: Any, *args: Any, **kwargs: Any) -> None:
        if given == key:
            receive(Wrappers(entry))
        else:  # Another thread may be compiling a backward graph with Inductor.
            usual_save(given, entry, *args, **kwargs)

    with (
        autograd_config.patch(_SETTINGS),
        _replaced(autograd_cache, "autograd_cache_key", lambda *_, **__: (key, [])),
        _replaced(_CACHE, "_lookup", lambda *_, **__: None),
        _replaced(_CACHE, "save", save),
    ):
        yield lambda compiler: SerializableAOTDispatchCompiler(object, compiler)  # type: ignore[type-var]


def mark_cached(run: Any, key: str) -> None:
    """Mark a function as cached, because AOTAutograd describes only such functions."""
    run._fx_graph_cache_key = key


def unpickled(content: bytes) -> Wrappers:
    return Wrappers(pickle.loads(content))


@dataclasses.dataclass(frozen=True)
class _Ready:
    """What AOTAutograd takes for a compiled graph that waits to be loaded."""

    run: Function
    backward_state_indices: Sequence[int] = ()
    num_symints_saved_for_bw_: int = 0

    def load(self, inputs: Any) -> Function:
        return self.run

    def post_compile(self, run: Function, settings: Any) -> Function:
        return run


@contextlib.contextmanager
def _replaced(owner: Any, name: str, function: Function) -> Iterator[None]:
    usual = vars(owner)[name]
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, usual)
