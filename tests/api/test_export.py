import collections
import copy
import dataclasses
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from processes import python, script
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import polyfuse
from polyfuse.core.export import archive
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget

pytestmark = pytest.mark.filterwarnings("ignore:.*is emulated")
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Answer:
    logits: torch.Tensor
    bounds: Pair
    note: str = "done"


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.head = nn.Linear(8, 11)
        self.head.weight = self.table.weight
        self.register_buffer("places", torch.arange(16.0).expand(8, 16).t(), persistent=False)

    def forward(self, ids, keep, scale=1.0):
        x = self.norm(self.table(ids) + self.places[: ids.shape[1]].sin())
        heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, keep[:, None, None])
        constant = torch.tensor([1.0] * 11, device=x.device)
        logits = self.head(mixed.transpose(1, 2).flatten(2)) * scale + constant
        return Answer(logits, Pair(logits.amin(), logits.amax()))


def batch(rows, length):
    keep = torch.rand(rows, length) > 0.3
    keep[:, 0] = True
    return torch.randint(11, (rows, length)), keep


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Tiny().eval(), tmp_path_factory.mktemp("export") / "tiny.pf"
    polyfuse.export(model, (*batch(3, 5), 0.5), path, dynamic=True, strict=True)
    return model, path


def round_trip(function, inputs, folder, **keywords):
    polyfuse.export(function, inputs, folder / "f.pf", **{"target": "reference", **keywords})
    return polyfuse.load(folder / "f.pf")


@pytest.mark.parametrize("options", [{}, {"target": "reference"}, {"checked": True}])
def test_gives_eagers_results_at_other_sizes_as_built_or_rebuilt(tiny, options):
    model, path = tiny
    loaded = polyfuse.load(path, **options)
    assert loaded.rebuilt == bool(options)
    for sizes in [(3, 5), (1, 16), (7, 2), (2, 2)]:
        ids, keep = batch(*sizes)
        got, want = loaded(ids, scale=0.5, keep=keep), model(ids, keep, 0.5)
        torch.testing.assert_close(got.logits, want.logits)
        torch.testing.assert_close(got["bounds"].high, want.bounds.high)
        assert got[2] == "done" and not got.logits.requires_grad


def test_a_new_process_needs_no_source_no_compiler_and_no_tracer(tiny, tmp_path):
    model, path = tiny
    ids, keep = batch(2, 9)
    want = model(ids, keep, 0.5).logits.detach()
    safetensors.torch.save_file({"ids": ids, "keep": keep, "want": want}, tmp_path / "data")
    text = """
        import sys, polyfuse, safetensors.torch, torch
        data, loaded = safetensors.torch.load_file("data"), polyfuse.load(sys.argv[1])
        got = loaded(data["ids"], data["keep"], 0.5).logits
        compilers = ("torch._dynamo", "polyfuse.core.passes", "polyfuse.core.lowering", "sympy")
        print(loaded.rebuilt, *[name for name in compilers if name in sys.modules])
        torch.testing.assert_close(got, data["want"])  # This may import SymPy itself.
    """
    bare = {"PATH": "", "CXX": "", "POLYFUSE_CACHE_DIR": str(tmp_path / "cache")}
    done = python(script(tmp_path, text), path, env=bare, cwd=tmp_path)
    assert done.stdout.split() == ["False"]


def test_other_hardware_rebuilds_from_ir_that_names_no_device(tiny, monkeypatch):
    model, path = tiny
    monkeypatch.setattr("polyfuse.targets.cpu.target.CpuTarget.hardware", lambda self: "another")
    loaded, inputs = polyfuse.load(path), (*batch(2, 4), 0.5)
    assert loaded.rebuilt
    torch.testing.assert_close(loaded(*inputs).logits, model(*inputs).logits)
    text = archive.read(path).manifest["variants"][-1]["ir"]
    assert '"aten.scaled_dot_product_attention.default"(' in text and 'device("cpu")' not in text


