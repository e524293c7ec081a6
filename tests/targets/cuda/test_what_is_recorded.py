"""Which programs a target is asked to record, and which of those the CUDA target takes."""

import pytest
import support
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F

from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.sdk import BuildError
from polyfuse.targets.cuda import libraries


@pytest.fixture
def offered(device, replays):
    """Calls a function three times. Gives its notes, and whether anything was replayed."""

    class Replaying(ReferenceTarget):
        def replayer(self, run, facts):
            if reason := libraries.unowned_state(facts.operators):
                return facts.give_up(reason)
            return lambda inputs: (replays.append(run), run(inputs))[1]

    def call(function, *shapes, between=lambda: None):
        target = "cuda" if device.type == "cuda" else "replaying"
        fast, programs = support.compiled(function, target, mode="reduce-overhead", strict=False)
        for _ in range(3):
            inputs = [torch.randint(-3, 4, shape, device=device).float() for shape in shapes]
            got, want = (run(*[x.clone() for x in inputs]) for run in (fast, function))
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
            between()
        return " ".join(programs[0].notes), bool(replays)

    with registry.supplied("replaying", Replaying):
        yield call


@pytest.fixture
def one_rank(device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@torch.library.custom_op("polyfuse_tests::summed", mutates_args=())
def summed(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := x.clone())
    return total


@torch.library.custom_op("polyfuse_tests::sum_in_place", mutates_args=["x"])
def sum_in_place(x: torch.Tensor) -> None:
    dist.all_reduce(x)


summed.register_fake(torch.empty_like)


def functional(x):
    return collectives.all_reduce(x.sin(), "sum", dist.group.WORLD) * 2


def in_place(x):
    dist.all_reduce(x)
    return x * 2


def in_a_custom_operator(x):
    return summed(x.sin()) * 2


def in_a_mutating_custom_operator(x):
    sum_in_place(y := x.sin())
    return y * 2


@pytest.mark.parametrize(
    "function", [functional, in_place, in_a_custom_operator, in_a_mutating_custom_operator]
)
def test_a_collective_is_never_recorded(offered, one_rank, function):
    notes, replayed = offered(function, (8, 8))
    assert not replayed and "not replayed" in notes and "collective" in notes


def test_ddp_reduces_between_replays(gpu, replays):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layers = torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 4)
        model, in_capture = torch.nn.Sequential(*layers).to(gpu), []

        def hook(state, bucket):
            in_capture.append(torch.cuda.is_current_stream_capturing())
            future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            return future.then(lambda done: done.value()[0])

        fast = support.compiled(model, "cuda", mode="reduce-overhead")[0]
        wrapped = torch.nn.parallel.DistributedDataParallel(fast)
        wrapped.register_comm_hook(None, hook)
        for _ in range(5):
            x = torch.randn(16, 32, device=gpu)
            want = torch.autograd.grad(model(x).sum(), [*model.parameters()])
            model.zero_grad()
            wrapped(x).sum().backward()
            got = tuple(weight.grad for weight in model.parameters())
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    finally:
        dist.destroy_process_group()
    assert len(replays) >= 6 and in_capture == [False] * 5


def test_an_operator_with_an_effect_is_not_recorded(offered):
    def function(x):
        torch.ops.aten._print("an effect")
        return x * 2

    notes, replayed = offered(function, (8,))
    assert not replayed and "an effect" in notes


@pytest.mark.parametrize(
    ("function", "owner"),
    [
        (lambda x: torch.fft.irfft(torch.fft.rfft(x)), "cuFFT"),
        (
            lambda x: torch.linalg.cholesky_ex(x @ x.T + torch.eye(8, device=x.device))[0],
            "cuSOLVER",
        ),
        (lambda x: torch.linalg.qr(x)[1].abs(), "cuSOLVER"),
    ],
)
def test_a_library_whose_state_cannot_be_owned_is_not_recorded(offered, function, owner):
    notes, replayed = offered(function, (8, 8))
    assert not replayed and owner in notes


@pytest.mark.parametrize(("limit", "is_recorded"), [("0", True), ("-1", False), ("20", False)])
def test_a_convolution_is_recorded_if_its_plan_is_kept(monkeypatch, limit, is_recorded):
    monkeypatch.setenv("TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", limit)
    assert (libraries.unowned_state(["aten.convolution.default"]) is None) == is_recorded
    assert libraries.unowned_state(["aten.mm.out", "aten._to_copy.default"]) is None


def test_ordinary_library_calls_are_recorded(offered):
    def function(x, w):
        y = F.conv2d(x, w).flatten(2)
        return (y @ y.mT).sort(-1)[0]

    assert offered(function, (2, 16, 6, 6), (8, 16, 3, 3)) == ("", True)


def test_a_constant_that_moves_is_followed(offered, device):
    scale = torch.full((8,), 2.0, device=device)

    @torch._dynamo.nonstrict_trace
    def scaled(x):
        return x * scale

    def move():
        scale.data = scale + 1

    notes, _ = offered(lambda x: scaled(x), (8,), between=move)
    assert "has moved" in notes


@pytest.mark.filterwarnings("ignore:.*failed to build")
def test_a_program_with_an_interpreted_kernel_is_not_recorded(offered, device, monkeypatch):
    def refuse(*_):
        raise BuildError("it cannot be loaded")

    monkeypatch.setattr(ReferenceTarget, "load", refuse)
    monkeypatch.setattr(registry.plugin("cuda").target_class, "load", refuse)
    notes, replayed = offered(lambda x: x * 1.2345, (11,))
    assert not replayed and "interpreted" in notes
