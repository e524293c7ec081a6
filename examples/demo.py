"""Compile a pretrained sentiment classifier, and compare it with eager PyTorch.

Set POLYFUSE_TARGET to try another target; `polyfuse targets` lists them.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import polyfuse

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "The film starts slowly, but its last hour is the best thing I have seen all year.",
    "A dull, lifeless sequel that wasted my evening.",
    "I expected to hate it, and I could not stop smiling.",
    "The plot is thin, the jokes are stale, and even the cast looks bored.",
]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(*contenders: Callable[[], object]) -> list[float]:
    """The median time of each. They take turns, for about five seconds."""
    rounds = [[seconds(work) for work in contenders]]
    while len(rounds) < 100 and sum(map(sum, rounds)) < 5:
        rounds.append([seconds(work) for work in contenders])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


@torch.no_grad()
def main() -> int:
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    batch = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")

    fast = polyfuse.compile(model)
    print(f"Compiling {MODEL} ...", flush=True)
    first_call = seconds(lambda: fast(**batch))

    logits, expected = fast(**batch).logits, model(**batch).logits
    print()
    for sentence, chances in zip(SENTENCES, logits.softmax(-1), strict=True):
        label = model.config.id2label[int(chances.argmax())]
        print(f"  {label} {chances.max():6.1%}  {sentence}")

    report = polyfuse.explain(model, **batch)
    eager_time, fast_time = race(lambda: model(**batch), lambda: fast(**batch))
    agrees = torch.allclose(logits, expected, rtol=1e-4, atol=1e-4)
    difference = (logits - expected).abs().max()
    print(f"\n{report.summary()}")
    print(f"Agrees with eager: {'yes' if agrees else 'NO'} (largest difference {difference:.1e})")
    print(f"First call: {first_call:.1f} s")
    print(f"Eager:      {eager_time * 1e3:.1f} ms")
    print(f"Polyfuse:   {fast_time * 1e3:.1f} ms ({eager_time / fast_time:.2f}x)")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
