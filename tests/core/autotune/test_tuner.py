import pytest
import torch

from polyfuse.core.autotune import tuner
from polyfuse.core.build.workshop import CompilerDied
from polyfuse.core.errors import BuildError, PolyfuseWarning
from polyfuse.core.ir.parser import parse
from polyfuse.core.options import Options
from polyfuse.core.passes.flatten import flatten
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.sdk import Launch, Source

TEXT = """
kernel k(x: f32[n], counts: i64[8], at: i64[n]) -> (y: f32[n]):
  parallel i < n:
    y[i] = x[i] * f32(2.0)
    x[i] = x[i] + 1.0
    k = position(at[i], 8)
    counts[k] add= i64(1)
"""


def racing(*candidates):
    """A target whose candidates are (seconds, flaw), on a clock of its own."""

    class Racing(ReferenceTarget):
        clock, measurements = 0, 0

        def schedules(self, kernel):
            return [[Launch(kernel, {"cost": cost, "flaw": flaw})] for cost, flaw in candidates]

        def emit(self, launch):
            return Source("k", super().emit(launch).text, facts=launch.settings)

        def build(self, sources, workshop):
            if any(source.facts["flaw"] == "unbuildable" for source in sources):
                raise BuildError("refused")
            if any(source.facts["flaw"] == "hangs" for source in sources):
                raise CompilerDied("did not finish")
            return super().build(sources, workshop)

        def load(self, source, artifact):
            run = super().load(source, artifact)

            def launch(*arguments):
                run(*arguments)
                Racing.clock += source.facts["cost"]
                if source.facts["flaw"] == "wrong":
                    arguments[1][-1] += 1

            return launch

        def seconds(self, work):
            Racing.clock, Racing.measurements = 0, Racing.measurements + 1
            work()
            return Racing.clock

    return Racing


def winner(target, folder, mode="max-autotune", **more):
    with registry.supplied("racing", target):
        selected = registry.select("racing", torch.device("cpu"))
        options = Options(mode=mode, cache_dir=str(folder), **more)
        flat = flatten(parse(TEXT).steps[0], selected.target.capabilities(), specialise=True)
        ((launch,),) = tuner.choose([flat], selected, options)
    return launch.settings["cost"]


def test_the_default_mode_measures_nothing(tmp_path):
    target = racing((5, None), (1, None))
    assert winner(target, tmp_path, "default") == 5
    assert target.measurements == 0


def test_the_fastest_wins_and_is_remembered(tmp_path):
    candidates = (5, None), (2, None), (1, "unbuildable"), (3, None)
    assert winner(racing(*candidates), tmp_path) == 2
    again = racing(*candidates)
    assert winner(again, tmp_path) == 2
    assert again.measurements == 0


@pytest.mark.parametrize("wrong", [0, 1])
def test_a_candidate_that_disagrees_is_rejected_even_if_it_is_the_default(tmp_path, wrong):
    candidates = [(5, None), (4, None)]
    candidates.insert(wrong, (1, "wrong"))
    with pytest.warns(PolyfuseWarning, match=rf"rejected schedules \[{wrong}\]"):
        assert winner(racing(*candidates), tmp_path) == 4


@pytest.mark.parametrize(("value", "agrees"), [("x[i] * 2.0", False), ("f32(bf16(x[i]))", True)])
def test_results_may_differ_by_the_coarsest_rounding_in_the_kernel(value, agrees):
    text = f"kernel k(x: f32[4]) -> (y: f32[4]):\n  parallel i < 4:\n    y[i] = {value}\n"
    (kernel,), y = parse(text).steps, torch.ones(4)
    assert tuner.agree(kernel, [y], [y + 2**-7]) == agrees
    assert not tuner.agree(kernel, [y], [y + 0.25])


def test_tuning_draws_none_of_the_users_random_numbers(tmp_path):
    state = torch.get_rng_state()
    winner(racing((2, None), (1, None)), tmp_path)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("flaws", [(None, "hangs"), ("unbuildable", "unbuildable")])
def test_a_contest_that_some_could_not_enter_is_held_again(tmp_path, flaws):
    candidates = list(zip((5, 1), flaws, strict=True))
    assert winner(racing(*candidates), tmp_path) == 5
    mended = racing(*candidates)
    mended.build = ReferenceTarget.build
    assert winner(mended, tmp_path, build_timeout=1000) == 1
