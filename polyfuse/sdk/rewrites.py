"""For `Target.rewrite_traced` and `rewrite_split`. Import it there, as it loads torch's tracing."""

from polyfuse.core.capture.aot.saved_layouts import save_channels_last
from polyfuse.core.capture.nodes import example
from polyfuse.core.capture.rewrites import known_values
from polyfuse.core.capture.rewrites.takeover import ATTENTION, AttentionCall, take_over_attention
from polyfuse.core.capture.rewrites.written_out import in_order_of_strides, written_out
from polyfuse.core.torch_internals.fakes import hint
from polyfuse.core.torch_internals.tensors import version_of

__all__ = [
    "ATTENTION",
    "AttentionCall",
    "example",
    "hint",
    "in_order_of_strides",
    "known_values",
    "save_channels_last",
    "take_over_attention",
    "version_of",
    "written_out",
]
