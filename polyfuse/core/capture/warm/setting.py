"""All that a trace and its compiled code depend on, besides the model and its inputs."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental import _config as shape_config
from torch.utils import _device

from polyfuse.core.capture.warm import patches
from polyfuse.core.capture.warm.portraits import Portraits, Unportable
from polyfuse.core.options import Options
from polyfuse.core.runtime import image, registry
from polyfuse.core.runtime.cache import key_of

LOG = logging.getLogger("polyfuse.warm")
_WITHOUT_EFFECT = ("cache_dir", "build_jobs", "build_timeout")
_PLACES = ("debug_dir_root", "base_dir")
_SWITCHES = """
    cuda.flash_sdp_enabled cuda.mem_efficient_sdp_enabled cuda.math_sdp_enabled
    cuda.cudnn_sdp_enabled cuda.fp16_bf16_reduction_math_sdp_allowed cuda.matmul.fp32_precision
    cudnn.enabled cudnn.deterministic cudnn.benchmark cudnn.conv.fp32_precision
    mkldnn.enabled mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision
    mha.get_fastpath_enabled opt_einsum.enabled opt_einsum.strategy cpu.get_cpu_capability
""".split()


@contextlib.contextmanager
def attempt(what: str) -> Iterator[None]:
    """Whatever stops a shortcut, such as a change in torch's private API, leaves the long way."""
    try:
        yield
    except Exception as error:
        LOG.info("cannot %s: %s", what, error, exc_info=not isinstance(error, Unportable))


def is_wanted(options: Options) -> bool:
    return not (options.checked or torch.compiler.config.force_disable_caches)


def of_process(options: Options) -> str:
    """The versions, the options, and torch's global switches."""
    unusual = {
        "hooks on saved tensors": top_saved_tensors_hooks() is not None,
        "a functorch transform": torch._C._functorch.peek_interpreter_stack() is not None,
        "a torch function mode": torch._C._len_torch_function_stack(),
        "forward-mode differentiation": torch.autograd.forward_ad._current_level >= 0,
        "compiled autograd": compiled_autograd.compiled_autograd_enabled,
        "anomaly detection": torch.is_anomaly_enabled(),
    }
    for what, is_active in unusual.items():
        if is_active:
            raise Unportable(f"it runs under {what}")
    portraits = Portraits()
    configs = [
        sorted((k, portraits.loose(v)) for k, v in c.get_config_copy().items() if k not in _PLACES)
        for c in (torch._dynamo.config, autograd_config, shape_config, torch.compiler.config)
    ]
    return key_of(
        [sys.version, sys.flags.optimize, torch.__version__, torch.version.git_version],
        {name: value for name, value in asdict(options).items() if name not in _WITHOUT_EFFECT},
        {k: v for k, v in os.environ.items() if _is_targets_variable(k, options)},
        # Grad mode, autocast, the default dtype, determinism, the number of threads and more.
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        [torch.is_inference_mode_enabled(), str(_device.CURRENT_DEVICE)],
        [str(_switch(name)) for name in _SWITCHES],
        _attention_order(),
        configs,
        patches.in_torch(),
    )


def of_target(options: Options, device: torch.device) -> str:
    with unset_fake_temporarily():
        selected = registry.select(options.target, device)
        target = selected.target
        if "<locals>" in type(target).__qualname__:
            raise Unportable("the target's class was made by a function")
        fields = {name: _plain(value) for name, value in vars(target.capabilities()).items()}
        identity = selected.name, type(target).__qualname__, selected.status.detail, str(device)
        return key_of(identity, image.maker(target), target.toolchain(), fields)


def _attention_order() -> list[int]:
    """Torch reorders its kernels when it first chooses one on a GPU, so have it choose first."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    if (used := next(filter(torch.cuda.memory_reserved, gpus), None)) is not None:
        with unset_fake_temporarily(), contextlib.suppress(RuntimeError):  # if none may be used
            query = torch.empty(1, 1, 8, 64, dtype=torch.float16, device=f"cuda:{used}")
            torch._fused_sdp_choice(query, query, query)
    return torch._C._get_sdp_priority_order()


def _plain(value: Any) -> str:
    return str(sorted(map(str, value)) if isinstance(value, frozenset) else value)


def _is_targets_variable(name: str, options: Options) -> bool:
    return name.startswith("POLYFUSE_") and not hasattr(options, name[len("POLYFUSE_") :].lower())


def _switch(name: str) -> Any:
    value: Any = torch.backends
    for part in name.split("."):
        value = getattr(value, part, None)
    return value() if callable(value) else value
