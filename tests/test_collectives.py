"""Compiled code on two gloo ranks. This file is also the program that each rank runs."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from processes import python
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close

import polyfuse


def strictly(model, **options):
    return polyfuse.compile(model, strict=True, **options)


def own_data(*shape):
    return torch.randn(2, *shape)[dist.get_rank()]


def each_collective_gives_eagers_result():
    def program(x):
        group, y = dist.group.WORLD, x.sin()
        results = [
            collectives.all_reduce(y, "sum", group),
            collectives.broadcast(y.t(), 1, group),  # It returns other strides than were traced.
            collectives.all_gather_tensor(y, 0, group),
            collectives.reduce_scatter_tensor(y, "sum", 0, group),
            collectives.all_to_all_single(y, None, None, group),
        ]
        dist.all_reduce(x)
        return [result + 1 for result in results], x * y

    fast, x = strictly(program, fullgraph=True), own_data(512, 256)
    for _ in range(10):
        assert_close(fast(x.clone()), program(x.clone()))


def independent_work_runs_before_the_wait():
    def program(x, w):
        return collectives.all_reduce(x @ w, "sum", dist.group.WORLD).relu(), x.cos() @ w

    x, w = own_data(300, 8), own_data(8, 8)
    assert_close(strictly(program)(x, w), program(x, w))
    calls = [call.name.split(".")[1] for call in polyfuse.explain(program, x, w).library_calls]
    assert calls[1::2] == ["all_reduce", "wait_tensor"], calls


def dtensors_are_redistributed_and_stepped():
    def program(x, w):
        return (x @ w).redistribute(placements=[Replicate()]).softmax(0)

    mesh, x, w = init_device_mesh("cpu", (2,)), torch.randn(5, 8), torch.randn(8, 4)
    weight = nn.Parameter(distribute_tensor(w, mesh, [Shard(1)]))
    result = strictly(program, fullgraph=True)(distribute_tensor(x, mesh, [Shard(0)]), weight)
    result[0].sum().backward()
    strictly(torch.optim.AdamW([weight], lr=0.1).step)()
    w.requires_grad_()
    (expected := (x @ w).softmax(0))[0].sum().backward()
    torch.optim.AdamW([w], lr=0.1).step()
    assert_close((result.full_tensor(), weight.full_tensor()), (expected, w))


def wrapped_models_can_be_compiled_afterwards():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).tanh()).tanh()

    def sharded(model):
        fully_shard(model[0], mesh=init_device_mesh("cpu", (2,)))
        fast = strictly(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
        fast.set_requires_gradient_sync(True)
        return fast

    def replicated(model):
        return strictly(nn.parallel.DistributedDataParallel(model))

    model, batch = Model(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(2, 3, 8)
    expected = torch.autograd.grad(model(batch).mean(), list(model.parameters()))
    for spread in (replicated, sharded):
        fast = spread(copy.deepcopy(model))
        for _ in range(2):
            fast(batch[dist.get_rank()]).mean().backward()
        gradients = [
            p.grad.full_tensor() if spread is sharded else p.grad for p in fast.parameters()
        ]
        assert_close([gradient / 2 for gradient in gradients], list(expected))


CHECKS = (
    each_collective_gives_eagers_result,
    independent_work_runs_before_the_wait,
    dtensors_are_redistributed_and_stepped,
    wrapped_models_can_be_compiled_afterwards,
)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_fsdp_may_hook_a_result_that_its_graph_also_uses(one_rank):
    class Model(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits, logits.logsumexp(-1)

    model, x = Model(4, 4), torch.randn(3, 4)
    want = torch.autograd.grad(sum(y.sum() for y in model(x)), model.weight)
    model.forward = strictly(model.forward)
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    sum(y.sum() for y in model(x)).backward()
    torch.testing.assert_close((model.weight.grad.full_tensor(),), want)


def test_a_model_that_ddp_cuts_into_pieces(one_rank):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).tanh())

    model, x = Model(nn.Linear(600, 600), nn.Linear(600, 600)), torch.randn(3, 600)
    fast = strictly(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), target="reference")
    assert_close(fast(x), model(x))


def test_an_unused_result_that_is_a_dtensor(one_rank):
    def program(x):
        x.sin()
        return x + 1

    x = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert_close(strictly(program, target="reference")(x).to_local(), torch.arange(1.0, 5))


@pytest.mark.slow
def test_two_ranks():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    printed = python(*torchrun, "--nproc-per-node=2", Path(__file__)).stdout
    assert [printed.count(check.__name__) for check in CHECKS] == [2] * len(CHECKS)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for check in CHECKS:
        torch.manual_seed(0)
        check()
        print(check.__name__, flush=True)
    dist.destroy_process_group()
