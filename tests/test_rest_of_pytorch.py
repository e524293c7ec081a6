"""PyTorch's other features, used together with `polyfuse.compile`."""

import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import polyfuse


def strictly(model, target="reference", **options):
    return polyfuse.compile(model, strict=True, target=target, **options)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def assert_trains_alike(fast, model, *inputs):
    outcomes = []
    for run in (fast, model):
        result = run(*inputs)
        outcomes.append((result, torch.autograd.grad(result.sum(), list(model.parameters()))))
    assert_close(*outcomes)


def test_a_custom_autograd_function_keeps_its_own_backward():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0].abs() < 1)

    x = torch.randn(50, requires_grad=True)
    strictly(lambda x: StraightThrough.apply(x * 2), fullgraph=True)(x).sum().backward()
    assert torch.equal(x.grad, 2.0 * (x.abs() < 0.5))


def test_hooks_on_modules_and_tensors_run():
    model, x, seen = mlp(), torch.randn(4, 8), []
    model.register_forward_pre_hook(lambda _, args: args[0] + 1)
    model[0].register_forward_hook(lambda _, args, out: out * 2)
    model[2].register_full_backward_hook(lambda _, given, out: seen.append(given[0]))
    model[0].bias.register_hook(lambda grad: grad * 3)
    assert_trains_alike(strictly(model), model, x)
    assert len(seen) == 2
    assert_close(*seen)


@torch.no_grad()
def test_a_hook_that_is_added_or_removed_after_the_first_call_takes_effect():
    model, x = mlp(), torch.randn(4, 8)
    fast = strictly(model)
    before = fast(x)
    with model[0].register_forward_hook(lambda _, args, out: out * 2):
        assert_close(fast(x), model(x))
    assert_close(fast(x), before)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_saved_tensors_may_come_back_with_other_strides(dynamic):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 8, 1), mlp())
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_trains_alike(
            strictly(model, "cpu", dynamic=dynamic), model, torch.randn(2, 3, 5, 10)
        )


def test_tied_weights_sum_their_gradients():
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11, bias=False))
    model[1].weight = model[0].weight
    assert_trains_alike(strictly(model), model, torch.randint(11, (3, 5)))


def test_parametrized_weights():
    model = mlp()
    parametrizations.weight_norm(model[0])
    assert_trains_alike(strictly(model), model, torch.randn(4, 8))


def test_inference_mode_and_then_training():
    model, x = mlp(), torch.randn(4, 8)
    fast = strictly(model)
    with torch.inference_mode():
        result = fast(x.clone())
        assert result.is_inference()
        assert_close(result, model(x))
    assert_trains_alike(fast, model, x)


def test_a_graph_break_is_reported_and_both_sides_are_compiled():
    def program(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 1

    for x in (torch.ones(5), -torch.ones(5)):
        assert_close(strictly(program)(x), program(x))
    report = polyfuse.explain(program, x)
    assert len(report.graphs) == 2 and len(report.graph_breaks) == 1


def test_training_through_a_nested_region():
    class Repeated(nn.Sequential):
        def forward(self, x):
            return once(self[1], once(self[0], x))

    once = torch.compiler.nested_compile_region(lambda layer, x: layer(x).relu())
    model = Repeated(nn.Linear(8, 8), nn.Linear(8, 8))
    assert_trains_alike(strictly(model, fullgraph=True), model, torch.randn(4, 8))


def test_training_through_cond():
    class Either(nn.Sequential):
        def forward(self, x):
            return torch.cond(x.sum() > 0, self[0], lambda x: self[1](x).relu(), [x])

    model, x = Either(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(4, 8)
    strictly(model, fullgraph=True)(-x).sum().backward()
    assert_close(model[1].bias.grad, (model[1](-x) > 0).sum(0).float())
    assert not model[0].bias.grad.any()


def test_checkpointed_attention():
    def program(x):
        return checkpoint(F.scaled_dot_product_attention, x * 2, x, x, use_reentrant=False)

    x = torch.randn(2, 2, 5, 8, requires_grad=True)
    assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (strictly(program), program)))


@torch.no_grad()
def test_an_exported_program():
    model, x = mlp(), torch.randn(4, 8)
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    for given in (exported, exported.module()):
        fast = strictly(given)
        assert_close(fast(x), model(x))
        assert_close(fast(x[:3]), model(x[:3]))
        assert polyfuse.explain(given, x).kernels


