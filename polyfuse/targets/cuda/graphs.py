"""`reduce-overhead`: a program's launches recorded as CUDA graphs, and replayed.

A recording fixes every address. An input whose address does not change is read in place, and is
checked on each call; any other is copied in. A recording *lends* its large outputs to the caller,
and is not replayed until they have been dropped; meanwhile another one serves, and the last
hands out copies. Each recording has a memory pool of its own, so none can overwrite another's.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from polyfuse.sdk import ReplayFacts, Runner
from polyfuse.targets.cuda import internals
from polyfuse.targets.cuda.recorder import Recorder, Uncapturable

MOST_SHAPES = 8
_MOST_LENDERS = 2
_MOST_KEPT = 4  # recordings for one shape
_MOST_RECORDINGS = 10  # for one shape, counting those that were dropped
_MOST_ADDRESSES = 2  # an input seen at more than this many is copied from then on
_CHEAP_TO_COPY = 1 << 20
_FEW_COPIES = 2
_USEFUL_ALIGNMENT = 32  # bytes; the most that a kernel or a cuDNN plan is chosen by


def _span(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((n - 1) * stride for n, stride in steps) if tensor.numel() else 0


def _memory_of(tensor: Tensor) -> Tensor:
    """The run of memory that a tensor covers, so that any layout can be copied."""
    return tensor if tensor.is_contiguous() else tensor.as_strided((_span(tensor),), (1,))


def _stand_in(tensor: Tensor, keeps_offset: bool) -> Tensor:
    offset = int(tensor.storage_offset()) if keeps_offset else 0
    memory = tensor.new_empty(offset + _span(tensor))
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _view(base: Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Tensor:
    """It shares the base's version counter, by which autograd sees a write to what it has saved."""
    if dtype is base.dtype:
        return base.detach().as_strided(shape, strides, offset).detach()
    view = base.detach()
    view.data = base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)
    return view


