"""Every module and optimizer that torch's own tests describe, against eager PyTorch.

Each has a few seeded samples. SAMPLES=100 takes them all.
"""

import copy
import os
import random

import pytest
import torch
from support import duplicate
from torch.utils import _pytree as pytree

from polyfuse.api.compiling import compile_with
from polyfuse.api.settings import Settings
from polyfuse.core.diagnose.explain.collector import Collector

pytestmark = pytest.mark.slow
SAMPLES = int(os.environ.get("SAMPLES", 2))
SETTINGS = Settings.resolve({"eager_random": True, "dynamic": False})
# Dynamo leaves these to eager, whatever the backend.
NOT_TRACED = "nn.CTCLoss", "nn.GaussianNLLLoss", "LBFGS", "SparseAdam"
CLOSE = {"rtol": 2e-4, "atol": 2e-4, "equal_nan": True}


def pytest_generate_tests(metafunc):
    """Importing the databases takes seconds and changes torch's settings, so quick runs do not."""
    modules, optimizers = [], []
    if "not slow" not in metafunc.config.option.markexpr:
        with torch.backends.__allow_nonbracketed_mutation():
            from torch.testing._internal.common_modules import module_db as modules
            from torch.testing._internal.common_optimizers import optim_db as optimizers
    entries = modules if "module" in metafunc.function.__name__ else optimizers
    metafunc.parametrize("entry", entries, ids=lambda entry: entry.name)


def some(entry, samples):
    return random.Random(entry.name).sample(samples, min(SAMPLES, len(samples)))


def tensors_in(values):
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def passes(module, given):
    args, kwargs = pytree.tree_map(duplicate, (given.args, given.kwargs))
    torch.manual_seed(1)
    results = module(*args, **kwargs)
    roots = [x for x in tensors_in(results) if x.requires_grad]
    leaves = [x for x in (*tensors_in((args, kwargs)), *module.parameters()) if x.requires_grad]
    torch.manual_seed(2)
    seeds = [torch.randn(x.shape, dtype=x.dtype) for x in roots]
    gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ()
    return tensors_in(results), gradients, module.state_dict()


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_module_has_eagers_results_gradients_and_state(entry):
    collector = Collector(timed=False)
    for training in (True, False) if entry.train_and_eval_differ else (True,):
        settings = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
        samples = entry.module_inputs_func(entry, training=training, **settings)
        for sample in some(entry, [x for x in samples if x.forward_input is not None]):
            built, given = sample.constructor_input, sample.forward_input
            eager = entry.module_cls(*built.args, **built.kwargs).float().train(training)
            if entry.is_lazy:
                eager(*given.args, **given.kwargs)
            torch.compiler.reset()
            fast = compile_with(copy.deepcopy(eager), SETTINGS, collector)
            message = lambda text, sample=sample: f"{sample.desc}: {text}"  # noqa: E731
            torch.testing.assert_close(
                passes(fast, given), passes(eager, given), msg=message, **CLOSE
            )
    assert collector.report().graphs or entry.name in NOT_TRACED, "nothing was compiled"


def steps(entry, settings, compile_step):
    torch.manual_seed(1)
    weights = [torch.randn(shape).requires_grad_() for shape in ((5, 4), (3, 7))]
    optimizer = entry.optim_cls(weights, **copy.deepcopy(settings))
    step = compile_step(optimizer.step)

    def closure():
        optimizer.zero_grad()
        loss = sum((x - 1).square().sum() + x.sin().sum() for x in weights)
        loss.backward()
        for x in weights if entry.only_supports_sparse_grads else ():
            x.grad = x.grad.to_sparse()
        return loss

    for _ in range(3):
        step(closure) if entry.step_requires_closure else (closure(), step())
    return weights, tensors_in([optimizer.state[x] for x in weights])


def test_an_optimizer_takes_eagers_steps(entry):
    collector = Collector(timed=False)
    samples = [x.kwargs for x in entry.optim_inputs_func(device="cpu")]
    ways = [{"foreach": x} for x in (False, True)] if "foreach" in entry.supported_impls else [{}]
    for n, settings in enumerate(some(entry, samples)):
        settings = settings | ways[n % len(ways)]
        torch.compiler.reset()
        ours = steps(entry, settings, lambda step: compile_with(step, SETTINGS, collector))
        torch.testing.assert_close(ours, steps(entry, settings, lambda step: step), **CLOSE)
    assert collector.report().graphs or entry.name in NOT_TRACED, "nothing was compiled"
