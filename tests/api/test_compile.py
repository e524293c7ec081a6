import copy
import gc
import inspect
import pickle
import warnings
import weakref

import pytest
import torch
from processes import python
from torch import nn
from torch.testing import assert_close

import polyfuse
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.sdk import Availability, Status


class Net(nn.Module):
    """Adds 100 when it is compiled, so that a result shows which way it was computed."""

    def __init__(self, width=4):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.register_buffer("shift", torch.zeros(width))
        self.label = "net"

    def forward(self, x, extra=None):
        mark = 100 if torch.compiler.is_compiling() else 0
        return x * self.gain + self.shift + mark + (10 if self.training else 0)

    def generate(self, x):
        return self(x), self.forward(x)


def marked(x, y=None):
    return x + (100 if torch.compiler.is_compiling() else 0)


def compile(model=None, **keywords):
    return polyfuse.compile(model, target="reference", **keywords)


def value(model, width=4):
    with torch.no_grad():
        return model(torch.ones(width))[0].item()


def test_importing_polyfuse_imports_no_torch_and_no_target():
    heavy = "('torch', 'stevedore', 'polyfuse.targets')"
    code = f"import polyfuse, sys; print([m for m in sys.modules if m.startswith({heavy})])"
    assert python("-c", code).stdout == "[]\n"


def test_every_public_name_exists():
    assert all(callable(getattr(polyfuse, name)) for name in polyfuse.__all__)


def test_a_function_is_compiled_directly_or_by_either_form_of_decorator():
    assert [value(f) for f in (marked, compile(marked), compile()(marked))] == [1, 101, 101]
    assert compile(marked).__name__ == "marked"
    assert inspect.signature(compile(marked)) == inspect.signature(marked)


def test_a_method_can_be_decorated():
    class Scaler:
        factor = 2

        @compile
        def scale(self, x):
            return marked(x * self.factor)

    assert value(Scaler().scale) == 102
    assert polyfuse.explain(Scaler().scale, torch.ones(4)).kernels


def test_a_module_shares_its_state_and_the_original_stays_eager():
    net = Net().eval()
    fast = compile(net)
    assert (value(fast), value(net)) == (101, 1)
    assert isinstance(fast, Net) and fast is not net and type(net) is Net
    assert fast.gain is net.gain and list(fast.state_dict()) == ["gain", "shift"]
    fast.load_state_dict({"gain": torch.full((4,), 2.0), "shift": torch.ones(4)})
    assert (value(fast), value(net)) == (103, 3)
    fast.label = "renamed"
    assert net.label == "renamed"
    assert inspect.signature(fast.forward) == inspect.signature(net.forward)


def test_train_and_eval_take_effect_and_return_the_compiled_module():
    fast = compile(Net())
    assert [value(fast.eval()), value(fast.train()), value(fast.eval().float())] == [101, 111, 101]


def test_gradients_reach_the_originals_parameters():
    net = Net()
    compile(net)(torch.arange(4.0)).sum().backward()
    assert_close(net.gain.grad, torch.arange(4.0))


def test_other_methods_use_the_compiled_forward():
    assert [x[0].item() for x in compile(Net().eval()).generate(torch.ones(4))] == [101, 101]


def test_hooks_run_once_whenever_they_were_added():
    net = Net().eval()
    net.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    fast = compile(net)
    assert value(fast) == 102
    with fast.register_forward_hook(lambda module, args, result: -result):
        assert value(fast) == -102
    assert value(fast) == 102


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_compiled_and_has_its_own_parameters(duplicate):
    fast = compile(nn.Sequential(nn.ReLU(), nn.Linear(4, 4)))
    other = duplicate(fast)
    assert value(other) == value(fast)
    with torch.no_grad():
        other[1].bias += 1
    assert value(other) == pytest.approx(value(fast) + 1)
    assert type(other) is type(fast) and type(fast[:1]) is nn.Sequential


def test_a_forward_set_on_the_instance_is_the_one_compiled():
    net = Net()
    net.forward = marked
    assert (value(compile(net)), value(net)) == (101, 1)


def test_a_compiled_module_can_be_compiled_again_or_be_part_of_another():
    inner = compile(Net().eval())
    assert value(compile(inner, dynamic=True)) == 101
    assert value(compile(nn.Sequential(inner, nn.ReLU()), fullgraph=True)) == 101
    assert value(torch.compile(lambda x: inner(x) + 1, backend="eager", fullgraph=True)) == 102


def test_a_deleted_model_frees_its_parameters():
    fast = compile(Net())
    value(fast)
    gain = weakref.ref(fast.gain)
    del fast
    gc.collect()
    assert gain() is None


