"""The plans and workspaces that torch's operators cache, which a CUDA graph would point into."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

_SEED = "aten.randint.low_out"
_CONVOLUTION = re.compile(r"aten\.\w*conv(olution|[123]d|_transpose)")
_NEVER_WAITS = re.compile(
    r"aten\.(mm|addmm|bmm|baddbmm|convolution(_backward)?|_\w+_attention\w*|randint|sort|topk)\."
)
_SOLVERS = r"_?linalg_(?!solve_triangular|vector_norm|cross)|cholesky|geqrf|ormqr"
_UNOWNED = {
    re.compile(r"aten\._fft_"): "a cuFFT plan, which torch may destroy at any time",
    re.compile(rf"aten\.({_SOLVERS})"): "the memory of cuSOLVER or MAGMA, which eager code shares",
    re.compile(r"aten\._cslt_"): "a cuSPARSELt plan, which torch destroys after the call",
    re.compile(r"aten\._cudnn_(rnn|ctc_loss)"): "cuDNN descriptors, which last for one call",
}
_PLAN_LIMIT, _USUAL_PLAN_LIMIT = "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", 10_000


def unowned_state(operators: Collection[str]) -> str | None:
    """Why a recording of these operators could not own all that it touches."""
    for operator in sorted(operators):
        for pattern, state in _UNOWNED.items():
            if pattern.match(operator):
                return f"{operator} uses {state}"
        if _CONVOLUTION.match(operator) and _evicts_cudnn_plans():
            return f"{operator} uses a cuDNN plan, which {_PLAN_LIMIT} lets torch destroy"
    return None


def _evicts_cudnn_plans() -> bool:
    """A limit of 0 keeps every plan, and a negative one keeps none."""
    try:
        limit = int(os.environ.get(_PLAN_LIMIT, _USUAL_PLAN_LIMIT))
    except ValueError:
        return False
    return limit != 0 and limit < _USUAL_PLAN_LIMIT


def may_use_cublas(operators: Collection[str]) -> bool:
    return any(operator != _SEED for operator in operators)


def may_wait(operators: Collection[str]) -> bool:
    """Whether the host may wait for the GPU in one of them."""
    return not all(map(_NEVER_WAITS.match, operators))
