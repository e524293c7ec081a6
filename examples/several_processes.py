"""Train with DDP, FSDP2 or tensor parallelism, and compare with one eager process.

torchrun --standalone --nproc-per-node 2 examples/several_processes.py
"""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from common import Setup, agree, main
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import polyfuse


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def ddp(model: nn.Sequential, mesh: DeviceMesh, setup: Setup) -> nn.Module:
    # Dynamo cuts the graph at each bucket, so that its all-reduce overlaps the next one's backward.
    fast = polyfuse.compile(model, **setup.options)
    return nn.parallel.DistributedDataParallel(fast, bucket_cap_mb=1)


def fsdp(model: nn.Sequential, mesh: DeviceMesh, setup: Setup) -> nn.Module:
    # FSDP's hooks gather each block's weights in eager, around its compiled `forward`.
    blocks = [fully_shard(polyfuse.compile(block, **setup.options), mesh=mesh) for block in model]
    return fully_shard(nn.Sequential(*blocks), mesh=mesh)


def tensor_parallel(model: nn.Sequential, mesh: DeviceMesh, setup: Setup) -> nn.Module:
    parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})
    return polyfuse.compile(model, fullgraph=True, **setup.options)


def trained_output(model: nn.Module, batch: torch.Tensor, probe: torch.Tensor) -> torch.Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(5):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(probe)


def train(parallelise: Callable[..., nn.Module], setup: Setup) -> float:
    torch.manual_seed(0)
    width, ranks = 256 if setup.size == "tiny" else 1024, dist.get_world_size()
    model = nn.Sequential(Block(width), Block(width)).to(setup.place)
    batch, probe = torch.randn(2, 8 * ranks, width, device=setup.place)
    share = batch if parallelise is tensor_parallel else batch.chunk(ranks)[dist.get_rank()]
    fast = parallelise(copy.deepcopy(model), init_device_mesh(setup.place.type, (ranks,)), setup)
    return agree(trained_output(fast, share, probe), trained_output(model, batch, probe))


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    if "RANK" not in os.environ:
        raise SystemExit(f"This needs torchrun. {__doc__}")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


CASES = {
    "ddp": partial(train, ddp),
    "fsdp2": partial(train, fsdp),
    "tensor-parallel": partial(train, tensor_parallel),
}

if __name__ == "__main__":
    with process_group():
        main(CASES, __doc__)
