"""The benchmarks' workloads at their GPU sizes and dtypes, compiled for a GPU that is not here."""

import contextlib
import dataclasses
import functools
import importlib.util
import operator
import sys
from pathlib import Path

import pytest
import support
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from polyfuse.core.plugins import registry
from polyfuse.sdk import Availability, Status
from polyfuse.targets.xpu.target import XpuTarget

FOLDER = Path(__file__).parents[3] / "benchmarks/yardstick"


def _imported(file, name):
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{file}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Dynamo looks it up.
    spec.loader.exec_module(module)
    return module


@functools.cache
def builders(file):
    """Those that a file of the yardstick defines, by name."""
    shared = _imported("workloads", f"workloads_for_{file}")
    if file == "workloads":
        return shared.KERNELS
    shared.KERNELS.clear()
    shared.MODELS.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "workloads", shared)
        module = _imported(file, f"{file}_for_xpu")
    if file == "heavy":  # At a GPU's sizes a model is only compiled, and its layers are alike.
        module.LLAMA_1B = dataclasses.replace(module.LLAMA_1B, layers=2)
    return shared.KERNELS | shared.MODELS


def untouched(x):
    empty = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    return empty.requires_grad_(x.requires_grad)


def recorded(builder, limits):
    """The flat kernels of a workload and their sources. Nothing runs, so no memory is touched."""
    kernels, sources = [], []
    torch.compiler.reset()

    class Recorder(XpuTarget):
        device_type = "cpu"
        is_emulated = True

        @classmethod
        def status(cls):
            return Status(Availability.NATIVE, "records kernels, and runs none")

        def toolchain(self):
            return "none"

        def schedules(self, kernel):
            kernels.append(kernel)
            return super().schedules(kernel)

        def build(self, sources, workshop):
            return [source.binary for source in sources]

        def load(self, source, artifact):
            sources.append(source)
            return lambda *arguments: None

        def library(self, op, buffers):
            def call(*arguments, **named):
                if "out" in named:
                    return named["out"]
                given = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (arguments, named))
                results = operator.attrgetter(op)(torch.ops)(*given[0], **given[1])
                return tree_map_only(torch.Tensor, untouched, results)

            return call

    Recorder.limits = limits
    # Anything but the string "cpu" gives the GPU's sizes. flex_attention has no gradient on a CPU.
    with contextlib.nullcontext() if "flex" in builder.__name__ else FakeTensorMode():
        work = builder("cpu" if "flex" in builder.__name__ else torch.device("cpu"))
    inputs, leaves = [untouched(x) for x in work.inputs], []
    if isinstance(work.program, torch.nn.Module):
        for module in work.program.modules():
            for name, x in [*module.named_parameters(recurse=False)]:
                setattr(module, name, torch.nn.Parameter(untouched(x)))
            for name, x in [*module.named_buffers(recurse=False)]:
                setattr(module, name, untouched(x))
        leaves += work.program.parameters()
    with registry.supplied("recorder", Recorder), torch.set_grad_enabled(work.train):
        output = support.compiled(work.program, "recorder")[0](*inputs)
        if work.train:
            leaves += [x for x in inputs if x.requires_grad]
            torch.autograd.grad(output, leaves, torch.empty_like(output))
    return kernels, sources
