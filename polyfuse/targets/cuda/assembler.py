"""Steering Hopper's matrix instruction, `wgmma`, around two faults of NVIDIA's `ptxas`.

Either gives wrong results with no error. This runs in build workers: keep torch out.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton

_OLDEST_SOUND = 12, 9
_NO_WGMMA = "DISABLE_MMA_V3"  # Triton has no knob for this.
_FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{")
_WAIT = re.compile(r"(wgmma\.wait_group\.sync\.aligned) \d+")


def drained(ptx: str) -> str:
    """With no `wgmma` left in flight at a wait, if any takes an operand from registers.

    Otherwise `ptxas` may let the next operand overwrite them (triton-lang/triton#9433).
    """
    return _WAIT.sub(r"\1 0", ptx) if _FROM_REGISTERS.search(ptx) else ptx


def _for_wgmma() -> Any:
    """Triton's default for Hopper, `ptxas` 12.8, can lose the descriptors of shared operands.

    The one that it brings for Blackwell is newer. So may be the default, which Inductor replaces.
    """
    tools = triton.knobs.nvidia
    return tools.ptxas if _version(tools.ptxas) >= _OLDEST_SOUND else tools.ptxas_blackwell


def _version(tool: Any) -> tuple[int, ...]:
    return tuple(map(int, tool.version.split(".")))


def _change_stages(backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
    """Triton also calls this with no arguments, for a cache key."""
    if stages is not None:
        assemble = stages["cubin"]

        def cubin(ptx: str, metadata: Any) -> Any:
            with triton.knobs.nvidia.scope():
                if "wgmma" in ptx:
                    triton.knobs.nvidia.ptxas = _for_wgmma().path
                return assemble(drained(ptx), metadata)

        stages["cubin"] = cubin
    return "", ""


@contextmanager
def guarded(cuda: int | None) -> Iterator[None]:
    """Within this, Triton compiles safely for a driver of that major version of CUDA."""
    is_too_new = cuda is not None and _version(_for_wgmma())[0] > cuda
    is_switched = is_too_new and _NO_WGMMA not in os.environ
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.add_stages_inspection_hook = _change_stages
        if is_switched:
            os.environ[_NO_WGMMA] = "1"
        try:
            yield
        finally:
            if is_switched:
                del os.environ[_NO_WGMMA]
