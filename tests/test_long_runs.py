"""Many calls keep no memory, and a model that is deleted lets go of all of its own."""

import gc
import resource
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import polyfuse


class Model(nn.Module):
    """It has a checked index, a matmul, and a temporary."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 32), nn.Linear(32, 32)
        self.register_buffer("scale", torch.rand(32))

    def forward(self, ids):
        return self.head(self.table(ids) * self.scale).softmax(-1)


def held():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return sys.getallocatedblocks(), pages * resource.getpagesize()


@pytest.mark.parametrize("way", ["compiled", pytest.param("loaded", marks=pytest.mark.slow)])
def test_100000_calls_keep_no_memory(way, tmp_path):
    model, ids = Model(), torch.arange(4)
    if way == "loaded":
        polyfuse.export(model, ids, tmp_path / "model.pf")
    fast = polyfuse.load(tmp_path / "model.pf") if way == "loaded" else polyfuse.compile(model)
    with torch.no_grad():
        for _ in range(1000):
            fast(ids)
        before = held()
        for _ in range(100_000):
            fast(ids)
        blocks, resident = (after - start for after, start in zip(held(), before, strict=True))
    # One object, or one smallest allocation, for each call would be far above these.
    assert blocks < 1000 and resident < 1 << 20


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("freezing", [False, True])
def test_a_deleted_model_frees_its_weights(trains, freezing, tmp_path):
    model = Model()
    fast = polyfuse.compile(model, target="reference", freezing=freezing, cache_dir=tmp_path)
    with torch.set_grad_enabled(trains):
        result = fast(torch.arange(4))
    if trains:
        result.square().sum().backward()
    tensors = model.state_dict(keep_vars=True).values()
    memories = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del model, fast, result, tensors
    gc.collect()
    assert [memory() for memory in memories] == [None] * 4


def test_a_deleted_export_frees_its_weights(tmp_path):
    path, model = tmp_path / "model.pf", nn.Embedding(1 << 14, 1 << 10)
    polyfuse.export(model, torch.arange(4), path, target="reference")
    loaded = polyfuse.load(path)
    loaded(torch.arange(4))
    _, before = held()
    del loaded
    assert before - held()[1] > 0.9 * model.weight.nbytes
