"""The target's own matmuls and convolutions."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled, kernels_of, run_ir

from polyfuse.core.ir.program import Call
from polyfuse.targets.cpu import routing
from polyfuse.targets.cpu.toolchain import PORTABLE, native_isa

own = pytest.mark.skipif(native_isa() is PORTABLE, reason="the library multiplies here")


def whole_numbers(*shape):
    """Their sums are exact, so any order of adding gives the same bits."""
    return torch.randint(-8, 9, shape).float()


def multiplies_itself(program):
    sources = [source for step in program.kernels for source in step.sources]
    calls = [step for step in program.program.steps if isinstance(step, Call)]
    return not calls and sum(bool(source.facts["routine"]) for source in sources)


@own
def test_ragged_edges_of_every_block_in_every_layout(threads):
    def matmuls(x, w, bias, by_columns, plain):
        linear = F.linear(x[:, 1:], w, bias)
        return linear, x[:, :-1] @ plain, by_columns.t() @ plain, by_columns.t() @ w.t()

    fast, programs = compiled(matmuls, "cpu", dynamic=True)
    sizes = [(67, 263, 131), (64, 257, 1025), (255, 1100, 1601), (601, 70, 300), (590, 2100, 260)]
    for count, (rows, columns, depth) in enumerate([*sizes, (2, 3, 5), (3, 131, 2), (311, 2, 17)]):
        threads(count % 3 + 1)
        shapes = (rows, depth + 1), (columns, depth), (columns,), (depth, rows), (depth, columns)
        inputs = [whole_numbers(*shape) for shape in shapes]
        assert all(map(torch.equal, fast(*inputs), matmuls(*inputs)))
    assert {multiplies_itself(program) for program in programs} == {4}


@own
@pytest.mark.parametrize("rows", [2, 7, 17])
def test_a_few_rows_as_in_decoding(threads, rows):
    def matmuls(x, w, plain):
        return F.linear(x, w), x @ plain

    threads(2)
    inputs = whole_numbers(rows, 1601), whole_numbers(2100, 1601), whole_numbers(1601, 2100)
    (program,) = check(matmuls, *inputs, target="cpu", exact=True)
    assert multiplies_itself(program) == 2


@own
def test_a_few_rows_of_any_depth_and_layout(threads):
    def matmuls(x, w, batch):
        return (
            F.linear(x, w),
            F.linear(x.t().contiguous().t(), w),
            torch.bmm(batch, w[: 2 * 9].view(2, 9, -1).mT),
        )

    fast, programs = compiled(matmuls, "cpu", dynamic=True)
    for count, (rows, columns, depth) in enumerate(
        [(4, 131, 4099), (3, 67, 70001), (3, 67, 257), (8, 18, 9001), (5, 129, 300)]
    ):
        threads(count % 3 + 1)
        inputs = [whole_numbers(*s) for s in ((rows, depth), (columns, depth), (2, rows, depth))]
        assert all(map(torch.equal, fast(*inputs), matmuls(*inputs)))
    assert multiplies_itself(programs[0]) == 3


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def half(request, monkeypatch):
    """A type that the library is slow at, as on most processors."""
    monkeypatch.setattr(routing, "_halves_of_the_library", set)
    return request.param


def rounded_once(function, inputs):
    return [result.to(inputs[0].dtype) for result in function(*(x.float() for x in inputs))]


@own
def test_halves_are_summed_in_f32_in_every_layout(half, threads):
    def matmuls(x, w, bias, by_columns, plain):
        linear = F.linear(x[:, 1:], w, bias)
        return linear, x[:, :-1] @ plain, by_columns.t() @ plain, by_columns.t() @ w.t()

    fast, programs = compiled(matmuls, "cpu", dynamic=True)
    sizes = [(67, 263, 131), (64, 257, 1025), (601, 70, 300), (5, 131, 1601), (2, 3, 5)]
    for count, (rows, columns, depth) in enumerate(sizes):
        threads(count % 3 + 1)
        shapes = (rows, depth + 1), (columns, depth), (columns,), (depth, rows), (depth, columns)
        inputs = [whole_numbers(*shape).to(half) for shape in shapes]
        assert all(map(torch.equal, fast(*inputs), rounded_once(matmuls, inputs)))
    assert {multiplies_itself(program) for program in programs} == {4}


@own
def test_convolutions_and_vector_matmuls_of_halves(half):
    def convolve(x, wide, square):
        dense = F.conv2d(x, wide, padding=(1, 2)), F.conv2d(x[:, :3], wide[:, :3], stride=2)
        vector = x[:1, 0, 0] @ x[1, 1].t()
        return *dense, F.conv2d(x, square, padding=1, groups=21), vector

    shapes = (3, 21, 27, 30), (37, 21, 3, 5), (21, 1, 3, 3)
    inputs = [whole_numbers(*shape).to(half) for shape in shapes]
    fast, programs = compiled(convolve, "cpu")
    assert all(map(torch.equal, fast(*inputs), rounded_once(convolve, inputs)))
    assert multiplies_itself(programs[0]) == 2


@own
def test_the_gradients_of_a_depthwise_convolution_of_halves(half):
    def gradients(x, w, grad):
        settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 19, [True, True, False]
        return torch.ops.aten.convolution_backward(grad, x, w, None, *settings)[:2]

    shapes = (2, 19, 13, 22), (19, 1, 3, 3), (2, 19, 13, 22)
    inputs = [whole_numbers(*shape).to(half) for shape in shapes]
    fast, programs = compiled(gradients, "cpu")
    assert all(map(torch.equal, fast(*inputs), rounded_once(gradients, inputs)))
    assert not any(isinstance(step, Call) for step in programs[0].program.steps)


@own
def test_the_library_convolves_halves_in_f32(half):
    def convolve(x, wide, grouped, grad):
        settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 2, [True, True, False]
        return (
            F.conv2d(x, wide, padding=2, groups=6),
            F.conv_transpose1d(x[:, :, 0], grouped[:, :, 0], stride=2),
            *torch.ops.aten.convolution_backward(grad, x, grouped, None, *settings)[:2],
        )

    shapes = (2, 6, 13, 22), (6, 1, 5, 5), (6, 3, 3, 3), (2, 6, 13, 22)
    inputs = [whole_numbers(*shape).to(half) for shape in shapes]
    fast, programs = compiled(convolve, "cpu")
    assert all(map(torch.equal, fast(*inputs), rounded_once(convolve, inputs)))
    calls = [step for step in programs[0].program.steps if isinstance(step, Call)]
    assert [call.args[0].dtype.torch for call in calls] == [torch.float32] * 3


@own
def test_attention_of_halves_is_one_kernel(half):
    def attend(q, k, v, mask):
        written = (q @ k.mT / 8 + mask).softmax(-1) @ v
        return written, F.scaled_dot_product_attention(q, k, v, mask)

    shapes = (2, 3, 70, 40), (2, 3, 301, 40), (2, 3, 301, 40), (70, 301)
    inputs = [torch.randn(shape).to(half) for shape in shapes]
    fast, programs = compiled(attend, "cpu")
    error = 2 * torch.finfo(half).eps
    torch.testing.assert_close(fast(*inputs), attend(*inputs), rtol=error, atol=error)
    assert multiplies_itself(programs[0]) == 2


@own
def test_attention_to_more_keys_than_are_packed_at_once(threads):
    def attend(q, k, v, seen):
        return (q @ k.mT / 4).where(seen, -torch.inf).softmax(-1) @ v

    threads(2)
    q, v = torch.randn(1, 2, 200, 40), torch.randn(1, 2, 30011, 70)
    k = torch.randn(1, 2, 40, 30011).mT
    seen = torch.arange(30011) >= torch.arange(200)[:, None] * 101 + 77
    fast, programs = compiled(attend, "cpu")
    want = F.scaled_dot_product_attention(q, k, v, seen, scale=0.25)
    torch.testing.assert_close(fast(q, k, v, seen), want, rtol=1e-4, atol=1e-5)
    assert multiplies_itself(programs[0]) == 1


@own
@pytest.mark.parametrize("channels", [100, 256, 300])
def test_a_window_deeper_than_a_chunk_or_a_span(channels):
    inputs = whole_numbers(2, channels, 19, 18), whole_numbers(19, channels, 5, 5)
    (program,) = check(lambda x, w: F.conv2d(x, w, padding=2), *inputs, target="cpu", exact=True)
    assert multiplies_itself(program) == 1


@own
def test_the_bits_do_not_depend_on_the_threads(threads):
    x, w = torch.randn(600, 700), torch.randn(90, 700)
    fast, _ = compiled(F.linear, "cpu")
    results = [threads(count) or fast(x, w) for count in (1, 2, 5)]
    assert all(torch.equal(result, results[0]) for result in results)


@own
def test_pointwise_work_joins_the_matmul_that_it_follows():
    def block(x, w, bias, gate, keys):
        hidden = F.gelu(torch.addmm(bias, x, w, alpha=0.1, beta=2)) * (x @ gate) / 8
        heads = (hidden @ keys / 8).view(2, 45, 3, 32).transpose(1, 2).contiguous()
        return (heads @ heads.mT / 8).masked_fill(torch.arange(45) > 40, 0).half()

    shapes = (90, 70), (70, 77), (77,), (70, 77), (77, 96)
    (program,) = check(block, *(torch.randn(shape) / 2 for shape in shapes), target="cpu")
    assert multiplies_itself(program) == len(kernels_of(program)) == 4


@own
def test_a_batch_may_share_either_operand_or_both():
    def shared(a, b):
        one_a, one_b = a[1].expand_as(a), b[2].expand_as(b)
        return torch.bmm(one_a, b), torch.bmm(a, one_b), torch.bmm(one_a, one_b)

    inputs = whole_numbers(4, 40, 50), whole_numbers(4, 50, 60)
    (program,) = check(shared, *inputs, target="cpu", exact=True)
    assert multiplies_itself(program) == 3


@own
def test_a_result_may_replace_an_operand():
    def square(x, w):
        x.copy_(x @ w)
        return w.add_(w @ w)

    check(square, whole_numbers(400, 100), whole_numbers(100, 100), target="cpu", exact=True)


@own
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_convolutions(dynamic):
    def convolve(x, wide, point, bias):
        padded = F.conv2d(x, wide, bias, padding=(1, 2)).relu()
        sparse = F.conv2d(x, wide, stride=(2, 1), dilation=2)
        thin = F.conv2d(x[:, :3], wide[:, :3], padding=(3, 1))
        return padded, sparse, thin, F.conv2d(x, point), F.conv2d(x, point, stride=2, padding=1)

    shapes = (3, 21, 27, 30), (37, 21, 3, 5), (37, 21, 1, 1), (37,)
    inputs = [whole_numbers(*shape) for shape in shapes]
    programs = check(convolve, *inputs, target="cpu", dynamic=dynamic)
    assert list(map(multiplies_itself, programs)) == [5] * (1 + dynamic)


@own
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_depthwise_convolutions_and_their_gradients_are_kernels(dynamic):
    def convolve(x, square, bias, sound, line):
        torch._check(square.shape[2:] == (3, 3) and line.shape[2] == 11)  # as a module's would be
        last = x.contiguous(memory_format=torch.channels_last)
        return (
            F.conv2d(x, square, bias, padding=1, groups=19).relu(),
            F.conv2d(last, square, stride=(2, 3), padding=(2, 0), dilation=(2, 1), groups=19),
            F.conv1d(sound, line, bias, padding=10, groups=19)[..., :50],
        )

    shapes = (2, 19, 13, 22), (19, 1, 3, 3), (19,), (3, 19, 50), (19, 1, 11)
    inputs = [whole_numbers(*shape).requires_grad_() for shape in shapes]
    programs = check(convolve, *inputs, target="cpu", dynamic=dynamic, grad=True)
    calls = [s.op for p in programs for s in p.program.steps if isinstance(s, Call)]
    assert not any("convolution" in op for op in calls)


@own
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_convolutions_of_one_and_three_dimensions(dynamic):
    def convolve(sound, filters, video, cubes):
        strided = F.conv1d(sound, filters, stride=2)
        mono = F.conv1d(sound[:, :1], filters[:, :1], padding=4, dilation=2)
        return strided, mono, F.conv3d(video, cubes, stride=(1, 2, 1), padding=(1, 0, 2))

    shapes = (3, 21, 700), (37, 21, 10), (2, 17, 7, 12, 13), (19, 17, 3, 2, 4)
    inputs = [whole_numbers(*shape) for shape in shapes]
    programs = check(convolve, *inputs, target="cpu", dynamic=dynamic, exact=True)
    assert {multiplies_itself(program) for program in programs} == {3}


@own
def test_an_infinity_stays_in_its_row_and_column():
    x, w = torch.randn(20, 300), torch.randn(259, 300)
    x[19, 199] = w[258, 0] = torch.inf
    got = compiled(F.linear, "cpu")[0](x, w)
    torch.testing.assert_close(got, F.linear(x, w), equal_nan=True, rtol=1e-4, atol=1e-4)


@own
def test_the_reference_gives_the_same_meaning_to_a_matmul():
    def program(x, w, m):
        return F.conv2d(x, w, padding=1, stride=2).flatten(2) @ m

    inputs = (
        whole_numbers(2, 16, 31, 33),
        whole_numbers(40, 16, 3, 3),
        whole_numbers(272, 20).sign(),
    )
    (built,) = check(program, *inputs, target="cpu")
    assert torch.equal(run_ir(built.program, "reference", *inputs)[0], program(*inputs))


class Weighted(torch.nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(whole_numbers(*shape) for shape in shapes)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights.parameters())


def packed_matmuls(program):
    """How many of the routine's matmuls read panels."""
    sources = [source for step in program.kernels for source in step.sources]
    return sum("true, left, right, finish" in source.text for source in sources)


