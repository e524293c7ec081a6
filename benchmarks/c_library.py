"""The programs of examples/c beside `polyfuse.load`, and MiniLM's start beside ONNX Runtime's.

make -C examples/c
python c_library.py runs minilm resnet smollm2
python c_library.py start --onnx-runtime PREFIX     as conda-forge's onnxruntime-cpp installs it
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download

import polyfuse

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path[:0] = [str(EXAMPLES), str(EXAMPLES / "c")]

import models  # noqa: E402
from common import Setup, agree  # noqa: E402

ROUNDS, STARTS = 3, 11
REPEATS = {"minilm": 200, "resnet": 20, "smollm2": 2}
# ONNX Runtime's default, and the settings under which it does the least before it answers.
LEVELS = {"by default": 99, "with no optimising or packing": 0}


def runs(example: Any) -> None:
    """The least time of several rounds, in which the two take turns."""
    loaded, repeats = polyfuse.load(example.file), REPEATS[example.name]

    def answer() -> None:
        loaded.reset()
        example.answer(loaded)

    in_c, in_python = [], []
    for _ in range(ROUNDS):
        in_python.append(1e3 * min(timeit.repeat(answer, number=1, repeat=repeats)))
        time.sleep(0.1)  # OpenMP's threads spin for a while.
        in_c.append(float(example.run(REPEATS=str(repeats)).stderr.split()[0]))
    size = (example.folder / f"lib{example.name}.so").stat().st_size
    print(
        f"{example.name}: {min(in_c):.2f} ms from C, {min(in_python):.2f} ms through polyfuse.load"
        f"{' (rebuilt)' * loaded.rebuilt}; the library has {size / 1e6:.2f} MB"
    )


def first_answer(command: Sequence[object], example: Any) -> float:
    """Milliseconds from before the process starts until it has printed the right embedding."""
    words, start = [*map(str, command)], time.perf_counter()
    with subprocess.Popen(words, cwd=example.folder, env={}, stdout=subprocess.PIPE) as child:
        line, taken = child.stdout.readline(), time.perf_counter() - start
    got = torch.tensor([*map(float, line.split())])
    agree(got / got.norm(), example.wanted)
    return 1e3 * taken


def start(example: Any, prefix: Path) -> None:
    onnx = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    example.wanted = example.answer(example.model)
    with tempfile.TemporaryDirectory() as folder:
        header, program = next(prefix.rglob("onnxruntime_c_api.h")), Path(folder, "onnx_embed")
        linking = f"-L{prefix / 'lib'}", f"-Wl,-rpath,{prefix / 'lib'}", "-lonnxruntime"
        source = Path(__file__).with_name("onnx_embed.c")
        subprocess.run(
            ["cc", "-O2", f"-I{header.parent}", source, *linking, "-o", program], check=True
        )
        tokens = example.ids[0].tolist()
        commands = {f"ONNX Runtime {x}": [program, onnx, n, *tokens] for x, n in LEVELS.items()}
        commands["Polyfuse"] = example.command
        times = [[first_answer(x, example) for x in commands.values()] for _ in range(STARTS)]
    for name, some in zip(commands, zip(*times, strict=True), strict=True):
        print(f"{name}: answers after {statistics.median(some):.1f} ms (median of {STARTS})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=("runs", "start"))
    parser.add_argument("names", nargs="*", default=[*REPEATS])
    parser.add_argument("--built", type=Path, default=EXAMPLES / "c/build/pretrained")
    parser.add_argument("--onnx-runtime", type=Path, default=Path(sys.prefix))
    given = parser.parse_args()
    if given.task == "start":
        start(models.MiniLM(Setup("pretrained"), given.built), given.onnx_runtime.resolve())
    else:
        for name in given.names:
            runs(models.EXAMPLES[name](Setup("pretrained"), given.built))
