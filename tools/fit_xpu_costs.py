"""Fit the XPU target's cost model to a GPU, in two steps that share a file.

    python tools/fit_xpu_costs.py measure times.jsonl --seeds 10-14 --others    # on the GPU
    python tools/fit_xpu_costs.py fit times.jsonl --unseen 14                   # rewrites rates.py

`measure` adds the times of the tuner's candidates for each kernel of the sweep, and with `--others`
of the yardstick. For the test bench, give it `--target xpu_bench.target:BenchTarget --device cuda`,
with `tests` on `PYTHONPATH`.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from fitting import Measured, Timed, contents, each_workload, kernel_of, refit, run_once, seeds

from polyfuse.core.build import builds
from polyfuse.core.capture.backend import Backend
from polyfuse.core.ir.printer import to_text
from polyfuse.core.options import Options
from polyfuse.core.passes.flatten import fingerprint
from polyfuse.core.plugins import registry
from polyfuse.sdk import BuildError, Kernel, Schedule, sums_across_rows
from polyfuse.targets.xpu import costs, rates
from polyfuse.targets.xpu.layout import Layout
from polyfuse.targets.xpu.limits import Limits

BATCHES, LAUNCHES = 3, 3


def is_modelled(kernel: Kernel) -> bool:
    """Whether each of its launches is one static nest, in a layout that the rates alone rank."""
    if kernel.nodes or kernel.sizes or len(kernel.nests) != 1:
        return False
    return not sums_across_rows(kernel.nests[0])


def kernels_of(workload: object, device: torch.device, options: Options) -> list[Kernel]:
    programs = []
    backend = Backend(options, observer=lambda program, _: programs.append(program))
    run_once(workload, device, functools.partial(torch.compile, backend=backend, dynamic=False))
    return [step.built.kernel for program in programs for step in program.kernels]


def timed(schedule: Schedule, selected: registry.Selected, options: Options) -> Iterator[dict]:
    target = selected.target
    launchers = builds.build_all(selected, [target.emit(x) for x in schedule], options)
    for launch, launcher in zip(schedule, launchers, strict=True):
        if isinstance(launcher, BuildError):
            raise launcher
        tensors = [contents(buffer, target.device) for buffer in launch.kernel.buffers]
        arguments = [x.data_ptr() for x in tensors] + [1] * len(launch.kernel.arguments)

        def batch(launcher=launcher, arguments=arguments) -> None:
            for _ in range(LAUNCHES):
                launcher(*arguments)

        seconds = min(target.seconds(batch) for _ in range(BATCHES)) / LAUNCHES
        ((_, layout),) = launch.settings["nests"]
        yield {"kernel": to_text(launch.kernel), "layout": layout, "nanoseconds": seconds * 1e9}


def measure(args: argparse.Namespace) -> None:
    """Each line of the file has the schedules of one kernel."""
    options, seen = Options.resolve({"target": args.target, "strict": True}), set()
    selected = registry.select(args.target, args.device)
    target = selected.target
    with args.file.open("a", buffering=1) as log:
        for name, seed, workload in each_workload(args.seeds, args.others):
            for kernel in filter(is_modelled, kernels_of(workload, args.device, options)):
                if fingerprint(kernel) not in seen:
                    seen.add(fingerprint(kernel))
                    own = [[*timed(x, selected, options)] for x in target.schedules(kernel)]
                    line = {"workload": name, "seed": seed, "schedules": own}
                    print(json.dumps(line | {"limits": asdict(target.limits)}), file=log)
            print(name, flush=True)


def work_and_time(launch: dict, limits: Limits) -> Timed:
    kernel = kernel_of(launch["kernel"])
    model = costs.Model(kernel.nests[0], limits, kernel.alignment)
    return model.cost(Layout.of(**launch["layout"])).work, launch["nanoseconds"]


def measured(lines: list[dict]) -> Measured:
    kernels = [
        [[work_and_time(x, Limits(**line["limits"])) for x in own] for own in line["schedules"]]
        for line in lines
    ]
    return Measured(kernels, lambda work, trial: costs.seconds(work, trial) * 1e9)


def fit(args: argparse.Namespace) -> None:
    lines = [json.loads(line) for line in args.file.read_text().splitlines()]
    halves = [[x for x in lines if (x["seed"] in args.unseen) == kept] for kept in (False, True)]
    if not all(halves):
        raise SystemExit("--unseen must name some of the seeds that were measured, but not all")
    refit(rates, *map(measured, halves))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, steps = parser.add_argument, {step.__name__: step for step in (measure, fit)}
    add("step", choices=steps)
    add("file", type=Path)
    add("--seeds", type=seeds, default=seeds("10-14"), help="of the sweep, as in 10-14")
    add("--others", action="store_true", help="also time the yardstick's kernels and models")
    add("--target", default="xpu")
    add("--device", type=torch.device, default="xpu")
    add("--unseen", type=seeds, default=seeds("14"), help="seeds to test on, and not to fit")
    args = parser.parse_args()
    steps[args.step](args)


if __name__ == "__main__":
    main()
