"""Making `torch.compiler.reset()` release the memory that targets keep."""

from __future__ import annotations

from polyfuse.core.target.interface import Target
from polyfuse.core.torch_internals import dynamo_state


def release_at_next_reset(target: Target) -> None:
    """Register the release with Dynamo only if that is imported already, as importing is slow."""
    dynamo_state.call_at_next_reset(id(target), target.release_memory)
