"""The key of one of Dynamo's graphs: equal only where it would be compiled to the same programs.

It rests on the ATen calls that a dry run saw, so any patch or override that matters changes it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from polyfuse.core.build.cache import key_of
from polyfuse.core.capture import nodes, overrides
from polyfuse.core.capture.attempts import Uncacheable
from polyfuse.core.capture.eager.dry_run import DryRun, plain_text
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry
from polyfuse.core.runtime import serialised
from polyfuse.core.torch_internals import aot_cache, fakes
from polyfuse.core.torch_internals.fakes import real_tensors
from polyfuse.core.torch_internals.tensors import storage_id

_WITHOUT_EFFECT = ("cache_dir", "build_jobs", "build_timeout")
_NOTES = ("stack_trace", "custom", "partitioner_tag")


def graph_key(
    module: GraphModule, inputs: Sequence[Any], run: DryRun, options: Options, device: torch.device
) -> str:
    if run.uncacheable:
        raise Uncacheable(f"it has {run.uncacheable[0]}")
    placeholders = module.graph.find_nodes(op="placeholder")
    memories: dict[int, int] = {}
    facts = [_input(node, x, memories) for node, x in zip(placeholders, inputs, strict=True)]
    setting = _of_process(options), _of_target(options, device), facts, [*_sources(module)]
    return key_of(setting, run.text)


def _input(node: Node, value: Any, memories: dict[int, int]) -> str:
    """The properties of an input that AOTAutograd depends on, besides its layout."""
    fake = nodes.example(node)
    if isinstance(fake, (int, torch.SymInt)):
        return f"{fake} {fakes.bounds_text(fake)}"
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not nodes.is_plain_tensor(fake):
        raise Uncacheable(f"the input {node.name} is not a plain tensor")
    memory = memories.setdefault(storage_id(value), len(memories))
    flags = value.requires_grad, value.is_leaf, value.is_inference()
    return str((type(value), flags, memory, aot_cache.input_facts(node, value)))


def _sources(module: GraphModule) -> Iterator[str]:
    """Each node's name and place in the user's code, which kernels and their errors show."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if isinstance(nodes.example(node), torch.SymFloat):
            raise Uncacheable("it computes with a Python float that changes")
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        notes = [node.name, paths, *(node.meta.get(name) for name in _NOTES)]
        yield plain_text(notes, _refuse)


def _refuse(value: Any) -> str:
    raise Uncacheable(f"it depends on a particular {type(value).__qualname__} object")


def _of_process(options: Options) -> str:
    """The versions, the options, and the global state that AOTAutograd and lowering read."""
    if (extension := aot_cache.active_extension()) is not None:
        raise Uncacheable(f"it runs under {extension}")
    if torch.is_anomaly_enabled():
        raise Uncacheable("it runs under anomaly detection")
    return key_of(
        [sys.version, sys.flags.optimize, torch.__version__, torch.version.git_version],
        {name: value for name, value in asdict(options).items() if name not in _WITHOUT_EFFECT},
        {k: v for k, v in os.environ.items() if _is_targets_variable(k, options)},
        aot_cache.global_state(),
        torch.is_inference_mode_enabled(),
        plain_text(aot_cache.settings(), _refuse),
        sorted(map(str, overrides.overridden_operators())),
    )


def _of_target(options: Options, device: torch.device) -> str:
    with real_tensors():
        selected = registry.select(options.target, device)
        target = selected.target
        if "<locals>" in type(target).__qualname__:
            raise Uncacheable("the target's class was made by a function")
        identity = selected.name, type(target).__qualname__, selected.status.detail, str(device)
        fields = plain_text(vars(target.capabilities()), str)
        return key_of(
            identity,
            serialised.code_digest(target),
            target.toolchain(),
            target.configuration(),
            fields,
        )


def _is_targets_variable(name: str, options: Options) -> bool:
    is_known = name == "POLYFUSE_AS_DEFAULT" or hasattr(options, name[len("POLYFUSE_") :].lower())
    return name.startswith("POLYFUSE_") and not is_known
