"""The bench's speed as a share of the CUDA target's, in the GPU's time alone.

cd tests && python -m xpu_bench.speed workloads sweep --seeds 3 4 5
cd tests && python -m xpu_bench.speed heavy --only int4_mlp_1_row,decode_attention
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import polyfuse
from polyfuse.core.plugins import registry
from xpu_bench.target import BenchTarget

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.insert(0, str(BENCHMARKS))
turns, race = map(importlib.import_module, ("turns", "race"))

NOT_MEMORY_BOUND = "handwritten_attention", "mlp_block", "tiny_call"
ROUNDS = 9


def kernels(file, seed):
    path = None if file == "workloads" else BENCHMARKS / "yardstick" / f"{file}.py"
    return turns.suite("kernels", path, seed)


def runners(builder):
    """Eager's, the CUDA target's and the bench's, each of which has run once."""
    torch.compiler.reset()
    with torch.device("cuda"):  # Drawing the inputs on the CPU takes longer than all the rest.
        eager, *compiled = (race.Runner("eager", builder, "cuda") for _ in range(3))
    if eager.work.train:
        eager.upstream = torch.randn_like(eager.program(*eager.work.inputs))
    for runner, target in zip(compiled, ("cuda", "bench"), strict=True):
        runner.program = polyfuse.compile(runner.program, target=target, strict=True)
        runner.upstream = eager.upstream
        torch.cuda.empty_cache()
        runner.step()
    return eager, *compiled


def measure(job, all_are_compiled, turn):
    """The least seconds of each target, and whether the bench's results are eager's."""
    file, seed, name = job
    with registry.supplied("bench", BenchTarget):
        try:
            eager, theirs, ours = runners(kernels(file, seed)[name])
            torch.cuda.synchronize()
        finally:
            all_are_compiled.wait()
        with turn:
            clock = BenchTarget(torch.device("cuda", 0))
            times = [min(clock.seconds(x.step) for _ in range(ROUNDS)) for x in (theirs, ours)]
            is_right = race.agrees(ours.outcome(), eager.outcome(), ours.error_limit, False)
            del eager, theirs, ours
            torch.cuda.empty_cache()
    return *times, is_right


def measured(jobs, at_once):
    """Several workloads compile at once, and are then timed one by one."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as shared, ProcessPoolExecutor(at_once, context) as pool:
        for start in range(0, len(jobs), at_once):
            batch = jobs[start : start + at_once]
            barrier, turn = shared.Barrier(len(batch)), shared.Lock()
            yield from [*pool.map(partial(measure, all_are_compiled=barrier, turn=turn), batch)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", choices=["workloads", "sweep", "heavy"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the sweep's shapes")
    parser.add_argument("--only", help="workload names, separated by commas")
    parser.add_argument("--jobs", type=int, default=16, help="workloads on the GPU at once")
    arguments = parser.parse_args()
    jobs = [
        (file, seed, name)
        for file in arguments.files
        for seed in (arguments.seeds if file == "sweep" else [None])
        for name in kernels(file, seed)
        if (name in arguments.only.split(",") if arguments.only else name not in NOT_MEMORY_BOUND)
    ]
    shares, are_right = {}, []
    print(f"{'ms':32}{'cuda':>9}{'bench':>9}{'share':>7}")
    results = zip(jobs, measured(jobs, arguments.jobs), strict=True)
    for (file, _, name), (theirs, ours, is_right) in results:
        shares.setdefault(file, []).append(theirs / ours)
        are_right.append(is_right)
        row = f"{name:32}{theirs * 1e3:9.4f}{ours * 1e3:9.4f}{theirs / ours:7.2f}"
        print(row + " WRONG" * (not is_right), flush=True)
    for file, found in shares.items():
        print(f"{file}: geomean {statistics.geometric_mean(found):.2f}x, worst {min(found):.2f}x")
    return not all(are_right)


if __name__ == "__main__":
    sys.exit(main())
