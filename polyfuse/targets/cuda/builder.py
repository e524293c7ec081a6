"""Compiling Triton source to machine code. This runs in build workers: keep torch out."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from polyfuse.targets.cuda import assembler
from polyfuse.targets.cuda.gpus import shared_bytes

_HOPPER = 90
_OPTIONS = {
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "sanitize_overflow": False,
    "debug": False,
}


def compile_kernel(name: str, text: str, facts: Mapping[str, Any], capability: int) -> list[Any]:
    """Triton's compiled kernel for each variant: the one for round sizes, if any, comes last."""
    path = Path("kernel.py").absolute()
    path.write_text(text)
    spec = importlib.util.spec_from_file_location("kernel", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, name)

    types = facts["types"]
    signature = dict(zip(function.arg_names, types, strict=True))
    aligned = list(enumerate(facts["alignments"]))
    variants = [aligned, aligned + facts["round_sizes"]] if facts["round_sizes"] else [aligned]
    compiled = []
    with triton.knobs.cache.scope(), triton.knobs.compilation.scope(), triton.knobs.nvidia.scope():
        # Polyfuse has its own cache, and the file that line numbers would point to is temporary.
        triton.knobs.cache.dir = str(path.with_name("triton"))
        triton.knobs.compilation.disable_line_info = True
        triton.knobs.nvidia.disable_ptxas_opt = bool(facts.get("plain"))
        for promises in variants:
            attributes = {(at,): [["tt.divisibility", factor]] for at, factor in promises}
            source = ASTSource(function, signature, attrs=attributes)
            compiled.append(_compile_to_fit(source, facts, capability))
    return compiled


def _compile_to_fit(source: ASTSource, facts: Mapping[str, Any], capability: int) -> Any:
    """Schedules can only estimate Triton's shared memory. A shallower pipeline needs less."""
    limit = shared_bytes(capability)
    for pipeline_depth in range(facts["stages"], 0, -1):
        options = {**_OPTIONS, "num_warps": facts["warps"], "num_stages": pipeline_depth}
        with assembler.guarded(facts.get("cuda") if capability == _HOPPER else None):
            kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        if (needed := kernel.metadata.shared) <= limit:
            return kernel
    raise MemoryError(f"it needs {needed} bytes of shared memory, and sm_{capability} has {limit}")


def wake() -> None:
    """Calling this has a worker start, and import Triton."""


def build(name: str, text: str, facts: Mapping[str, Any], capabilities: Sequence[int]) -> bytes:
    """An artifact: a line of JSON that lists the cubins, then the cubins."""
    triton.knobs.runtime.interpret = False
    # Triton's cache is thrown away, so its key need not hash all of Triton, which takes a second.
    triton.runtime.cache.triton_key = lambda: ""
    listing, cubins = [], []
    for capability in capabilities:
        for kernel in compile_kernel(name, text, facts, capability):
            cubins.append(kernel.asm["cubin"])
            entry = {"capability": capability, "shared": kernel.metadata.shared}
            entry["scratch"] = kernel.metadata.global_scratch_size
            listing.append({**entry, "symbol": kernel.metadata.name, "bytes": len(cubins[-1])})
    return b"".join([json.dumps(listing).encode(), b"\n", *cubins])
