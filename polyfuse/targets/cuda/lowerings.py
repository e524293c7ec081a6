"""The CUDA target's own lowerings, which suit cuBLAS and cuDNN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from polyfuse.sdk.lowering import ChannelsLastConvolutions, Graph, Settings
from polyfuse.targets.cuda.aligned_rows import aligned_matmul


class _Convolutions(ChannelsLastConvolutions):
    def rounds_before_bias(self, graph: Graph, settings: Settings) -> bool:
        """Eager adds the bias to cuDNN's result. Its own depthwise kernel starts from the bias."""
        return not graph.on_host and bool(settings.groups == 1)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    **_Convolutions().lowerings(),
    torch.ops.aten.mm.default: aligned_matmul,
    torch.ops.aten.addmm.default: aligned_matmul,
}
