"""Greedy generation with a growing or a static KV cache: GPT-2, SmolLM2, T5 and Whisper."""

import copy
from functools import partial

import torch
import zoo
from common import Setup, agree, main

import polyfuse

TOKENS = 12


def generate(name: str, cache: str, setup: Setup) -> float:
    model = zoo.model(name, setup)
    if name == "whisper":
        inputs = {"input_features": zoo.spectrogram(setup, 2 * model.config.max_source_positions)}
    else:
        inputs = zoo.text(name, setup, "right" if model.config.is_encoder_decoder else "left")

    fast = polyfuse.compile(copy.deepcopy(model), **setup.options)
    if model.config.is_encoder_decoder:
        # `generate` calls the encoder by itself, and not through the model's `forward`.
        halves = fast.base_model
        halves.encoder = polyfuse.compile(halves.encoder, **setup.options)

    settings = {
        "max_new_tokens": TOKENS,
        "do_sample": False,
        "cache_implementation": cache,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    got = fast.generate(**inputs, **settings)
    want = model.generate(**inputs, **settings, disable_compile=True)
    assert torch.equal(got.sequences, want.sequences), "the tokens are not eager's"
    return agree(torch.stack(got.logits), torch.stack(want.logits))


CASES = {
    f"{name}-{label}": partial(generate, name, cache)
    for name in ("gpt2", "smollm2", "t5", "whisper")
    for label, cache in (("growing", "dynamic"), ("static", "static"))
}

if __name__ == "__main__":
    main(CASES, __doc__)
