"""How long it takes to start.

    python starting.py calls bert resnet50     first calls, cold and warm, beside Inductor's
    python starting.py export bert             from `load` to the first answer
    python starting.py scaling 2000 20000      compile time and memory, for a chain and a fan
    python starting.py imports                 what `import polyfuse` adds to `import torch`

Each figure comes from a new process, and a cold one has empty caches.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

YARDSTICK = Path(__file__).with_name("yardstick")


def child(*command: object, cache: str) -> list[str]:
    folders = ["POLYFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"]
    variables = {**os.environ, **dict.fromkeys(folders, cache)}  # Inductor keeps headers in TMPDIR.
    command = [sys.executable, *map(str, command)]
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.split()


def inner(function: Callable[..., None], *arguments: object, cache: str) -> list[float]:
    return [float(x) for x in child(__file__, function.__name__, *arguments, cache=cache)]


def calls(names: list[str], device: str) -> None:
    print(f"{'seconds':12}    floor  inductor cold, warm  polyfuse cold, warm   cold*   warm")
    for name in names:
        times = []
        for contender, runs in [("aot_eager", 1), ("inductor", 2), ("polyfuse", 2)]:
            race = YARDSTICK / "race.py", "models", contender, "--only", name, "--device", device
            with tempfile.TemporaryDirectory() as cache:
                times += [float(child(*race, "--first-call", cache=cache)[-1]) for _ in range(runs)]
        floor, their_cold, their_warm, cold, warm = times
        shares = (cold - floor) / (their_cold - floor), warm / their_warm
        print(f"{name:12}", *(f"{t:9.2f}" for t in times), *(f"{s:7.2f}" for s in shares))
    print("The last two are shares of Inductor's time; * counts only the time above the floor.")


def export(names: list[str], device: str) -> None:
    for name in names:
        with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as empty:
            (seconds,) = inner(write, name, cache, "--device", device, cache=cache)
            load, first, later = inner(answer, cache, "--device", device, cache=empty)
        print(
            f"{name}: export {seconds:.1f} s; load {load:.2f} s, and answers after {first:.2f} s;"
        )
        print(f"  a later call takes {later:.2f} s")


def write(arguments: list[str], device: str) -> None:
    import torch

    import polyfuse

    name, folder = arguments
    sys.path.insert(0, str(YARDSTICK))
    work = __import__("workloads").MODELS[name](device)
    start = time.perf_counter()
    polyfuse.export(work.program, work.inputs, Path(folder, "model.pf"), strict=True)
    print(time.perf_counter() - start)
    with torch.no_grad():
        torch.save((work.inputs, work.program(*work.inputs)), Path(folder, "example"))


def answer(arguments: list[str], device: str) -> None:
    import torch

    import polyfuse

    (folder,), wait = arguments, getattr(torch, device).synchronize
    inputs, want = torch.load(Path(folder, "example"))
    start = time.perf_counter()
    loaded = polyfuse.load(Path(folder, "model.pf"))
    times = [time.perf_counter() - start]
    for _ in range(2):
        got = loaded(*inputs)
        wait()
        times.append(time.perf_counter() - start)
    limit = 1e-3 if device == "cpu" else 5e-2
    assert not loaded.rebuilt and (got - want).float().norm() <= limit * want.float().norm()
    print(times[0], times[1], times[2] - times[1])


def scaling(counts: list[str], device: str) -> None:
    for form in ("chain", "fan"):
        before = None
        for count in counts:
            with tempfile.TemporaryDirectory() as cache:
                now = inner(grow, form, count, "--device", device, cache=cache)
            line = f"{form:6}{count:>7} operators: {now[0]:6.1f} s of CPU, {now[1]:5.0f} MB"
            growth = before and f" ({now[0] / before[0]:.1f} and {now[1] / before[1]:.1f} times)"
            print(line + (growth or ""), flush=True)
            before = now


def operators(form: str, count: int) -> Callable[[Any], Any]:
    """Pointwise operators, with a reduction at every tenth."""

    def block(x: Any, number: int) -> Any:
        y = ((x * (1 + number % 7)).sin() + x).tanh() * 0.5
        return (y - y.amax(-1, keepdim=True)).abs().sqrt() + x.detach()

    def chain(x: Any) -> Any:
        for number in range(count // 10):
            x = block(x, number).cos()
        return x

    def fan(x: Any) -> list[Any]:
        return [block(x + number, number) for number in range(count // 10)]

    return {"chain": chain, "fan": fan}[form]


def grow(arguments: list[str], device: str) -> None:
    """From the ATen graph on, since tracing is not Polyfuse's."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    from polyfuse.core.capture.translate.translator import Translator
    from polyfuse.core.driver.compiler import compile_program
    from polyfuse.core.options import Options
    from polyfuse.core.plugins import registry

    def used() -> tuple[float, float]:
        own, builds = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(x.ru_utime + x.ru_stime for x in (own, builds)), own.ru_maxrss / 1024

    function, x = operators(arguments[0], int(arguments[1])), torch.randn(8, 64, device=device)
    graph, options = make_fx(function, tracing_mode="fake")(x), Options.resolve({"strict": True})
    selected = registry.select(None, x.device)
    before = used()
    program = Translator(graph, x.device, selected.target, options).program()
    compile_program(program, selected, options)([x])
    print(*(after - start for after, start in zip(used(), before, strict=True)))


def imports(_: list[str], device: str) -> None:
    text = "import torch; from time import perf_counter as now\n"
    text += "start = now(); import polyfuse; print(now() - start)"
    with tempfile.TemporaryDirectory() as cache:
        print(f"import polyfuse adds {float(child('-c', text, cache=cache)[0]) * 1e3:.1f} ms")


if __name__ == "__main__":
    tasks = {f.__name__: f for f in (calls, export, scaling, imports, write, answer, grow)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    tasks[given.task](given.arguments, given.device)
