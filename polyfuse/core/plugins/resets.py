"""Making `torch.compiler.reset()` release the memory that targets keep."""

from __future__ import annotations

from polyfuse.core.target.interface import Target
from polyfuse.core.torch_internals import dynamo_state


def release_at_next_reset(target: Target) -> None:
    """Dynamo is slow to import, so nothing is done unless someone else has imported it."""
    dynamo_state.call_at_next_reset(id(target), target.release_memory)