def test_function_transforms():
    def program(w, xs):
        def loss(w, x):
            return (w @ x).tanh().sum()

        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(w, xs)
        return per_sample, torch.func.jacrev(loss)(w, xs[0]), torch.func.jvp(torch.sin, (w,), (w,))

    w, xs = torch.randn(4, 6), torch.randn(5, 6)
    assert_close(strictly(program, fullgraph=True)(w, xs), program(w, xs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_vmap_of_single_elements_with_python_numbers(dtype):
    program = torch.vmap(lambda x: (x * 0.1, x / 8, 1 - x, x % 3, x > 2.5, x * True))
    x = torch.arange(6, dtype=dtype)
    assert_close(strictly(lambda x: program(x), fullgraph=True)(x), program(x))


@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_transform_of_a_compiled_function_is_right(compiled_first):
    fast, x = polyfuse.compile(lambda x: x.sin() * 2), torch.randn(5, 5)
    if compiled_first:
        with torch.no_grad():
            fast(x), fast(x[0])
    assert_close(torch.func.vmap(fast)(x), x.sin() * 2)
    assert_close(torch.func.grad(lambda x: fast(x).sum())(x), x.cos() * 2)


def test_forward_mode_gradients_are_never_dropped_in_silence():
    fast, x = polyfuse.compile(lambda x: x.sin() * 2), torch.randn(5)
    fast(x)
    with forward_ad.dual_level():
        with pytest.warns(polyfuse.PolyfuseWarning, match="forward-mode"):
            result = fast(forward_ad.make_dual(x, x))
        assert_close(forward_ad.unpack_dual(result).tangent, x.cos() * 2 * x)
        with pytest.raises(polyfuse.FallbackError, match="forward-mode"):
            strictly(torch.sin)(x)


def test_a_changing_float_beside_an_input_that_is_written():
    fast, x = strictly(lambda x, y, scale: x.add_(y * scale)), torch.zeros(3)
    for scale in (0.5, 1.5, 2.5):
        fast(x, torch.ones(3), scale)
    assert x.tolist() == [4.5] * 3


def test_functional_call_uses_the_weights_that_it_is_given():
    model, other, x = mlp(), mlp(), torch.randn(4, 8)
    fast = strictly(model)
    assert_close(fast(x), model(x))
    assert_close(torch.func.functional_call(fast, dict(other.named_parameters()), x), other(x))


@torch.no_grad()
def test_weights_changed_between_calls_take_effect():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 64))
    fast, x = strictly(model.eval(), "cpu"), torch.randn(2, 2, 6, 6)
    changes = [
        lambda: None,
        lambda: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}),
        lambda: model[3].weight.data.addmm_(torch.randn(64, 2), torch.randn(2, 64)),  # LoRA
        lambda: model[0].weight.data.mul_(-1),
        lambda: setattr(model[0].weight, "data", torch.randn(4, 2, 3, 3)),
        lambda: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    ]
    for change in changes:
        change()
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-3)


def test_an_input_with_no_memory_is_an_error_and_no_crash():
    fast, x = strictly(torch.sin, "cpu"), torch.randn(4)
    fast(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        fast(x)


def test_many_threads_compile_and_train_at_once():
    model, start = mlp(), Barrier(6)
    fast = strictly(model, "cpu", dynamic=True)

    def work(rows):
        start.wait()
        for _ in range(30):
            assert_trains_alike(fast, model, torch.randn(rows, 8))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(20, 26)))


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.AdamW(weights, lr=1e-2),
        lambda weights: torch.optim.SGD(
            weights, lr=torch.tensor(1e-2), momentum=0.9, weight_decay=0.1
        ),
    ],
    ids=["adamw", "sgd"],
)
def test_a_scheduled_optimizer_step_takes_a_few_launches(make):
    start, ends = [torch.randn(n, 7) for n in range(3, 15)], []
    for compile in (lambda step: step, lambda step: strictly(step, "cpu")):
        weights = [nn.Parameter(x.clone()) for x in start]
        optimizer = make(weights)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = compile(optimizer.step)
        for _ in range(12):
            for weight in weights:
                weight.grad = weight.detach().sin()
            with torch.profiler.profile() as profile:
                step()
            schedule.step()
        ends.append(weights)
    assert_close(*ends)
    assert 1 <= sum(event.name.startswith("polyfuse::") for event in profile.events()) <= 4


def test_autocast_training():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)), torch.randn(9, 16)
    gradients = []
    for run in (strictly(model), model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = run(x)[:, :7].float().square().mean()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*gradients, rtol=3e-2, atol=3e-3)


def test_a_function_may_be_first_called_inside_a_checkpoint():
    x = torch.randn(3, requires_grad=True)
    fast = polyfuse.compile(lambda x: x.sin() * x, target="reference")
    y = torch.utils.checkpoint.checkpoint(fast, x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos() * x + x.sin())