@own
@torch.no_grad()
@pytest.mark.parametrize("columns, depth", [(263, 131), (576, 1601), (70, 300)])
def test_frozen_weights_are_read_in_panels_with_ragged_edges(threads, columns, depth):
    def matmuls(x, by_columns, w, bias, plain):
        return F.linear(x, w[:, 1:], bias).relu(), x @ plain, by_columns.t() @ plain

    model = Weighted(matmuls, (columns, depth + 1), (columns,), (depth, columns))
    fast, programs = compiled(model, "cpu", freezing=True, dynamic=True)
    for count, rows in [(1, 67), (2, 601), (2, 2), (2, 17), (5, 295), (5, 7)]:
        threads(count)
        inputs = whole_numbers(rows, depth), whole_numbers(depth, rows)
        assert all(map(torch.equal, fast(*inputs), model(*inputs)))
        model.weights[0].neg_()
    assert {packed_matmuls(program) for program in programs} == {3}
    assert len(programs[0].program.steps[0].results) == 2


@own
@torch.no_grad()
@pytest.mark.parametrize("head", [8, 32, 40, 64, 96, 128])
@pytest.mark.slow
def test_panels_are_read_when_heads_split_the_columns(head):
    def project(x, w):
        return F.linear(x, w).view(2, 45, 3, 5, head).permute(2, 0, 3, 1, 4).contiguous()

    model, x = Weighted(project, (15 * head, 70)), whole_numbers(2, 45, 70)
    fast, programs = compiled(model, "cpu", freezing=True)
    assert torch.equal(fast(x), model(x))
    assert packed_matmuls(programs[0]) == 1


