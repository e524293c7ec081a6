"""The bench's speed as a share of the CUDA target's, in the GPU's time alone.

cd tests && python -m xpu_bench.speed workloads sweep
cd tests && python -m xpu_bench.speed heavy --only int4_mlp_1_row,decode_attention
"""

import argparse
import importlib
import statistics
import sys
from pathlib import Path

import torch

import polyfuse
from polyfuse.core.plugins import registry
from xpu_bench.target import BenchTarget

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks/yardstick"))
race, workloads = map(importlib.import_module, ("race", "workloads"))

NOT_MEMORY_BOUND = "handwritten_attention", "mlp_block", "tiny_call"
ROUNDS = 9


def measure(builder):
    """The least seconds of each target, and whether the bench's results are eager's."""
    torch.compiler.reset()
    clock, times = BenchTarget(torch.device("cuda", 0)), []
    for target in "cuda", "bench":
        runner = race.Runner("eager", builder, "cuda")
        runner.program = polyfuse.compile(runner.program, target=target, strict=True)
        if runner.work.train:  # Drawn on the GPU, which is quicker.
            result = runner.program(*runner.work.inputs)
            upstream = runner.upstream = torch.randn_like(result)
        runner.step()
        times.append(min(clock.seconds(runner.step) for _ in range(ROUNDS)))
    eager = race.Runner("eager", builder, "cuda")
    eager.upstream = upstream if runner.work.train else None
    return times, race.agrees(runner.outcome(), eager.outcome(), runner.error_limit, False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", choices=["workloads", "sweep", "heavy"])
    parser.add_argument("--only", help="workload names, separated by commas")
    arguments = parser.parse_args()
    if "workloads" not in arguments.files:
        workloads.KERNELS.clear()
    for file in arguments.files:
        importlib.import_module(file)
    names = [name for name in workloads.KERNELS if name not in NOT_MEMORY_BOUND]
    shares, wrong = [], []
    print(f"{'ms':32}{'cuda':>9}{'bench':>9}{'share':>7}")
    with registry.supplied("bench", BenchTarget):
        for name in arguments.only.split(",") if arguments.only else names:
            (theirs, ours), is_right = measure(workloads.KERNELS[name])
            shares.append(theirs / ours)
            wrong += [name] * (not is_right)
            row = f"{name:32}{theirs * 1e3:9.4f}{ours * 1e3:9.4f}{shares[-1]:7.2f}"
            print(row + " WRONG" * (not is_right), flush=True)
    print(f"geomean {statistics.geometric_mean(shares):.2f}x, worst {min(shares):.2f}x")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
