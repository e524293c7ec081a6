"""Capturing CUDA graphs, so that each owns the memory that it touches.

A graph's temporaries and outputs are in a pool of its own. What remains is cuBLAS's workspaces.
Torch allocates one for each thread and stream on first use, and frees them all whenever anyone
asks. So graphs are captured on streams that nothing else runs on, and those streams' workspaces
are put in a pool that is never released and holds nothing else. Freeing one then only leaves it
for the next capture to find. Graphs that share a workspace are all replayed on one stream.
"""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from polyfuse.sdk import Runner
from polyfuse.targets.cuda import internals, libraries
from polyfuse.targets.cuda.internals import Pool


class Uncapturable(Exception):
    """The text says why."""


@dataclass(frozen=True)
class Captured:
    """`kept` must live as long as the graph does."""

    graph: torch.cuda.CUDAGraph
    outputs: list[Any]
    kept: Sequence[object]


class Recorder:
    """Captures a device's graphs, one at a time. `new_stream` gives a stream's handle."""

    def __init__(self, device: torch.device, new_stream: Callable[[], int]) -> None:
        self.device, self._new_stream = device, new_stream
        self._streams: dict[int, int] = {}  # to capture on, for each one that replays
        self._invalidated: list[torch.cuda.CUDAGraph] = []
        self._lock = threading.Lock()

    def capture(self, run: Runner, inputs: list[Any], operators: Collection[str]) -> Captured:
        """Nothing runs during a capture, so one that fails has changed no tensor."""
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise Uncapturable(f"the {backend} allocator has no pools to keep its memory in")
        caller = torch.cuda.current_stream(self.device)
        with self._lock, _no_collection(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            handle = self._streams.pop(caller.cuda_stream, None) or self._new_stream()
            pool = torch.cuda.graph_pool_handle()
            with _between_calls(caller, torch.cuda.ExternalStream(handle, self.device)):
                result = self._attempt(run, inputs, operators, pool, caller)
            # A library that has kept memory in this graph's pool, such as a workspace that was
            # freed during the capture, would hand it to the next graph on the same stream.
            outputs = [] if isinstance(result, str) else result.outputs
            if _allocated_in(pool) <= {x.untyped_storage().data_ptr() for x in _tensors(outputs)}:
                self._streams[caller.cuda_stream] = handle
        if isinstance(result, str):
            raise Uncapturable(f"recording it failed: {result}")
        return result

    def try_out(self, run: Runner, inputs: list[Any], operators: Collection[str]) -> None:
        """Capture, and keep nothing. Torch's refusal to wait does less harm than the driver's."""

        def refusing_waits(inputs: list[Any]) -> Sequence[Any]:
            torch.rand(1, device=self.device)  # In newer torch, a capture's first draw waits.
            mode = torch.cuda.get_sync_debug_mode()
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
            try:
                return run(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)

        # The mode holds for all threads, and gloo's wait for the GPU during DDP's backward pass.
        self.capture(refusing_waits if libraries.may_wait(operators) else run, inputs, operators)

    def _attempt(
        self,
        run: Runner,
        inputs: list[Any],
        operators: Collection[str],
        pool: Pool,
        caller: torch.cuda.Stream,
    ) -> Captured | str:
        """A failure is given as text, since its traceback would hold on to the pool's memory."""
        try:
            if libraries.may_use_cublas(operators):
                self._allocate_workspaces()
            graph, marker = torch.cuda.CUDAGraph(), torch.empty(1, device=self.device)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = list(run(inputs))
            finally:
                self._end(graph, pool)
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        # `empty_cache` then waits for the last replay before it unmaps a dropped graph's pool.
        # A stream that is not torch's may be gone by then, so it cannot be waited for.
        if not internals.is_external(caller):
            for tensor in (marker, *_tensors(outputs)):
                tensor.record_stream(caller)
        return Captured(graph, outputs, (marker, internals.compiled_triton_kernels()))

    @cached_property
    def _workspaces(self) -> Pool:
        return torch.cuda.graph_pool_handle()

    def _allocate_workspaces(self) -> None:
        """This thread's, for the current stream. A matmul with a bias takes cuBLASLt's."""
        bias, x, out = (
            torch.zeros(shape, dtype=torch.float32, device=self.device)
            for shape in ((8,), (8, 8), (8, 8))
        )
        with internals.allocating_for_good(self.device.index, self._workspaces):
            torch.cuda.current_blas_handle()
            torch.addmm(bias, x, x, out=out)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Pool) -> None:
        """If the driver has invalidated a capture, older torch believes that it goes on."""
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                internals.abandon(self.device.index, pool)
                self._invalidated.append(graph)  # The pinned allocator still has its address.
            # The generator refuses eager code until some capture ends well.
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor) and x.is_cuda and x.layout is torch.strided]


def _allocated_in(pool: Pool) -> set[int]:
    """The addresses of the pool's blocks that are in use."""
    found = set()
    for segment in torch.cuda.memory_snapshot(pool, include_traces=False):
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                found.add(address)
            address += block["size"]
    return found


@contextmanager
def _between_calls(caller: torch.cuda.Stream, stream: torch.cuda.Stream) -> Iterator[None]:
    """A capture starts by zeroing the generator's offset, which the caller's replays also use."""
    stream.wait_stream(caller)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        caller.wait_stream(stream)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph during a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
