"""One forward pass: BERT and MiniLM on a padded batch; ResNet-50, ViT and DETR on pictures."""

from functools import partial

import torch
import zoo
from common import Setup, agree, main

import polyfuse


@torch.inference_mode()
def encode(name: str, setup: Setup) -> float:
    model = zoo.model(name, setup)
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": zoo.pictures(setup, 2)}
    else:
        inputs = zoo.text(name, setup)

    fast = polyfuse.compile(model, **setup.options)

    got, want = fast(**inputs), model(**inputs)
    return max(agree(got[key], value) for key, value in want.items() if torch.is_tensor(value))


CASES = {name: partial(encode, name) for name in ("bert", "minilm", "resnet", "vit", "detr")}

if __name__ == "__main__":
    main(CASES, __doc__)
