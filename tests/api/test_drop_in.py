"""Standing in for Inductor: `make_default`, `polyfuse run`, its options, its log and its cache."""

import copy
import warnings

import pytest
import torch
from processes import python, script

import polyfuse
from polyfuse.api.compiling import uncompiled
from polyfuse.core.capture.backend import Backend

slow = pytest.mark.slow
REFERENCE = {"POLYFUSE_TARGET": "reference"}


@pytest.fixture
def compiles(monkeypatch):
    """The options of each graph that reaches Polyfuse."""
    seen, call = [], Backend.__call__
    monkeypatch.setattr(Backend, "__call__", lambda *a: seen.append(a[0].options) or call(*a))
    monkeypatch.setenv("POLYFUSE_TARGET", "reference")
    return seen


@pytest.fixture
def default(monkeypatch, compiles):
    monkeypatch.setattr(torch, "compile", torch.compile)
    monkeypatch.setenv("POLYFUSE_AS_DEFAULT", "0")
    polyfuse.make_default()
    polyfuse.make_default()
    return compiles


def test_each_way_to_ask_for_inductor_gives_polyfuse(default):
    x, model, own = torch.randn(3), torch.nn.Linear(3, 2), torch.nn.Tanh()
    assert torch.equal(torch.compile(lambda x: x * 2)(x), x * 2)
    assert torch.equal(torch.compile(backend="inductor", dynamic=True)(lambda x: -x)(x), -x)
    fast = torch.compile(model)
    assert fast._orig_mod is model
    torch.testing.assert_close(fast(x), model(x))
    own.forward = lambda x: x + 1
    own.compile(mode="reduce-overhead")
    assert torch.equal(own(x), x + 1)
    assert [options.mode for options in default] == [*["default"] * 3, "reduce-overhead"]


def test_other_backends_are_left_alone(default):
    for keywords in {"backend": "eager"}, {"disable": True}:
        assert torch.compile(lambda x: x + 1, **keywords)(torch.ones(1)) == 2
    assert not default


@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        ({"triton.cudagraphs": True}, "mode", "reduce-overhead"),
        ({"max-autotune": True}, "mode", "max-autotune-no-cudagraphs"),
        ({"max_autotune": True, "triton.cudagraphs": True}, "mode", "max-autotune"),
        (
            {"mode": "max-autotune", "triton.cudagraphs": False},
            "mode",
            "max-autotune-no-cudagraphs",
        ),
        ({"freezing": True}, "freezing", True),
        ({"fallback_random": True}, "eager_random", True),
    ],
)
def test_inductors_options_are_mapped(given, name, value):
    assert getattr(uncompiled(polyfuse.compile(torch.neg, options=given))[1].options, name) == value


def test_the_others_are_ignored_with_one_warning(compiles):
    options = {"epilogue_fusion": True, "shape_padding": True}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        torch.compile(lambda x: x * 2, backend="polyfuse", options=options)(torch.ones(2))
        polyfuse.compile(torch.neg, mode="lite")
    messages = [str(x.message) for x in caught if x.category is polyfuse.PolyfuseWarning]
    assert len(messages) == 2 and "epilogue_fusion, shape_padding" in messages[0]
    assert "lite" in messages[1] and len(compiles) == 1


@pytest.mark.parametrize("keywords", [{"options": {"freezng": True}}, {"mode": "fastest"}])
def test_a_name_that_neither_compiler_knows_is_an_error_at_once(default, keywords):
    for compiler in polyfuse.compile, torch.compile:
        with pytest.raises((TypeError, ValueError), match="there is no"):
            compiler(torch.neg, **keywords)


def test_disable_gives_the_model_back():
    model = torch.nn.Tanh()
    assert polyfuse.compile(model, disable=True) is polyfuse.compile(disable=True)(model) is model


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(3, 3)

    def forward(self, x):
        return self.inner(x) + 1

    def predict(self, x):
        return self.inner(x).argmax(-1)

    def twice(self, x):
        return self(self(x))

    def unwrap(self):
        self.kept = self.inner
        return self.inner


def test_a_wrappers_methods_reach_a_compiled_child(compiles):
    model, x = Wrapper(), torch.randn(4, 3)
    fast = polyfuse.compile(model)
    assert torch.equal(fast.predict(x), model.predict(x)) and len(compiles) == 1
    assert fast.unwrap() is fast.inner is model.inner is model.kept
    model.inner, model.kept = torch.nn.Linear(3, 5), None
    for each in fast, copy.deepcopy(fast):
        assert torch.equal(each.predict(x), model.predict(x)) and len(compiles) == 2
    fast.forward = torch.neg
    assert torch.equal(fast.twice(x), x)


