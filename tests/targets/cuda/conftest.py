"""Each test here runs in Triton's interpreter, and again, marked `gpu`, on a real GPU."""

import pytest
import torch

pytest.importorskip("triton")

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    return torch.device(request.param)


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=NEEDS_GPU)]
)
def slow_device(request):
    """For tests that build too many kernels for `make test`."""
    return torch.device(request.param)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have been replayed, one entry for each replay."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(graph), replay(graph))
    )
    return seen


@pytest.fixture
def insist(monkeypatch):
    """Makes the default schedule the best of those that pass a test, however long it takes."""
    from polyfuse.targets.cuda import schedules

    def on(passes):
        def schedule(kernel, gpu):
            return next(filter(passes, schedules.ranked(kernel, gpu, variety=8)))

        monkeypatch.setattr(schedules, "schedule", schedule)

    return on


@pytest.fixture
def agrees():
    """Runs IR text on the CUDA target and on the reference, compares, and gives the program."""
    from polyfuse.core.driver.compiler import CompiledProgram, Use
    from polyfuse.core.ir.parser import parse
    from polyfuse.core.options import Options
    from polyfuse.core.plugins import registry

    def compile_as_written(text, target, device):
        program, options = parse(text), Options.resolve({"strict": True})
        return CompiledProgram(program, program, registry.select(target, device), options, Use())

    def moved(x, device):
        return x.to(device, copy=True) if isinstance(x, torch.Tensor) else x

    def check(text, device, *calls, tolerance=0.0):
        ours = compile_as_written(text, "cuda", device)
        reference = compile_as_written(text, "reference", torch.device("cpu"))
        for inputs in calls:
            mine, theirs = ([moved(x, place) for x in inputs] for place in (device, "cpu"))
            got, want = [*ours(list(mine)), *mine], [*reference(list(theirs)), *theirs]
            for at, (g, w) in enumerate(zip(got, want, strict=True)):
                if isinstance(w, torch.Tensor):
                    _assert_close(g.cpu(), w, tolerance, f"tensor {at}")
        return ours

    return check


def _assert_close(got, want, tolerance, what):
    limit = tolerance if want.is_floating_point() else 0
    torch.testing.assert_close(
        got, want, rtol=limit, atol=limit, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
    if want.is_floating_point() and not tolerance:
        assert ((got.signbit() == want.signbit()) | want.isnan()).all(), f"{what}: sign of a zero"
