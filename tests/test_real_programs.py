"""The programs in examples/, in their tiny size. Each checks itself against eager PyTorch."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from processes import python

import polyfuse

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "benchmarks"))

import real_programs  # noqa: E402, I001
import quantised  # noqa: E402
import zoo  # noqa: E402
from common import Setup  # noqa: E402

CASES = real_programs.one_process_cases()
QUICK = "smollm2-static resnet data-dependent-sizes control-flow extensions".split()
SLOW = "t5-growing stable-diffusion train-distilbert-checkpointed train-resnet-fp32".split()
SLOW += ["packed-documents", "fifty-shapes", "recommender", "gradient-penalty", "physics-informed"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", [*QUICK, *map(slow, SLOW)])
def test_example(name):
    _, report = real_programs.observed(CASES[name], Setup())
    assert not report.fallbacks or name == "extensions"
    assert not report.graph_breaks or name.startswith("train")  # An optimizer's step has one.


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_example_on_a_gpu(name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        _, report = real_programs.observed(CASES[name], Setup(device="cuda"))
    assert not report.fallbacks or name == "extensions"


@pytest.mark.slow
def test_two_ranks_match_one_process_and_share_a_cache(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    program = "--nproc-per-node=2", ROOT / "examples/several_processes.py"
    done = python(*torchrun, *program, env={"POLYFUSE_CACHE_DIR": str(tmp_path)})
    assert done.stdout.count("agrees with eager") == 2 * len(real_programs.several_processes.CASES)
    assert "PolyfuseWarning" not in done.stderr


def test_generate_does_not_hand_the_model_to_another_compiler():
    def another(graph, inputs, **_):
        raise AssertionError("another backend was called")

    # With a static cache on a GPU, `generate` compiles unasked. This has it do so on the CPU.
    config = transformers.CompileConfig(backend=another)
    config._compile_all_devices = True
    model, prompt = zoo.model("gpt2", Setup()), torch.tensor([[5, 6, 7]])
    settings = {"max_new_tokens": 3, "cache_implementation": "static"}
    got = polyfuse.compile(model, target="reference").generate(
        prompt, compile_config=config, **settings
    )
    assert torch.equal(got, model.generate(prompt, **settings))


@pytest.mark.slow
def test_a_model_that_is_quantised_by_hand():
    _, report = real_programs.observed(quantised.CASES["int4-by-hand"], Setup())
    assert not report.fallbacks and not report.graph_breaks
