"""What users of Inductor expect of any backend: its options' names, and its log of code."""

from __future__ import annotations

import logging

import torch


def modes() -> set[str]:
    return set(torch._inductor.list_mode_options())


def options() -> set[str]:
    return set(torch._inductor.list_options())


def code_log() -> logging.Logger:
    """What `TORCH_LOGS=output_code` turns on. Only a logger under torch's own has a handler."""
    return torch._logging.getArtifactLogger("torch._inductor.polyfuse", "output_code")