@own
@torch.no_grad()
@pytest.mark.parametrize("channels", [21, 300])
def test_frozen_filters_are_kept_only_as_panels(threads, channels):
    def convolve(x, wide, point):
        return F.conv2d(x, wide, padding=2), F.conv2d(x, point, stride=2)

    threads(2)
    model = Weighted(convolve, (100, channels, 3, 5), (150, channels, 1, 1))
    x = whole_numbers(2, channels, 19, 18)
    fast, programs = compiled(model, "cpu", freezing=True)
    assert all(map(torch.equal, fast(x), model(x)))
    (once,) = (step for step in programs[0].program.steps if getattr(step, "op", "") == "once")
    assert packed_matmuls(programs[0]) == len(once.results) == 2


@own
@torch.no_grad()
def test_no_copy_is_kept_of_what_is_written_or_meets_few_rows():
    def matmuls(x, steady, changing):
        return F.linear(x[:4], steady), F.linear(x, changing.add_(1))

    model, x = Weighted(matmuls, (300, 400), (300, 400)), whole_numbers(50, 400)
    fast, programs = compiled(model, "cpu", freezing=True)
    for _ in range(2):
        assert torch.equal(fast(x)[1], F.linear(x, model.weights[1]))
    assert multiplies_itself(programs[0]) == 2