def test_many_modules_of_one_class_are_all_compiled():
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        assert [value(compile(Net(n).eval()), n) for n in range(2, 7)] == [101] * 5


def test_like_modules_are_traced_once():
    graphs = torch._dynamo.utils.counters["stats"]
    value(compile(Net()))
    before = graphs["unique_graphs"]
    assert value(compile(Net())) == 111
    assert graphs["unique_graphs"] == before


def test_reaching_the_recompile_limit_warns_and_spares_other_functions():
    fast, strict = compile(marked, dynamic=False), compile(marked, dynamic=False, strict=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert (value(fast, 2), value(strict, 2)) == (101, 101)
        with pytest.warns(polyfuse.PolyfuseWarning, match="run in eager"):
            assert value(fast, 3) == 1
        with pytest.raises(polyfuse.FallbackError, match="recompile_limit"):
            value(strict, 3)
        assert (value(fast, 2), value(compile(marked, dynamic=False), 4)) == (101, 101)


def test_a_reset_renews_the_recompile_limit():
    fast = compile(marked, strict=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            torch.compiler.reset()
            assert value(fast) == 101


def test_another_backends_recompile_limit_does_not_stop_it():
    with torch._dynamo.config.patch(recompile_limit=1):
        theirs = torch.compile(marked, backend="eager", dynamic=False)
        assert [value(theirs, 2), value(theirs, 3)] == [101, 1]
        assert value(compile(marked), 3) == 101


def test_torchs_stance_is_obeyed():
    fast = compile(marked)
    assert value(fast) == 101
    with torch.compiler.set_stance("force_eager"):
        assert value(fast) == 1


def test_fullgraph_is_not_satisfied_by_an_earlier_compile_without_it():
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    assert value(compile(broken)) == 2
    with pytest.raises(torch._dynamo.exc.Unsupported):
        value(compile(broken, fullgraph=True))


def test_polyfuses_own_errors_are_not_wrapped():
    with pytest.raises(polyfuse.FallbackError, match="histogram"):
        compile(lambda x: torch.histogram(x).hist, strict=True)(torch.ones(4))


def test_an_argument_on_another_device_is_named():
    here, elsewhere = torch.ones(4), torch.ones(4, device="meta")
    with pytest.raises(polyfuse.TargetError, match=r"argument x is on meta.*compiled for cpu"):
        compile(Net(), device="cpu")(elsewhere)
    fast = compile(marked)
    assert fast(here)[0] == 101
    with pytest.raises(polyfuse.TargetError, match=r"y\['mask'\] is on meta"):
        compile(lambda x, y: x + y["mask"], device="cpu")(here, {"mask": elsewhere})
    assert compile(lambda x, y: x * len(y))(here, elsewhere).tolist() == [4] * 4


def test_an_emulated_device_has_its_tensors_on_the_cpu():
    class Emulated(ReferenceTarget):
        device_type, is_default, emulates_unasked = "mtia", True, True
        status = classmethod(lambda cls: Status(Availability.EMULATED, "pretend"))

    with registry.supplied("pretend", Emulated), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert polyfuse.device("mtia") == torch.device("cpu")
        assert value(polyfuse.compile(Net(), device="mtia")) == 111
    assert sum("emulated" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"devise": "cpu"}, TypeError, "did you mean 'device'"),
        ({"strcit": True}, TypeError, "did you mean 'strict'"),
        ({"mode": "max-autotun"}, ValueError, "did you mean 'max-autotune'"),
        ({"dynamic": "yes"}, TypeError, "True or False"),
        ({"target": "nowhere"}, polyfuse.TargetError, "no target named 'nowhere'"),
        ({"device": "reference"}, polyfuse.TargetError, "use target="),
        ({"device": "cuda:99"}, polyfuse.TargetError, "no cuda:99 device"),
    ],
)
def test_a_bad_keyword_is_refused_at_once(keywords, error, message):
    with pytest.raises(error, match=message):
        polyfuse.compile(marked, **keywords)


@pytest.mark.parametrize("model", [3, Net, "model.pt"])
def test_what_is_no_module_or_function_is_refused(model):
    with pytest.raises(TypeError, match="a module or a function"):
        compile(model)


@pytest.mark.slow
def test_a_transformers_model_generates_with_its_compiled_forward():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50)).eval()
    prompt, graphs = torch.tensor([[1, 2, 3]]), torch._dynamo.utils.counters["stats"]
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)
    before = graphs["unique_graphs"]
    assert_close(compile(model).generate(prompt, max_new_tokens=4, do_sample=False), expected)
    assert graphs["unique_graphs"] > before
