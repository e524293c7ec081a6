"""Tokens a second of SmolLM2's greedy decoding with a static cache, beside Inductor's."""

import copy
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import common
import torch
import transformers
import zoo

import polyfuse

Prompt = dict[str, torch.Tensor]
BATCHES = {"1": 1, "4": 4}
TOKENS, ROUNDS = 32, 5


def contenders(model: Any, setup: common.Setup) -> dict[str, Any]:
    mode = "reduce-overhead" if setup.place.type == "cuda" else None
    inductor = copy.deepcopy(model)
    inductor.forward = torch.compile(inductor.forward, mode=mode)
    fast = polyfuse.compile(copy.deepcopy(model), mode=mode, **setup.options)
    return {"eager": model, "inductor": inductor, "polyfuse": fast}


def static_cache(model: Any, prompt: Prompt) -> transformers.StaticCache:
    """Allocated here: made in a call that Inductor records, the next replay would overwrite it."""
    config, (batch, length) = model.config, prompt["input_ids"].shape
    cache = transformers.StaticCache(config, max_cache_len=length + TOKENS)
    sizes = batch, config.num_key_value_heads, config.head_dim
    cache.early_initialization(*sizes, model.dtype, model.device)
    return cache


def generated(model: Any, prompt: Prompt, cache: transformers.StaticCache) -> tuple[Any, float]:
    """The tokens, and the seconds that they took, the prompt's pass included."""
    cache.reset()
    start = time.perf_counter()
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    settings = {"do_sample": False, "past_key_values": cache, "disable_compile": True}
    tokens = model.generate(**prompt, **lengths, **settings).tolist()  # This waits for a GPU.
    return tokens, time.perf_counter() - start


def main() -> None:
    setup, names = common.command_line(BATCHES, __doc__)
    model, sentences = zoo.model("smollm2", setup), zoo.text("smollm2", setup, "left")
    print(f"{'batch':<8}{'eager':>10}{'inductor':>10}{'polyfuse':>10}")
    for name in names:
        torch.compiler.reset()
        models = contenders(model, setup).values()
        prompt = {key: rows[: BATCHES[name]] for key, rows in sentences.items()}
        runs = [(each, prompt, static_cache(model, prompt)) for each in models]
        rounds = [[generated(*run) for run in runs] for _ in range(2 + ROUNDS)]
        (want, _), *_, (got, _) = rounds[-1]
        assert got == want, "the tokens are not eager's"
        times = [median(seconds for _, seconds in own) for own in zip(*rounds[2:], strict=True)]
        print(f"{name:<8}", *(f"{BATCHES[name] * TOKENS / t:10.1f}" for t in times), sep="")


if __name__ == "__main__":
    main()