@own
@pytest.mark.slow
def test_frozen_halves(half):
    model = torch.nn.Sequential(torch.nn.Conv2d(21, 70, 3), torch.nn.Flatten(2))
    model.append(torch.nn.Linear(9 * 12, 130, bias=False)).requires_grad_(False).to(half)
    for weight in model.parameters():
        weight.copy_(whole_numbers(*weight.shape) / 8)
    x = whole_numbers(3, 21, 11, 14).to(half)
    got = compiled(model, "cpu", freezing=True)[0](x)
    rounded = model[:2].double()(x.double()).to(half)
    assert torch.equal(got, model[2].double()(rounded.double()).to(half))


@own
@pytest.mark.parametrize("freezing", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_work_that_moves_between_threads_changes_no_bit(threads, freezing):
    """Of six threads, some are always behind."""

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.deep, self.narrow = torch.nn.Linear(1700, 2100), torch.nn.Linear(100, 130)
            self.codes = torch.nn.Buffer(torch.randint(-99, 99, (3000, 1700), dtype=torch.int8))

        def forward(self, x, tall, batches):
            few = F.linear(x[:20].bfloat16(), self.codes.bfloat16())
            return self.deep(x).relu(), self.narrow(tall), batches @ batches.mT, few

    inputs = torch.randn(300, 1700), torch.randn(9000, 100), torch.randn(11, 150, 200)
    fast, _ = compiled(Layers().requires_grad_(False), "cpu", freezing=freezing)
    threads(1)
    alone = fast(*inputs)
    threads(6)
    for _ in range(10):
        assert all(map(torch.equal, fast(*inputs), alone))