def test_weights_are_safetensors_aligned_and_stored_once(tiny):
    model, path = tiny
    stored = safetensors.torch.load_file(path)
    assert torch.equal(stored["norm.weight"], model.norm.weight)
    assert len({"table.weight", "head.weight"} & stored.keys()) == 1
    assert archive.read(path).weights["places"].data_ptr() % 64 == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda i, k: (i.int(), k, 0.5), TypeError, "ids must be torch.int64, not torch.int32"),
        (lambda i, k: (i, k[0], 0.5), ValueError, r"keep must have the shape \[any, any\], not"),
        (lambda i, k: (i, k[:2], 0.5), ValueError, r"keep has the shape \[2, 5\].*ids.shape\[0\]"),
        (lambda i, k: (*batch(2, 17), 0.5), ValueError, r"ids has .*ids.shape\[1\] <= 16"),
        (lambda i, k: (i, k, 2.0), ValueError, "scale was fixed at 0.5"),
        (lambda i, k: (i, None, 0.5), TypeError, "keep must be a tensor"),
        (
            lambda i, k: (i, k),
            TypeError,
            r"takes \(ids, keep, scale\), but was given \(ids, keep\)",
        ),
        (lambda i, k: (i.to("meta"), k, 0.5), polyfuse.TargetError, "ids is on meta"),
        (lambda i, k: (i + 11, k, 0.5), IndexError, r"out of range(.|\n)*test_export.py"),
    ],
)
def test_an_input_that_does_not_fit_is_named(tiny, change, error, message):
    with pytest.raises(error, match=message):
        polyfuse.load(tiny[1])(*change(*batch(3, 5)))


def test_takes_any_strides_and_writes_to_inputs_and_buffers(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, state, steps):
            self.calls += 1
            state += steps["by"][0] * self.calls
            return [state.t(), self.calls.clone()]

    inputs = {"state": torch.zeros(3, 4), "steps": {"by": (torch.ones(4),)}}
    loaded = round_trip(Counting(), inputs, tmp_path)
    state = torch.zeros(4, 6).t()[::2]
    for _ in range(2):
        turned, calls = loaded(state, {"by": [torch.arange(8.0)[::2]]})
    assert calls == 2 and torch.equal(state, torch.arange(8.0)[::2].expand(3, 4) * 3)
    assert torch.equal(turned, state.t())
    with pytest.raises(ValueError, match=r"state is written to.*steps\['by'\]\[0\]"):
        loaded(state, {"by": [state[0]]})


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.contiguous().mul_(2) + x, "after `contiguous`"),
        (lambda x: x.reshape(-1).add_(1).sum(), "after `reshape`"),
        (lambda x: [(y := x + 1).flatten(), y.zero_()][0], "after `flatten`"),
        (lambda x: x + 1 if x.is_contiguous() else x - 1, "calls `is_contiguous`"),
        (lambda x: x.as_strided([3], [1]) + 1, "calls `as_strided`"),
    ],
)
def test_refuses_other_strides_if_they_would_change_the_meaning(tmp_path, function, cause):
    x = torch.arange(4.0).view(2, 2)
    loaded = round_trip(function, x.clone(), tmp_path)
    assert torch.equal(loaded(x.clone()), function(x.clone()))
    with pytest.raises(ValueError, match=rf"x has the strides \[1, 2\].*contiguous.*{cause}"):
        loaded(x.t())


def test_other_strides_are_taken_if_nothing_writes_to_a_reshaped_tensor(tmp_path):
    def function(x):
        return (x.reshape(-1) + 1).relu_()

    x = torch.arange(4.0).view(2, 2)
    assert torch.equal(round_trip(function, x, tmp_path)(x.t()), function(x.t()))


def test_a_bad_call_is_told_the_order_that_binds(tmp_path):
    inputs = dict.fromkeys("dba", torch.ones(2))
    loaded = round_trip(lambda a, b, c=1, d=2: a - b + d, inputs, tmp_path)
    with pytest.raises(TypeError, match=r"takes \(a, b, \*, d\)"):
        loaded(torch.ones(2))


