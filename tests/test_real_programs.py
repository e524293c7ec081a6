"""Small versions of the programs that people run, on the CPU target."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import polyfuse


def tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=97,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_generation_gives_eagers_tokens(cache):
    model, prompt = tiny_llama(), torch.randint(3, 97, (2, 5))
    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "cache_implementation": cache}
    got = polyfuse.compile(model, strict=True).generate(prompt, **settings)
    assert torch.equal(got, model.generate(prompt, **settings))


def test_padded_batches_of_changing_shape():
    config = transformers.BertConfig(
        vocab_size=97,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
    )
    model = transformers.BertModel(config).eval()
    fast = polyfuse.compile(model, strict=True, dynamic=True)
    for batch, length in [(2, 9), (3, 17), (5, 40)]:
        ids = torch.randint(97, (batch, length))
        mask = torch.arange(length) < torch.randint(2, length, (batch, 1))
        with torch.no_grad():
            torch.testing.assert_close(fast(ids, mask.long())[0], model(ids, mask.long())[0])


def test_training_with_batch_norm_and_a_compiled_optimizer_follows_eager():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 16, 5))
    x, labels = torch.randn(6, 3, 10, 10), torch.randint(5, (6,))

    def losses(model, compile):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=True)
        forward, step = compile(model), compile(optimizer.step)
        for _ in range(8):
            loss = F.cross_entropy(forward(x), labels)
            loss.backward()
            step()
            optimizer.zero_grad()
            yield loss.item()

    got = list(losses(copy.deepcopy(model), lambda f: polyfuse.compile(f, strict=True)))
    assert got == pytest.approx(list(losses(model, lambda f: f)), rel=1e-3, abs=1e-5)


def test_autocast_training():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)), torch.randn(9, 16)
    gradients = []
    for run in (polyfuse.compile(model, strict=True), model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = run(x)[:, :7].float().square().mean()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=3e-2, atol=3e-3)


def test_checkpointed_dropout_uses_the_same_mask_in_backward():
    def block(x):
        return checkpoint(lambda x: F.dropout(x * 3, 0.5), x, use_reentrant=False)

    x = torch.ones(500, requires_grad=True)
    y = polyfuse.compile(block)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach()) and 150 < y.count_nonzero() < 350


def test_weights_changed_between_calls_take_effect():
    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(1, 2, 6, 6)
    fast = polyfuse.compile(model, strict=True)
    with torch.no_grad():
        fast(x)
        model[0].weight.data = torch.randn(4, 2, 3, 3)
        model[1].load_state_dict({k: v + 1 for k, v in model[1].state_dict().items()})
        torch.testing.assert_close(fast(x), model(x))


def test_function_transforms():
    def per_sample(w, xs):
        return torch.func.vmap(torch.func.grad(lambda w, x: (w @ x).tanh().sum()), (None, 0))(w, xs)

    w, xs = torch.randn(4, 6), torch.randn(5, 6)
    torch.testing.assert_close(polyfuse.compile(per_sample, strict=True)(w, xs), per_sample(w, xs))
