"""An application that knows nothing of Polyfuse: `python planted_app.py NAME` runs one model.

Each is a small one of a published architecture, with the operations in which one of the five
failures behind the guarantees was met.
"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

SMALL = {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_encoder():
    """Stable Diffusion's, which pools at the argmax of 77 tokens."""
    from transformers import CLIPTextConfig, CLIPTextModel

    config = CLIPTextConfig(**SMALL, intermediate_size=32, bos_token_id=0, eos_token_id=2)
    return CLIPTextModel(config).eval().requires_grad_(False), torch.full((2, 77), 98)


def masked_language_model():
    """A layer norm reduces over embeddings as it reads their int64 indices."""
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**SMALL, intermediate_size=32))
    return model.eval().requires_grad_(False), torch.randint(90, (2, 9))


def image_generator():
    """CycleGAN's residual block, trained in fp16."""

    def half(*last):
        return nn.ReflectionPad2d(1), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), *last

    return nn.Sequential(*half(nn.ReLU()), *half()).half(), torch.randn(2, 4, 9, 9).half()


class Recommender(nn.Module):
    """DLRM's layers, and its products of each pair of features, written out."""

    def __init__(self):
        super().__init__()
        self.bottom, self.top = nn.Linear(13, 5 * 24), nn.Linear(5 * 5, 1)

    def forward(self, dense):
        features = self.bottom(dense).relu().view(-1, 5, 24)
        pairs = (features[:, :, None] * features[:, None]).sum(-1)
        return self.top(pairs.flatten(1)).sigmoid()


def recommender():
    return Recommender().requires_grad_(False), torch.randn(201, 13)


class Decoder(nn.Module):
    """The end of a diffusion pipeline, which looks for NaNs in its fp16 image."""

    def __init__(self):
        super().__init__()
        self.out = nn.Conv2d(4, 1, 3, padding=1)

    def forward(self, latents):
        image = F.interpolate(self.out(F.silu(latents)), size=1024)[0]
        return image, image.isnan().any()


def image_decoder():
    return Decoder().half().requires_grad_(False), torch.randn(1, 4, 16, 16).half()


if __name__ == "__main__":
    torch.manual_seed(0)
    model, example = globals()[sys.argv[1]]()
    result = torch.compile(model)(example)
    if isinstance(result, torch.Tensor) and result.requires_grad:
        result.backward(torch.randn_like(result))
    print("finished")
