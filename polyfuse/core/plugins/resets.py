"""Making `torch.compiler.reset()` release the memory that targets keep."""

from __future__ import annotations

import sys
from types import SimpleNamespace

from polyfuse.core.target.interface import Target


def release_at_next_reset(target: Target) -> None:
    """Dynamo calls `reset` on each of its cached backends, and then forgets them.

    Dynamo is slow to import, so nothing is done unless someone else has imported it.
    """
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", None)
    if backends is not None and id(target) not in backends:
        backends[id(target)] = SimpleNamespace(reset=target.release_memory)
