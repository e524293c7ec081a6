"""The examples' models in each size, and inputs for them."""

import wave
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from common import Setup
from PIL import Image

SENTENCES = [
    "The film starts slowly, but its last hour is the best thing I have seen all year.",
    "A dull, lifeless sequel.",
    "I expected to hate it, and I could not stop smiling.",
    "The plot is thin, and even the cast looks bored.",
]


class Model(NamedTuple):
    """`tiny` and `full` are what each size changes in the class's default configuration."""

    kind: str
    hub_name: str
    tiny: dict[str, Any]
    full: dict[str, Any]


def _layers(width: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner}
    return {**sizes, "num_hidden_layers": layers, "num_attention_heads": heads, **more}


def _both_halves(width: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"ffn_dim": inner, "layers": layers, "attention_heads": heads}
    halves = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()}
    return {"d_model": width, **halves, **more}


_WORDS = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
_T5 = {"decoder_start_token_id": 0}
_WHISPER = {"max_source_positions": 20, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
MODELS = {
    "gpt2": Model(
        "GPT2LMHeadModel",
        "openai-community/gpt2",
        {"n_embd": 32, "n_layer": 1, "n_head": 4, "initializer_range": 0.3, **_WORDS},
        {},
    ),
    "smollm2": Model(
        "LlamaForCausalLM",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        _layers(32, 48, 1, 4, num_key_value_heads=2, initializer_range=0.3, **_WORDS),
        _layers(576, 1536, 30, 9, num_key_value_heads=3, vocab_size=49152),
    ),
    "t5": Model(
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, **_T5, **_WORDS},
        _T5,
    ),
    "whisper": Model(
        "WhisperForConditionalGeneration",
        "openai/whisper-tiny",
        _both_halves(32, 48, 1, 4, init_std=0.3, **_WHISPER, **_WORDS),
        {},
    ),
    "bert": Model(
        "BertModel", "google-bert/bert-base-uncased", _layers(32, 48, 1, 4, **_WORDS), {}
    ),
    "minilm": Model(
        "BertModel",
        "sentence-transformers/all-MiniLM-L6-v2",
        _layers(24, 96, 2, 2, **_WORDS),
        _layers(384, 1536, 6, 12),
    ),
    "distilbert": Model(
        "DistilBertForSequenceClassification",
        "distilbert/distilbert-base-uncased",
        {"dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 4, **_WORDS},
        {},
    ),
    "resnet": Model("ResNetForImageClassification", "microsoft/resnet-50", _RESNET, {}),
    "vit": Model(
        "ViTForImageClassification",
        "google/vit-base-patch16-224",
        _layers(32, 48, 1, 4, image_size=32, patch_size=8),
        {},
    ),
    "detr": Model(
        "DetrForObjectDetection",
        "facebook/detr-resnet-50",
        _both_halves(32, 48, 1, 4, backbone_config=transformers.ResNetConfig(**_RESNET)),
        {"backbone_config": transformers.ResNetConfig()},
    ),
}


def model(name: str, setup: Setup) -> Any:
    """The model on the setup's device, in f32 and in eval mode."""
    entry = MODELS[name]
    kind = getattr(transformers, entry.kind)
    torch.manual_seed(0)
    if setup.size == "pretrained" and name == "detr":
        made = _detr_without_timm(kind, entry)
    elif setup.size == "pretrained":
        made = kind.from_pretrained(entry.hub_name, dtype=torch.float32)
    else:
        made = kind(kind.config_class(**getattr(entry, setup.size)))
    return made.eval().to(setup.place)


def _detr_without_timm(kind: Any, entry: Model) -> Any:
    """Its published ResNet is timm's. That of transformers differs only in its weights' names."""
    names = {r"model\.conv1": "model.embedder.embedder.convolution"}
    names[r"model\.bn1"] = "model.embedder.embedder.normalization"
    for stage in range(4):
        old, new = rf"layer{stage + 1}\.(\d)\.", rf"encoder.stages.{stage}.layers.\1."
        for n, part in enumerate(("convolution", "normalization")):
            names[rf"{old}downsample\.{n}"] = f"{new}shortcut.{part}"
            for layer in range(3):
                names[f"{old}{('conv', 'bn')[n]}{layer + 1}"] = f"{new}layer.{layer}.{part}"
    config = kind.config_class.from_pretrained(entry.hub_name)
    config.backbone_config = entry.full["backbone_config"]
    made, loading = kind.from_pretrained(
        entry.hub_name, config=config, key_mapping=names, output_loading_info=True
    )
    assert not loading["missing_keys"], loading["missing_keys"]
    return made


def text(name: str, setup: Setup, padding_side: str = "right") -> dict[str, torch.Tensor]:
    """A padded batch of the sentences. Without a tokenizer, each word is a random token."""
    if setup.size == "pretrained":
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name].hub_name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batch = tokenizer(SENTENCES, padding=True, padding_side=padding_side, return_tensors="pt")
        ids = batch["input_ids"]
        mask = batch["attention_mask"]
    else:
        rows = [torch.randint(3, _WORDS["vocab_size"], (len(s.split()),)) for s in SENTENCES]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=padding_side)
        mask = (ids != 0).long()
    return {"input_ids": ids.to(setup.place), "attention_mask": mask.to(setup.place)}


def pictures(setup: Setup, count: int) -> torch.Tensor:
    """A batch with values around 0. The setup's picture, if it has one, comes first."""
    side = 32 if setup.size == "tiny" else 224
    batch = torch.randn(count, 3, side, side)
    if setup.picture:
        pixels = np.array(Image.open(setup.picture).convert("RGB").resize((side, side)))
        batch[0] = torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1
    return batch.to(setup.place)


def spectrogram(setup: Setup, frames: int) -> torch.Tensor:
    """Whisper's input for the setup's speech, or for a second of noise."""
    sound = torch.randn(16_000) / 10
    if setup.speech:
        with wave.open(setup.speech) as file:
            if (file.getsampwidth(), file.getnchannels()) != (2, 1):
                raise ValueError(f"{setup.speech} is not 16-bit mono")
            samples = torch.frombuffer(bytearray(file.readframes(-1)), dtype=torch.int16) / 2**15
            sound = F.interpolate(samples[None, None], None, 16_000 / file.getframerate()).flatten()
    extract = transformers.WhisperFeatureExtractor()
    features = extract(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    return features[..., :frames].contiguous().to(setup.place)
