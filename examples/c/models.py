"""Exports the C examples' models, and checks what those programs print against eager PyTorch."""

import argparse
import functools
import string
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import quantised
import torch
import transformers
import zoo
from common import Setup, agree
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import polyfuse

Model = Callable[..., torch.Tensor]


class Example:
    """A model, the files that its C program reads, and what that program should print."""

    name: str
    command: Sequence[str]

    def __init__(self, setup: Setup, out: Path) -> None:
        self.setup, self.file, self.folder = setup, out / f"{self.name}.pf", out / self.name
        self.is_pretrained = setup.size == "pretrained"
        self.model = self.wrapped(zoo.model(self.name, setup).requires_grad_(False))

    def wrapped(self, model: Any) -> Any:
        raise NotImplementedError

    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(zoo.MODELS[self.name].hub_name)

    def write_words(self, words: Sequence[bytes]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "words").write_bytes(b"".join(x.replace(b"\0", b"") + b"\0" for x in words))

    def save(self, inputs: Any, **options: Any) -> None:
        polyfuse.export(self.model, inputs, self.file, target=self.setup.target, **options)

    def run(self, **variables: str) -> subprocess.CompletedProcess[bytes]:
        """With no environment but these variables, so that no path leads to Python or torch."""
        return subprocess.run(
            self.command, cwd=self.folder, env=variables, capture_output=True, check=True
        )


class Embedder(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((states * mask[..., None]).sum(1))


class MiniLM(Example):
    name, command = "minilm", ("./embed", zoo.SENTENCES[0])
    _PIECES = (start + letter for start in ("", "##") for letter in string.ascii_lowercase)
    _TINY = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", ",", ".", *_PIECES)

    def wrapped(self, model: Any) -> Any:
        vocabulary = {word: number for number, word in enumerate(self._TINY)}
        own = self.tokenizer() if self.is_pretrained else transformers.BertTokenizer(vocabulary)
        self.words = own.convert_ids_to_tokens(range(len(own)))
        self.ids = own(self.command[1], return_tensors="pt").input_ids
        return Embedder(model)

    def export(self) -> None:
        self.write_words([word.encode() for word in self.words])
        ids = self.ids.repeat(2, 1)  # A size that is to vary must not be 1 in the example.
        self.save((ids, torch.ones_like(ids)), dynamic=True)

    def answer(self, model: Model) -> Any:
        return model(self.ids, torch.ones_like(self.ids))[0]

    def check(self, printed: bytes) -> str:
        error = agree(torch.tensor([*map(float, printed.split())]), self.answer(self.model))
        return f"agrees with eager to {error:.1e}"


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]))
        self.deviation = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        image = ((pixels / 255 - self.mean) / self.deviation).permute(2, 0, 1)
        return self.network(image[None]).logits[0].softmax(0)


class ResNet(Example):
    name, command = "resnet", ("./classify", "picture.ppm")

    def wrapped(self, model: Any) -> Any:
        self.labels = [model.config.id2label[n].encode() for n in range(model.config.num_labels)]
        return Classifier(model)

    def export(self) -> None:
        self.write_words(self.labels)
        side = 32 if self.setup.size == "tiny" else 224
        picture = Image.open(self.setup.picture).convert("RGB") if self.setup.picture else _dial()
        ImageOps.fit(picture, (side, side)).save(self.folder / self.command[1])
        self.save(self.pixels, freezing=True)

    @functools.cached_property
    def pixels(self) -> torch.Tensor:
        return torch.from_numpy(np.array(Image.open(self.folder / self.command[1])))

    def answer(self, model: Model) -> Any:
        return model(self.pixels).max(0)

    def check(self, printed: bytes) -> str:
        (probability, label), want = printed.strip().split(b" ", 1), self.answer(self.model)
        assert label == self.labels[want.indices], f"eager says {self.labels[want.indices]!r}"
        error = agree(torch.tensor(float(probability)), want.values)
        return f"{label.decode()!r}, and agrees with eager to {error:.1e}"


def _dial() -> Image.Image:
    picture = Image.new("RGB", (448, 448), "tan")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((40, 40, 408, 408), "white", "black", 14)
    for hour, angle in enumerate(np.arange(1, 13) * np.pi / 6, 1):
        place = 224 + 140 * np.sin(angle), 224 - 140 * np.cos(angle)
        pen.text(place, str(hour), "black", anchor="mm", font_size=40)
    pen.line((150, 180, 224, 224, 320, 160), "black", 9)
    return picture


class SmolLM2(Example):
    name, command = "smollm2", ("./generate", "What is the capital of France?", "32")
    _TINY = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "\n", *map(chr, range(32, 127)))

    def wrapped(self, model: Any) -> Any:
        question = f"user\n{self.command[1]}"
        parts = "<|im_start|>", question, "<|im_end|>", "\n", "<|im_start|>", "assistant\n"
        if self.is_pretrained:
            tokenizer = self.tokenizer()
            self.words = [*map(_as_bytes, tokenizer.convert_ids_to_tokens(range(len(tokenizer))))]
            self.prompt = tokenizer("".join(parts)).input_ids
        else:
            self.words = [word.encode() for word in self._TINY]
            self.words += [b""] * (model.config.vocab_size - len(self.words))
            pieces = [x for part in parts for x in ([part] if part in self._TINY else part)]
            self.prompt = [*map(self._TINY.index, pieces)]
        quantised.by_hand(model)
        model.generation_config.update(use_cache=True, cache_implementation="static")
        return TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=512)

    def export(self) -> None:
        self.write_words(self.words)
        self.save(_tokens(self.prompt, 0), dynamic=True)

    def answer(self, model: Model) -> Any:
        tokens, first = list(self.prompt), 0
        for _ in range(int(self.command[2])):
            best = int(model(**_tokens(tokens, first))[0, -1].argmax())
            if self.words[best] == b"<|im_end|>":
                break
            first, tokens = len(tokens), [*tokens, best]
        return b"".join(self.words[token] for token in tokens[len(self.prompt) :])

    def check(self, printed: bytes) -> str:
        want = self.answer(self.model)
        assert printed[:-1] == want, f"it printed {printed!r}, but eager says {want!r}"
        return f"{printed[:-1].decode(errors='replace')!r}, as eager does"


def _tokens(tokens: Sequence[int], first: int) -> dict[str, torch.Tensor]:
    positions = torch.arange(first, len(tokens))
    return {"input_ids": torch.tensor([tokens[first:]]), "cache_position": positions}


_UNSEEN = [*range(33), *range(127, 161), 173]


def _as_bytes(token: str) -> bytes:
    """Byte-level BPE spells the bytes that do not print as the characters from 256 on."""
    return bytes(_UNSEEN[ord(x) - 256] if ord(x) > 255 else ord(x) for x in token)


EXAMPLES = {kind.name: kind for kind in (MiniLM, ResNet, SmolLM2)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("export", "check"))
    parser.add_argument("names", nargs="+", choices=EXAMPLES)
    parser.add_argument("--size", choices=("tiny", "pretrained"), default="tiny")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--picture")
    given = parser.parse_args()
    for name in given.names:
        example = EXAMPLES[name](Setup(given.size, picture=given.picture), given.out)
        if given.task == "export":
            example.export()
        else:
            print(f"{name}: {example.check(example.run().stdout)}")
