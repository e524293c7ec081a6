"""Exports that keep state, as a KV cache is, and exports of quantised weights."""

import copy
import inspect
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from c_libraries import Library, build
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import polyfuse
from polyfuse.core.export import archive


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3)
    )
    model.generation_config.cache_implementation = "static"
    return model.eval().requires_grad_(False)


def tokens(first, count):
    positions = torch.arange(first, first + count)
    return {"input_ids": (positions * 7 % 99)[None], "cache_position": positions}


def round_trip(model, inputs, folder, **keywords):
    polyfuse.export(model, inputs, folder / "f.pf", **{"target": "reference", **keywords})
    return polyfuse.load(folder / "f.pf")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    model, path = llama(), tmp_path_factory.mktemp("export") / "chat.pf"
    wrapped = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=16)
    polyfuse.export(wrapped, tokens(0, 5), path, dynamic=True, target="reference", strict=True)
    assert not any(buffer.any() for buffer in wrapped.buffers(recurse=False))
    return path, model(tokens(0, 12)["input_ids"], use_cache=False).logits


@pytest.mark.parametrize("options", [{}, {"checked": True}])
def test_one_file_takes_the_prompt_and_then_a_token_at_a_time(chat, options):
    loaded = polyfuse.load(chat[0], **options)
    assert loaded.rebuilt == bool(options)
    got = [loaded(**tokens(*run)) for run in [(0, 7), (7, 1), (8, 1), (9, 3)]]
    torch.testing.assert_close(torch.cat(got, 1), chat[1], rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError, match=r"index 16 is out of range .* of size 16"):
        loaded(**tokens(16, 1))


def test_an_empty_cache_takes_no_room_in_the_file(chat):
    assert not [name for name in safetensors.torch.load_file(chat[0]) if "cache" in name]


@pytest.mark.parametrize("clone", [lambda loaded: loaded.clone(), copy.deepcopy])
def test_a_clone_goes_on_alone_and_a_reset_forgets(chat, clone):
    first = polyfuse.load(chat[0])
    blank = first.clone()(**tokens(7, 1))
    first(**tokens(0, 7))
    second = clone(first)
    first.reset()
    assert torch.equal(first(**tokens(7, 1)), blank)
    torch.testing.assert_close(second(**tokens(7, 1)), chat[1][:, 7:8], rtol=1e-4, atol=1e-4)
    own = [name for name, x in second._weights.items() if x is not first._weights[name]]
    assert sorted(own) == ["cumulative_length_0", "key_cache_0", "value_cache_0"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_conversations_on_a_gpu_and_in_a_c_library_of_that_file(chat, tmp_path, mode):
    def on_gpu(first, count):
        return {name: x.cuda() for name, x in tokens(first, count).items()}

    wrapped = TorchExportableModuleWithStaticCache(llama().cuda(), batch_size=1, max_cache_len=16)
    first = round_trip(wrapped, on_gpu(0, 5), tmp_path, dynamic=True, target="cuda", mode=mode)
    first(**on_gpu(0, 4))
    build(tmp_path / "f.pf", tmp_path)
    (library := Library(tmp_path))(*tokens(0, 4).values())
    conversations = first, first.clone(), first.clone()
    for at in range(4, 12):
        answers = [each(**on_gpu(at, 1)).cpu() for each in conversations]
        for got in (*answers, *library(*tokens(at, 1).values())):
            torch.testing.assert_close(got, chat[1][:, at : at + 1], rtol=1e-3, atol=1e-3)


class Chat(nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.model, self.cache = llama(), cache(llama().config)

    def forward(self, ids):
        is_renamed = "cache" in inspect.signature(self.model.forward).parameters
        return self.model(ids, **{"cache" if is_renamed else "past_key_values": self.cache}).logits


def test_a_static_cache_need_not_be_registered(tmp_path, chat):
    def cache(config):
        made = transformers.StaticCache(config, max_cache_len=16)
        made.early_initialization(1, 2, 8, torch.float32, "cpu")
        return made

    ids = tokens(0, 12)["input_ids"]
    loaded = round_trip(Chat(cache), ids, tmp_path, dynamic=True)
    got = torch.cat([loaded(part) for part in ids.split([9, 1, 2], 1)], 1)
    torch.testing.assert_close(got, chat[1], rtol=1e-4, atol=1e-4)


def test_a_dynamic_cache_is_refused_with_the_name_of_the_static_one(tmp_path):
    ids, advice = tokens(0, 3)["input_ids"], "TorchExportableModuleWithStaticCache"
    with pytest.raises(TypeError, match=rf"the result\.\w+ is a DynamicCache.*{advice}"):
        round_trip(llama(), ids, tmp_path)
    with pytest.raises(TypeError, match=rf"^past is a DynamicCache.*{advice}"):
        round_trip(lambda ids, past: ids, (ids, transformers.DynamicCache()), tmp_path)
    with pytest.raises(polyfuse.PolyfuseError, match=rf"cache, a DynamicCache.*{advice}"):
        round_trip(Chat(lambda config: transformers.DynamicCache(config=config)), ids, tmp_path)


class Totals(nn.Module):
    """Only a call with several values writes to `total`, which `freezing` must still not fold."""

    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.arange(6.0).view(2, 3).t())

    def forward(self, x):
        if x.shape[0] > 1:
            self.total += x.sum()
        return self.total.exp().sum(0) * x[0]


def test_state_starts_from_its_exported_values_in_every_variant(tmp_path):
    loaded = round_trip(Totals(), torch.ones(3), tmp_path, dynamic=True, freezing=True)
    for _ in range(2):
        eager = Totals()
        for x in torch.rand(1), torch.rand(4), torch.rand(1):
            torch.testing.assert_close(loaded(x), eager(x))
        with torch.inference_mode():
            loaded = loaded.clone()
            loaded.reset()


def test_state_in_a_file_of_format_1_can_be_reset():
    loaded = polyfuse.load(Path(__file__).with_name("export_format_1_state.pf"), target="reference")
    assert [loaded(torch.ones(2)).tolist() for _ in range(2)] == [[2, 3], [3, 4]]
    loaded.reset()
    assert loaded(torch.ones(2)).tolist() == [2, 3]


def module_with(forward, **buffers):
    model = nn.Module()
    for name, tensor in buffers.items():
        model.register_buffer(name, tensor)
    model.forward = lambda x: forward(model, x)
    return model


WHOLE = torch.zeros(4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            module_with(lambda m, x: m.head.add_(x) + m.whole[1], whole=WHOLE, head=WHOLE[:2]),
            "whole and head, which share memory; register only one",
        ),
        (
            module_with(lambda m, x: setattr(m.last, "data", x) or m.last + 1, last=torch.zeros(2)),
            r"an assignment to .data; write with copy_",
        ),
        (
            module_with(lambda m, x: m.even.as_strided([2], [1]) + x, even=WHOLE[::2]),
            "addresses the storage around a weight; register",
        ),
        (
            module_with(lambda m, x: m.tail.as_strided([2], [1], 1) + x, tail=WHOLE[1:]),
            "addresses the storage around a weight; register",
        ),
        (lambda x: x.unsqueeze_(0) + 1, "reshapes or resizes x in place; use a view"),
        (lambda x: x + WHOLE.add_(0)[0], r"a global tensor of shape \[4\]; register it"),
        (
            lambda x: torch.ops.aten._print("here") or x + 1,
            "aten._print.default, which has a side effect",
        ),
        (
            module_with(lambda m, x: x * m.pair, pair=TwoTensor(torch.ones(2), torch.ones(2))),
            "a result that is a TwoTensor; return plain tensors",
        ),
    ],
)
def test_a_refusal_names_its_one_cause(tmp_path, model, message):
    with pytest.raises(polyfuse.PolyfuseError, match=message):
        round_trip(model, torch.ones(2), tmp_path)


