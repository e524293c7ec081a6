"""An attention mask is made dense or left out, and the result stays eager's."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check

import polyfuse
from polyfuse.core.export import archive
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.program import Call
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.sdk import Route
from polyfuse.targets.cpu.target import CpuTarget
from polyfuse.targets.cuda.attention.masks import simplify_masks


class Choosy(ReferenceTarget):
    def rewrite_traced(self, module):
        simplify_masks(module, self.device)


def masks(device, dtype, length=16):
    rows = torch.arange(length, device=device) % 5 != 0  # Every fifth row sees nothing.
    bias = torch.randn(length, length, 4, device=device, dtype=dtype)
    bias[3] = -torch.inf
    return [rows[None, None, :, None].expand(2, 1, length, length), bias.permute(2, 0, 1)[None]]


def attention_calls(program):
    return [step for step in program.steps if isinstance(step, Call) and "attention" in step.op]


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


@pytest.mark.parametrize("which", [0, 1])
def test_the_library_gets_a_dense_mask(which):
    q, k, v = (torch.randn(2, 4, 16, 8, requires_grad=True) for _ in range(3))
    mask = masks("cpu", torch.float32)[which]
    with registry.supplied("choosy", Choosy):
        forward, _ = check(attend, q, k, v, mask, target="choosy", grad=True)
    (call,) = attention_calls(forward.program)
    given = dict(call.kwargs)["attn_mask"]
    assert given.strides[-1] == 1 and given.shape[0] == 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("which", [0, 1])
def test_a_gpu_keeps_its_fused_attention(which):
    q, k, v = (torch.randn(2, 4, 80, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    (program,) = check(attend, q, k, v, masks("cuda", torch.bfloat16, 80)[which], target="cuda")
    assert len(attention_calls(program.program)) == 1


KEYS = 256
ON_BOTH = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]


class ChoosyCpu(CpuTarget):
    rewrite_traced = Choosy.rewrite_traced

    def route(self, kernel):
        return Route.LIBRARY


def operands(device, shared_heads=4, grad=False):
    dtype = torch.float32 if device == "cpu" else torch.float16
    shapes = [(2, KEYS, heads, 16) for heads in (4, shared_heads, shared_heads)]
    made = [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]
    return [x.requires_grad_(grad) for x in made]


def masked_by(make_mask, **settings):
    def program(q, k, v):
        mask = make_mask(torch.arange(KEYS, device=q.device), q)
        return F.scaled_dot_product_attention(q, k, v, mask, **settings)

    return program


def target_for(device):
    return "choosy" if device == "cpu" else device


def library_call(program, *inputs, **options):
    """Checks the program against eager, and gives its forward graph's call of attention."""
    with registry.supplied("choosy", ChoosyCpu):
        forward, *_ = check(program, *inputs, target=target_for(inputs[0].device.type), **options)
    (call,) = attention_calls(forward.program)
    return call


def has_mask(call):
    given = [*call.args, *dict(call.kwargs).values()]
    return sum(hasattr(x, "strides") for x in given) > 3


def everything(at, q):
    return (at[None, None, :, None] >= 0).expand(2, 1, KEYS, KEYS)


def the_past(at, q):
    return at <= at[:, None]


def the_past_in_place(at, q):
    mask = torch.zeros(KEYS, KEYS, device=q.device, dtype=q.dtype)
    return mask.masked_fill_(at > at[:, None], -torch.inf)


@pytest.mark.parametrize("device", ON_BOTH)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("make_mask", [everything, the_past, the_past_in_place])
def test_a_mask_that_the_library_can_do_without_is_left_out(make_mask, grad, device):
    assert not has_mask(library_call(masked_by(make_mask), *operands(device, grad=grad), grad=grad))


def a_window(at, q):
    return (at <= at[:, None]) & (at[:, None] - at < 200)


def a_bias(at, q):
    return torch.where(at <= at[:, None], at / 100, -torch.inf).to(q.dtype)


def changed_by_an_input(at, q):
    mask = at <= at[:, None]
    mask[5:, 3].logical_and_(q[0, 0, 5:, 0] > 0)
    return mask


@pytest.mark.parametrize("make_mask", [a_window, a_bias, changed_by_an_input])
def test_any_other_mask_stays(make_mask):
    assert has_mask(library_call(masked_by(make_mask), *operands("cpu")))


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_causal_mask_stays_if_the_scale_is_not_positive(scale):
    assert has_mask(library_call(masked_by(the_past, scale=scale), *operands("cpu")))


@pytest.mark.parametrize("make_mask", [everything, the_past])
def test_the_result_may_be_reshaped_in_place(make_mask):
    def program(q, k, v):
        return masked_by(make_mask)(q, k, v).transpose_(1, 2).unsqueeze_(0).sum(2)

    library_call(program, *operands("cpu"))


def test_heads_may_be_empty():
    with registry.supplied("choosy", ChoosyCpu):
        check(masked_by(the_past), *(x[..., :0] for x in operands("cpu")), target="choosy")


def test_a_row_that_sees_nothing_keeps_its_nans():
    q, k, v = (torch.randn(2, 4, 16, 8) for _ in range(3))
    q[0, 0, 5, 0] = v[1, 1, 3, 2] = torch.nan
    library_call(attend, q, k, v, masks("cpu", torch.float32)[0])


@pytest.mark.parametrize("make_mask", [lambda at, q: None, a_window])
def test_gradients_of_doubles(make_mask):
    q, k, v = (x.double().requires_grad_() for x in operands("cpu", shared_heads=2))
    check(masked_by(make_mask, enable_gqa=True), q, k, v, target="cpu", grad=True)


def test_a_random_mask_stays_even_if_one_draw_hides_nothing():
    program = masked_by(lambda at, q: torch.rand(KEYS, KEYS) < 2)
    assert has_mask(library_call(program, *operands("cpu")))


def test_a_bad_index_in_a_fixed_mask_is_raised_by_the_call():
    program = masked_by(lambda at, q: (at >= 0)[at + 1].expand(KEYS, KEYS))
    with pytest.raises(IndexError, match="256"):
        library_call(program, *operands("cpu"))


@pytest.mark.parametrize("device", ON_BOTH)
@pytest.mark.parametrize("shared_heads", [4, 2])
def test_a_nan_reaches_every_query_that_sees_it(shared_heads, device):
    q, k, v = operands(device, shared_heads)
    k[0, 0, 250, 1] = torch.nan
    with registry.supplied("choosy", ChoosyCpu):
        fast = polyfuse.compile(masked_by(the_past, enable_gqa=True), target=target_for(device))
        found = fast(q, k, v)
    assert found[0, 0, 250:].isnan().all() and not found[1].isnan().any()


@pytest.mark.parametrize("device", ON_BOTH)
@pytest.mark.parametrize("make_mask", [everything, the_past])
def test_an_exported_program_does_without_it_too(make_mask, device, tmp_path):
    program, inputs, path = masked_by(make_mask), operands(device), tmp_path / "attention.pf"
    with registry.supplied("choosy", ChoosyCpu):
        polyfuse.export(program, tuple(inputs), path, target=target_for(device), strict=True)
        assert_same(polyfuse.load(path)(*inputs), program(*inputs))
    (call,) = attention_calls(parse(archive.read(path).manifest["variants"][-1]["ir"]))
    assert not has_mask(call)
