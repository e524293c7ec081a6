"""What docs/from-torch-compile.md says of each library. Some need `pip install ".[libraries]"`."""

import copy

import pytest
import torch
from torch import nn

import polyfuse
from polyfuse.core.capture.backend import Backend

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs(monkeypatch):
    """Those that reach Polyfuse, which must leave nothing to eager."""
    seen, call = [], Backend.__call__
    monkeypatch.setattr(Backend, "__call__", lambda *a: seen.append(a[1]) or call(*a))
    monkeypatch.setattr(torch, "compile", torch.compile)
    for name, value in {"AS_DEFAULT": "0", "STRICT": "1"}.items():
        monkeypatch.setenv(f"POLYFUSE_{name}", value)
    return seen


def perceptron():
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1))


def test_accelerate(graphs, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    polyfuse.make_default()
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    model, x = perceptron(), torch.randn(4, 32)
    fast = accelerate.Accelerator(cpu=True, dynamo_backend="inductor").prepare(copy.deepcopy(model))
    torch.testing.assert_close(fast(x), model(x))
    assert graphs


@pytest.mark.parametrize("way", ["polyfuse.compile", "make_default"])
def test_lightning(graphs, way, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = perceptron()

        def forward(self, x):
            return self.layers(x)

        def training_step(self, x):
            loss = (self(x) - 1).square().mean()
            if way != "make_default":  # There Dynamo traces the step, and cannot trace `log`.
                self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    if way == "make_default":
        polyfuse.make_default()
    eager, batches = Regressor(), list(torch.randn(3, 4, 32))
    ours = copy.deepcopy(eager)
    compiler = torch.compile if way == "make_default" else polyfuse.compile
    for model in compiler(ours), eager:
        settings = {"max_epochs": 1, "accelerator": "cpu", "default_root_dir": tmp_path}
        trainer = lightning.Trainer(**settings, logger=False, enable_progress_bar=False)
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert graphs


def test_torchao(graphs):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = perceptron(), torch.randn(4, 32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    with torch.no_grad():
        torch.testing.assert_close(polyfuse.compile(model)(x), model(x))
    assert graphs


def test_sentence_transformers(graphs, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import transformers

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a small compiler".split()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={x: n for n, x in enumerate(words)}).save_pretrained(tmp_path)
    model, texts = (
        library.SentenceTransformer(str(tmp_path), device="cpu"),
        ["a small compiler", "a"],
    )
    torch.testing.assert_close(polyfuse.compile(model).encode(texts), model.encode(texts))
    assert graphs