def test_fields_of_a_result_read_as_the_original_s(tmp_path):
    @dataclasses.dataclass
    class Output(dict):
        values: torch.Tensor
        loss: torch.Tensor | None = None

        def __post_init__(self):
            self["values"] = self.values

    result = round_trip(lambda x: Output(x + 1), torch.ones(()), tmp_path)(torch.ones(()))
    for found in (result, copy.deepcopy(result)):
        assert (found.values, found.loss, found.to_tuple(), found[0]) == (2, None, (2,), 2)
        assert list(found) == ["values"]


def test_takes_a_torch_export_program_and_is_not_compiled_again(tmp_path):
    x = torch.randn(3)
    loaded = round_trip(torch.export.export(nn.ReLU(), (x,)), x, tmp_path)
    assert torch.equal(loaded(x), x.relu())
    with pytest.raises(TypeError, match="compiled already"):
        polyfuse.verify(loaded, x)


def test_a_size_of_one_gets_a_variant_where_tracing_ruled_it_out(tmp_path):
    def function(x, y):
        return (x + y).squeeze() * torch.tensor([3.0 if x.shape[1] > 1 else 5.0]).sum()

    loaded = round_trip(function, (torch.ones(3, 4), torch.ones(4)), tmp_path, dynamic=True)
    for rows, columns in (2, 5), (1, 5), (2, 1), (1, 1):
        x, y = torch.randn(rows, columns), torch.randn(columns)
        torch.testing.assert_close(loaded(x, y), function(x, y))
    with pytest.raises(ValueError, match=r"y has the shape \[3\] and x has the shape \[1, 5\]"):
        loaded(torch.ones(1, 5), torch.ones(3))


def test_a_size_of_one_that_the_model_refuses_gets_no_variant(tmp_path):
    def function(x):
        assert x.shape[0] > 1
        return x.diff()

    loaded = round_trip(function, torch.ones(4), tmp_path, dynamic=True)
    assert torch.equal(loaded(torch.arange(3.0)), torch.ones(2))
    with pytest.raises(ValueError, match=r"x has the shape \[1\], but the export needs"):
        loaded(torch.ones(1))


def test_a_dict_keeps_its_order_and_its_items(tmp_path):
    parts = {"a": torch.zeros(2), "b": torch.ones(2)}
    loaded = round_trip(lambda parts: torch.cat([*parts.values()]), (parts,), tmp_path)
    with pytest.raises(TypeError, match="in order"):
        loaded(dict(reversed(parts.items())))
    with pytest.raises(polyfuse.PolyfuseError, match="replaces items of its arguments"):
        round_trip(lambda parts: parts.update(a=parts["b"] + 1), (parts,), tmp_path)


@pytest.mark.parametrize("name", ["count", "total"])
def test_warns_of_state_that_is_assigned(tmp_path, name):
    class Stateful(nn.Module):
        def forward(self, x):
            setattr(self, name, getattr(self, name) + 1)
            return x + self.count + self.total

    model = Stateful()
    model.count, model.total = 0, nn.Buffer(torch.zeros(2))
    with pytest.warns(polyfuse.PolyfuseWarning, match=f"the model changes {name},"):
        round_trip(model, torch.ones(2), tmp_path)


def test_a_weight_is_not_tied_to_its_lazy_conjugate_or_negation(tmp_path):
    model, z, x = nn.Identity(), torch.randn(4, dtype=torch.complex64), torch.randn(4)
    model.z, model.conjugate = nn.Buffer(z), nn.Buffer(z.conj())
    model.part, model.negated = nn.Buffer(z.imag), nn.Buffer(z.conj().imag)
    model.forward = lambda x: (model.z * x + model.conjugate, model.part * x + model.negated)
    torch.testing.assert_close(round_trip(model, x, tmp_path)(x), model(x))


def test_refuses_a_write_to_a_tensor_that_is_no_buffer(tmp_path):
    model = nn.Identity()
    model.total = torch.zeros(2)
    model.forward = lambda x: x + model.total.add_(1)
    with pytest.raises(polyfuse.PolyfuseError, match="total; register it as a buffer"):
        round_trip(model, torch.ones(2), tmp_path)