class Scaled(torch.Tensor):
    """Bytes with a scale for each row, in the way of torchao's classes."""

    def __new__(cls, codes, scales):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is torch.ops.aten.detach.default:
            return Scaled(args[0].codes, args[0].scales)
        plain = [x.codes * x.scales if isinstance(x, Scaled) else x for x in args]
        return operator(*plain, **kwargs or {})


def test_a_tensor_subclass_is_stored_as_the_tensors_inside_it(tmp_path):
    model, x = nn.Linear(8, 4).requires_grad_(False), torch.randn(3, 8)
    codes = torch.randint(-9, 9, (4, 8), dtype=torch.int8)
    model.weight = nn.Parameter(Scaled(codes, torch.rand(4, 1)), requires_grad=False)
    loaded = round_trip(model, x, tmp_path, dynamic=True, strict=True)
    torch.testing.assert_close(loaded(x[:1]), model(x[:1]))
    assert torch.equal(archive.read(tmp_path / "f.pf").weights["weight.codes"], codes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "int4", "float8"])
def test_torchao_weights_are_stored_packed(tmp_path, kind):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int8": ao.Int8WeightOnlyConfig,
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16)),
        "float8": ao.Float8WeightOnlyConfig,
    }[kind]()
    ao.quantize_(model := llama(), config)
    wrapped = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=16)
    eager = copy.deepcopy(wrapped)
    loaded = round_trip(wrapped, tokens(0, 5), tmp_path, dynamic=True, target="cpu", strict=True)
    for run in (0, 7), (7, 1):
        want = eager(**tokens(*run))
        torch.testing.assert_close(loaded(**tokens(*run)), want, rtol=1e-3, atol=1e-3)
    stored = archive.read(tmp_path / "f.pf").weights
    matrices = [x for name, x in stored.items() if "q_proj" in name and x.numel() >= 32 * 32]
    assert [x.itemsize for x in matrices] == [1]


@pytest.mark.slow
def test_torchao_quantises_activations_as_in_eager(tmp_path):
    """One layer, since an earlier one's last bit could round an activation the other way."""
    ao = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(128, 96)), torch.randn(24, 128)
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig())
    loaded = round_trip(model, x, tmp_path, dynamic=True, target="cpu", strict=True)
    for rows in x, x[:1]:
        torch.testing.assert_close(loaded(rows), model(rows).detach())