def _bytes_before(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


class _Recording:
    def __init__(
        self,
        run: Runner,
        facts: ReplayFacts,
        recorder: Recorder,
        inputs: Sequence[Any],
        copied: Collection[int],
        lends: bool,
    ) -> None:
        tensors = [at for at, x in enumerate(inputs) if isinstance(x, Tensor) and x.is_cuda]
        self.pinned = [at for at in tensors if at not in copied]
        self._addresses = [inputs[at].data_ptr() for at in self.pinned]
        self._stand_ins = {at: _stand_in(inputs[at], at in facts.varying) for at in copied}
        self._written_back = [at for at in copied if at in facts.mutated]
        given = [self._stand_ins.get(at, x) for at, x in enumerate(inputs)]
        captured = recorder.capture(run, list(given), facts.operators)
        self._graph, self._outputs, self._kept = captured.graph, captured.outputs, captured.kept
        self._sort_outputs(given, facts, lends)

    def _sort_outputs(self, given: Sequence[Any], facts: ReplayFacts, lends: bool) -> None:
        sources = {internals.storage_handle(given[at]): at for at in facts.returned_views}
        same = {id(x): at for at, x in enumerate(given) if isinstance(x, Tensor)}
        self._passed: dict[int, int] = {}
        self._views: dict[int, tuple[int, tuple[Any, ...], int]] = {}
        owned: dict[int, list[int]] = {}
        for at, output in enumerate(self._outputs):
            if not isinstance(output, Tensor):
                continue
            if id(output) in same:
                self._passed[at] = same[id(output)]
            elif not output.is_cuda:
                raise Uncapturable("it returns a tensor that is not on the GPU")
            elif (source := sources.get(internals.storage_handle(output))) is not None:
                distance = _bytes_before(output) - _bytes_before(given[source])
                self._views[at] = source, (output.dtype, output.shape, output.stride()), distance
            else:
                owned.setdefault(internals.storage_handle(output), []).append(at)
        for at in (*self._passed, *self._views):
            self._outputs[at] = None  # Holding these would keep the caller's inputs alive.
        # A loss that outlives its step must not keep all the step's activations on loan.
        small = [
            handle
            for handle, group in owned.items()
            if self._outputs[group[0]].untyped_storage().nbytes() <= _CHEAP_TO_COPY
            and facts.saved_outputs.isdisjoint(group)
        ]
        cheap = small if facts.saved_outputs and len(small) <= _FEW_COPIES else []
        self._cloned = [owned.pop(handle) for handle in (cheap if lends else list(owned))]
        self._lent = [at for group in owned.values() for at in group]
        self._handles = list(owned)
        self._idle_users = list(map(internals.users, self._handles))
        self._homes = [self._outputs[at].data_ptr() for at in self._lent]

    def accepts(self, inputs: Sequence[Any]) -> bool:
        return [inputs[at].data_ptr() for at in self.pinned] == self._addresses

    def is_free(self) -> bool:
        """Whether all that was lent has come back, and was not resized while it was out."""
        if list(map(internals.users, self._handles)) != self._idle_users:
            return False
        return [self._outputs[at].data_ptr() for at in self._lent] == self._homes

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        if self._stand_ins:
            targets = [_memory_of(x) for x in self._stand_ins.values()]
            internals.copy_all(targets, [_memory_of(inputs[at]) for at in self._stand_ins])
        self._graph.replay()
        for at in self._written_back:
            _memory_of(inputs[at].data).copy_(_memory_of(self._stand_ins[at]))
        outputs = list(self._outputs)
        for at in self._lent:
            outputs[at] = outputs[at].detach()
        for group in self._cloned:
            first = outputs[group[0]]
            base = first.new_empty(0).set_(first.untyped_storage().clone())
            for at, x in ((at, outputs[at]) for at in group):
                outputs[at] = _view(base, x.dtype, x.shape, x.stride(), x.storage_offset())
        for at, source in self._passed.items():
            outputs[at] = inputs[source]
        for at, (source, (dtype, shape, strides), distance) in self._views.items():
            base = inputs[source]
            offset = (_bytes_before(base) + distance) // dtype.itemsize
            outputs[at] = _view(base, dtype, shape, strides, offset)
        return outputs


@dataclass
class _Shape:
    """What is known of the calls with one set of sizes."""

    addresses: dict[int, set[int]] = field(default_factory=dict)
    recordings: list[_Recording] = field(default_factory=list)
    warmed: set[Hashable] = field(default_factory=set)
    made: int = 0


class Replayer:
    """Runs a shape's first call as usual, which also warms the libraries up; records the second."""

    def __init__(self, run: Runner, facts: ReplayFacts, recorder: Recorder) -> None:
        self._run, self._facts, self._recorder = run, facts, recorder
        self._shapes: dict[Hashable, _Shape] = {}
        self._keyed: list[int] | None = None
        self._gave_up = False
        self._lock = threading.Lock()
        self._stream_of = internals.stream_getter()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self._gave_up or torch.cuda.is_current_stream_capturing():
            return self._run(inputs)
        with self._lock:
            recording, is_first = None, not self._shapes
            with self._giving_up():
                recording = self._find(inputs)
            if recording is not None:
                outputs = recording.replay(inputs)
                inputs.clear()
                return outputs
        if not is_first or self._gave_up:
            return self._run(inputs)
        # A trial, so that what cannot be recorded is known after one call, as `explain` makes.
        outputs = list(self._run(list(inputs)))
        with self._lock, self._giving_up():
            self._recorder.try_out(self._run, inputs, self._facts.operators)
        inputs.clear()
        return outputs

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except Uncapturable as reason:
            self._gave_up = True
            self._facts.give_up(str(reason))

    def _key(self, inputs: Sequence[Any]) -> Hashable:
        if self._keyed is None:
            on_gpu = {at for at, x in enumerate(inputs) if isinstance(x, Tensor) and x.is_cuda}
            fixed = on_gpu - self._facts.varying
            self._keyed = [at for at in range(len(inputs)) if at not in fixed]
        context = self._stream_of(self._recorder.device.index), torch.is_inference_mode_enabled()
        return context, *[_describe(inputs[at]) for at in self._keyed]

    def _find(self, inputs: Sequence[Any]) -> _Recording | None:
        key = self._key(inputs)
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) == MOST_SHAPES:
                self._facts.give_up(f"only the first {MOST_SHAPES} sets of sizes are recorded")
                return None
            shape = self._shapes[key] = _Shape()
        busy = 0
        for recording in shape.recordings:
            if recording.accepts(inputs):
                if recording.is_free():
                    return recording
                busy += 1
        if shape.made == _MOST_RECORDINGS:
            self._facts.give_up("its inputs keep moving in memory")
            return None
        copied = self._copied(shape, inputs)
        if (conditions := _conditions(inputs)) not in shape.warmed:
            shape.warmed.add(conditions)
            return None
        return self._record(shape, inputs, copied, lends=busy < _MOST_LENDERS)

    def _copied(self, shape: _Shape, inputs: Sequence[Any]) -> set[int]:
        """Note where the inputs are now, and give those that are better copied than pinned."""
        copied = set()
        for at, tensor in enumerate(inputs):
            if isinstance(tensor, Tensor) and tensor.is_cuda:
                seen = shape.addresses.setdefault(at, set())
                seen.add(tensor.data_ptr())
                settled = at in self._facts.stable or at in self._facts.mutated
                if settled or tensor.numel() * tensor.element_size() > _CHEAP_TO_COPY:
                    moves = len(seen) > _MOST_ADDRESSES + (at in self._facts.stable)
                else:
                    moves = len(seen) > 1
                if moves or (not settled and shape.made >= _MOST_RECORDINGS // 2):
                    copied.add(at)
        return copied

    def _record(
        self, shape: _Shape, inputs: Sequence[Any], copied: set[int], lends: bool
    ) -> _Recording:
        shape.recordings = [x for x in shape.recordings if copied.isdisjoint(x.pinned)]
        shape.made += 1
        recording = _Recording(self._run, self._facts, self._recorder, inputs, copied, lends)
        shape.recordings = [*shape.recordings[1 - _MOST_KEPT :], recording]
        return recording


def _conditions(inputs: Sequence[Any]) -> Hashable:
    """What else calls for a warm-up, since neither a library nor the tuner can start in a capture.

    Libraries keep handles and plans for each thread, and misaligned inputs have other kernels.
    """
    addresses = (x.data_ptr() for x in inputs if isinstance(x, Tensor) and x.is_cuda)
    return threading.get_ident(), *(math.gcd(at, _USEFUL_ALIGNMENT) for at in addresses)


def _describe(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        if value is None or isinstance(value, (int, float)):
            return value if isinstance(value, int) else repr(value)
        raise Uncapturable(f"it takes a {type(value).__name__}")
    if value.is_cuda:
        return value.shape, value.stride(), value.storage_offset()
    if value.dim() > 0:
        raise Uncapturable("it takes a tensor that is not on the GPU")
    return repr(value.item())