def test_keeps_control_flow_sizes_from_data_and_randomness(tmp_path):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        return y[y > 0].sum(), x.shape[0] * 2, torch.rand_like(x)

    loaded = round_trip(function, torch.randn(4), tmp_path, dynamic={"x": 0})
    rebuilt = polyfuse.load(tmp_path / "f.pf", checked=True)
    for x in (torch.rand(6), torch.tensor([-3.0, 1.0, 0.5])):
        for run in (loaded, rebuilt):
            torch.testing.assert_close(run(x)[:2], function(x)[:2])
            assert not torch.equal(run(x)[2], run(x)[2])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_exported(tmp_path):
    def attend(q, k, v):
        def score(s, batch, head, query, key):
            return torch.where(key <= query, s + (key - query) / 8, -torch.inf)

        return flex_attention(q, k, v, score)

    inputs = tuple(torch.randn(2, 2, 24, 16) for _ in range(3))
    loaded = round_trip(attend, inputs, tmp_path, target="cpu", strict=True)
    torch.testing.assert_close(loaded(*inputs), attend(*inputs))


def test_ignores_autocast_and_keeps_channels_last_and_freezing(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    model.to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    loaded = round_trip(polyfuse.compile(model, freezing=True), x, tmp_path)
    (variant,) = archive.read(tmp_path / "f.pf").manifest["variants"]
    assert '"once"' in variant["built"]["image"]["executable"]
    with torch.autocast("cpu"):
        got = loaded(x.contiguous())
    torch.testing.assert_close(got, model(x), check_stride=True)


def test_misaligned_inputs_run_on_a_target_that_assumes_alignment(tmp_path, never_realigned):
    loaded = round_trip(lambda x: x * 2 + 1, torch.randn(16), tmp_path, target="cuda")
    x = torch.randn(17)
    assert not loaded.rebuilt
    for part in (x[:16], x[1:]):
        torch.testing.assert_close(loaded(part), part * 2 + 1)


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (lambda x: x + 1, {"dynamic": {"y": 0}}, "no tensor argument 'y'"),
        (lambda x: x + 1, {"dynamic": {"x": 2}}, "has no dimension 2"),
        (lambda x: x + 1, {"dynamic": {"x": 1}}, "at least 2"),
        (lambda x: x.view(3) + 1, {"dynamic": {"x": 0}}, "dimension 0 of x"),
        (lambda x: x + 1 if x.sum() > 0 else x, {}, "torch.cond"),
        (lambda x: {x + 1}, {}, "the result is a set"),
        (lambda x, y: x, {}, "missing a required argument: 'y'"),
    ],
)
def test_a_failed_export_says_why_and_keeps_the_old_file(tmp_path, function, keywords, message):
    (tmp_path / "f.pf").write_text("old")
    with pytest.raises((TypeError, ValueError, polyfuse.PolyfuseError), match=message):
        round_trip(function, torch.ones(3, 1), tmp_path, **keywords)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_strict_refuses_a_stored_fallback(tmp_path):
    x = torch.rand(5)
    polyfuse.export(lambda x: x.histogram(4).hist + 1, (x,), tmp_path / "model.pf")
    loaded = polyfuse.load(tmp_path / "model.pf")
    assert not loaded.rebuilt and torch.equal(loaded(x), x.histogram(4).hist + 1)
    with pytest.raises(polyfuse.FallbackError, match="histogram"):
        polyfuse.load(tmp_path / "model.pf", strict=True)


def test_a_kernel_that_was_built_plainly_is_not_stored(tmp_path):
    class Fussy(ReferenceTarget):
        def build(self, sources, workshop):
            if not all(source.facts.get("plain") for source in sources):
                raise polyfuse.BuildError("refused")
            return super().build(sources, workshop)

    with registry.supplied("fussy", Fussy), pytest.warns(match="plainest form.*\nrefused"):
        polyfuse.export(torch.tanh, (torch.ones(4),), tmp_path / "model.pf", target="fussy")
    assert archive.read(tmp_path / "model.pf").manifest["variants"][0]["built"] is None