def test_a_compiled_wrapper_may_be_part_of_a_larger_model(compiles):
    model, x = Wrapper(), torch.randn(4, 3)
    part = polyfuse.compile(model)
    whole = polyfuse.compile(lambda x: part(x) * part.predict(x)[:, None], fullgraph=True)
    torch.testing.assert_close(whole(x), model(x) * model.predict(x)[:, None])
    assert len(compiles) == 1


TINY_LORA = """
    import peft, torch, transformers
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
"""


@slow
def test_a_peft_model_generates_with_compiled_code(tmp_path):
    program = """
    import polyfuse
    settings = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 3, "do_sample": False}
    fast = polyfuse.compile(model.eval(), strict=True)
    assert torch.equal(fast.generate(**settings), model.generate(**settings))
    assert fast.get_base_model() is model.get_base_model()
    """
    app = script(tmp_path, TINY_LORA + program)
    done = python("-m", "polyfuse", "explain", "-o", tmp_path / "page.html", app)
    assert "0 fallbacks" in done.stderr and "Slowest kernels:" in done.stderr


@slow
def test_trainer_with_lora_has_eagers_losses(tmp_path):
    program = """
    import sys
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(50, (8, 12))]
    arguments = transformers.TrainingArguments(
        sys.argv[1], torch_compile=len(sys.argv) > 2, max_steps=4, per_device_train_batch_size=2,
        learning_rate=1e-2, logging_steps=1, save_steps=4, use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    print(*(entry["loss"] for entry in trainer.state.log_history[:4]))
    """
    app, log = script(tmp_path, TINY_LORA + program), {"TORCH_LOGS": "output_code"}
    eager = python(app, tmp_path)
    ours = python("-m", "polyfuse", "run", app, tmp_path, "compiled", env=log)
    losses = ([*map(float, x.stdout.splitlines()[-1].split())] for x in (ours, eager))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    assert '#include "polyfuse.h"' in ours.stderr and "PolyfuseWarning" not in ours.stderr


PARENT = """
    import subprocess, sys, torch
    if sys.argv[1] == "parent":
        sys.exit(subprocess.run([sys.executable, __file__, "child", *sys.argv[2:]]).returncode)
    assert torch.compile(lambda x: x * 2)(torch.ones(1)) == 2
    print(sys.argv[2:], "polyfuse.core.driver.compiler" in sys.modules)
    sys.exit(7)
"""


def test_run_reaches_the_processes_that_a_module_starts(tmp_path):
    script(tmp_path, PARENT)
    command = "-m", "polyfuse", "run", "-m", "app", "parent", "--", "-m"
    done = python(*command, env=REFERENCE | {"PYTHONPATH": str(tmp_path)}, status=7)
    assert done.stdout == "['--', '-m'] True\n"


@slow
@pytest.mark.parametrize("outside", [False, True])
def test_run_with_torchrun(tmp_path, outside):
    app = script(tmp_path, PARENT.replace("exit(7)", "exit(0)"))
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    parts = [(*torchrun, "--nproc-per-node=2"), ("-m", "polyfuse", "run")]
    first, second = parts[::-1] if outside else parts
    assert python(*first, *second, app, "child", env=REFERENCE).stdout.count("True") == 2


@slow
def test_cache_artifacts_carry_builds_to_a_machine_whose_compiler_fails(tmp_path):
    program = """
    import pathlib, sys, polyfuse, torch
    from polyfuse.targets.cpu.target import CpuTarget
    carried = pathlib.Path(sys.argv[1])
    if carried.exists():
        assert torch.compiler.load_cache_artifacts(carried.read_bytes())
        CpuTarget.build = None
    x = torch.randn(100)
    torch.testing.assert_close(polyfuse.compile(lambda x: x.sin() * 2, strict=True)(x), x.sin() * 2)
    carried.write_bytes(torch.compiler.save_cache_artifacts()[0])
    """
    app = script(tmp_path, program)
    for machine in "ab":
        python(app, tmp_path / "carried", env={"POLYFUSE_CACHE_DIR": str(tmp_path / machine)})


def test_the_version_is_the_packages():
    assert python("-m", "polyfuse", "--version").stdout.strip() == polyfuse.__version__