def test_a_bad_index_in_a_function_names_no_line_of_polyfuse(tmp_path):
    loaded = round_trip(lambda x, at: x[at], (torch.ones(3), torch.tensor([0])), tmp_path)
    with pytest.raises(IndexError, match=r"aten.index(, from test_export.py:\d+)?\n"):
        loaded(torch.ones(3), torch.tensor([3]))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_moves_between_a_gpu_and_the_cpu(tiny, tmp_path, mode):
    (model, from_cpu), from_gpu, example = tiny, tmp_path / "gpu.pf", batch(3, 5)
    inputs = (*(x.cuda() for x in example), 0.5)
    polyfuse.export(copy.deepcopy(model).cuda(), inputs, from_gpu, dynamic=True, mode=mode)
    for path, device in [(from_gpu, "cuda"), (from_gpu, "cpu"), (from_cpu, "cuda")]:
        loaded = polyfuse.load(path, device=device)
        assert loaded.rebuilt == ((path, device) != (from_gpu, "cuda"))
        for sizes in [(3, 5)] * 3 + [(2, 7)]:
            ids, keep = batch(*sizes)
            got = loaded(ids.to(device), keep.to(device), 0.5).logits.cpu()
            torch.testing.assert_close(got, model(ids, keep, 0.5).logits, rtol=1e-3, atol=1e-3)


def test_a_damaged_or_newer_file_is_refused(tiny, tmp_path):
    whole, path = tiny[1].read_bytes(), tmp_path / "bad.pf"
    for content, message in [
        (whole[:-9], "damaged"),
        (whole + b" ", "damaged"),
        (b"", "damaged"),
        (whole.replace(b"\x7fELF", b"\x7fELG"), "checksum"),
        (whole.replace(b'"polyfuse": "3"', b'"polyfuse": "1"'), "checksum"),
        (whole.replace(b'"polyfuse": "3"', b'"polyfuse": "4"'), "format 4"),
        (safetensors.torch.save({"w": torch.ones(1)}), "no exported program"),
    ]:
        path.write_bytes(content)
        with pytest.raises(polyfuse.PolyfuseError, match=message):
            polyfuse.load(path)


@pytest.mark.parametrize("version", range(1, archive.FORMAT + 1))
def test_a_file_of_any_format_loads_and_may_then_be_overwritten(version, tmp_path):
    sample = Path(__file__).with_name(f"export_format_{version}.pf")
    path, weights = tmp_path / "model.pf", safetensors.torch.load_file(sample)
    path.write_bytes(sample.read_bytes())
    loaded, x = polyfuse.load(path), torch.randn(5, 3)
    want = F.linear(x, weights["0.weight"], weights["0.bias"]).softmax(-1)
    for content in bytes(path.stat().st_size), b"":
        path.write_bytes(content)
        torch.testing.assert_close(loaded(x), want)


def test_a_convolution_takes_any_batch(tmp_path):
    model, x = torch.nn.Conv2d(3, 8, 3), torch.randn(17, 3, 8, 8)
    polyfuse.export(model, x[:2], tmp_path / "model.pf", dynamic=True, target="reference")
    torch.testing.assert_close(polyfuse.load(tmp_path / "model.pf")(x), model(x))


def test_a_failed_export_leaves_no_hook_behind(tmp_path):
    with pytest.raises(polyfuse.PolyfuseError, match="branches"):
        polyfuse.export(lambda x: x if x.sum() > 0 else -x, torch.ones(3), tmp_path / "f.pf")
    assert not torch.nn.modules.module._global_buffer_registration_hooks


def test_as_strided_may_take_any_size_of_argument_and_a_dense_part_of_a_storage(tmp_path):
    model = nn.Identity()
    model.tail = nn.Buffer(torch.arange(9.0)[3:])
    model.forward = lambda x: x.as_strided([2], [2], 0) + model.tail.as_strided([2], [3])
    loaded, x = round_trip(model, torch.ones(4, 3), tmp_path, dynamic=True), torch.randn(5, 6)
    assert torch.equal(loaded(x), model(x))
