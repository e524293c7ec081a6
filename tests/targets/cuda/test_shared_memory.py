"""Each kind of kernel, at a real size, is built for the GPUs with the least shared memory."""

from functools import partial

import pytest
import support
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from polyfuse.core.autotune import tuner
from polyfuse.core.driver import compiler
from polyfuse.core.passes.context import Context
from polyfuse.core.plugins import registry
from polyfuse.targets.cuda import builder
from polyfuse.targets.cuda.gpus import shared_bytes
from polyfuse.targets.cuda.matmuls import tiles
from polyfuse.targets.cuda.target import CudaTarget

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
LIMIT = 101_376  # of sm_86, sm_89 and sm_120


def empty(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype)


def attention(head, *dtypes, width=None, keys=1024, queries=1024, turned=False):
    """Written-out attention with a bias of each type; one of bools is a mask.

    `queries` is how many rows each bias has.
    """

    def function(q, k, v, *biases):
        scores = (q @ k.mT).float()
        for x in biases:
            x = x.mT if turned else x
            scores = scores.masked_fill(x, -1e4) if x.dtype is torch.bool else scores + x.float()
        return scores.softmax(-1).to(v.dtype) @ v

    shapes = (1024, head), (keys, head), (keys, width or head)
    operands = [empty(4, 8, *shape, dtype=BF16) for shape in shapes]
    return function, *operands, *(empty(queries, keys, dtype=t) for t in dtypes)


def flex(head, dtype):
    mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 1024, 1024, device="cpu")

    def function(q, k, v, table, bias):
        def score(s, b, h, query, key):
            return s + table[h, (query - key).abs()] + bias[query, key]

        return flex_attention(q, k, v, score, mask)

    operands = (empty(4, 8, 1024, head, dtype=F16) for _ in range(3))
    return function, *operands, empty(8, 1024, dtype=dtype), empty(1024, 1024, dtype=dtype)


def pointwise(dtype):
    return lambda x, y: F.gelu(x) * y, empty(4096, 4096, dtype=dtype), empty(4096, dtype=dtype)


def transpose(dtype):
    def function(a, b, c, d):
        return a + b.t() * c.t() - d.t()

    return function, *(empty(8192, 8192, dtype=dtype) for _ in range(4))


def along(operator, dimension, shape, dtype):
    return lambda x: operator(x, dimension), empty(*shape, dtype=dtype)


def softmax_with_two_layouts(dimension, length, dtype):
    def function(x, y, picks):
        result = (x + y.t() + y.t().gather(dimension, picks)).softmax(dimension)
        return result, result.t().contiguous(), result > 0.5

    shape = (length, 8192) if dimension == 0 else (8192, length)
    picks = empty(*shape, dtype=torch.int64)
    return function, empty(*shape, dtype=dtype), empty(*shape[::-1], dtype=dtype), picks


def norm_backward(width, dtype):
    def function(grad, x, mean, scale, w):
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(grad, x, [width], mean, scale, w, w, [True] * 3)

    shapes = (4096, width), (4096, width), (4096, 1), (4096, 1), (width,)
    return function, *(empty(*shape, dtype=dtype) for shape in shapes)


def matmul(m, k, n, dtype=BF16):
    """`dtype` is that of the pointwise work that follows."""
    operands = empty(m, k, dtype=BF16), empty(n, k, dtype=BF16), empty(m, n, dtype=dtype)
    return lambda x, w, skip: F.linear(x, w).relu() + skip, *operands


def matmul_with_two_layouts(dtype):
    def function(x, w, skip, other, table, picks):
        return (F.linear(x, w) * skip).view(16, 256, 4096) + other.t() + table[picks]

    others = empty(4096, 256, dtype=dtype), empty(99, dtype=dtype)
    picks = empty(256, 4096, dtype=torch.int64)
    return function, *matmul(4096, 64, 4096, dtype)[1:], *others, picks


def projections():
    return lambda x, *ws: [x @ w for w in ws], *(empty(1024, 1024, dtype=F16) for _ in range(4))


def convolution(channels, side):
    shapes = (16, channels, side, side), (256, channels, 3, 3)
    x, w = (empty(*s, dtype=BF16).contiguous(memory_format=torch.channels_last) for s in shapes)
    return lambda x, w: F.conv2d(x, w, padding=1).relu(), x, w


QUICK = {
    "pointwise": partial(pointwise, F32),
    "transpose": partial(transpose, F32),
    "reduction": partial(along, torch.softmax, 1, (2048, 4096), F32),
    "scan": partial(along, torch.cumsum, 1, (2048, 4096), F32),
    "sums across rows": partial(norm_backward, 1024, F32),
    "attention with an f32 bias": partial(attention, 64, F32),
    "matmul": partial(matmul, 4096, 1024, 4096),
    "convolution": partial(convolution, 64, 32),
}
SLOW = {
    "attention with 24 biases": partial(attention, 256, *[F32] * 24),
    "matmuls of one operand": projections,
    "matmul of few rows": partial(matmul, 16, 4096, 4096),
    "matmul of few columns": partial(matmul, 4096, 4096, 16),
    "matmul before f32": partial(matmul, 8192, 64, 4096, F32),
    "matmul before f64": partial(matmul, 8192, 64, 4096, F64),
    "convolution of 3 channels": partial(convolution, 3, 128),
    "convolution of 256 channels": partial(convolution, 256, 16),
    "attention of 256 and 64": partial(attention, 256, F32, width=64),
    "attention of 64 and 256": partial(attention, 64, F32, width=256),
    "attention with ragged keys": partial(attention, 128, F32, BF16, keys=1023),
    "attention with a bias for each key": partial(attention, 256, F32, F32, queries=1),
    "attention with transposed biases": partial(attention, 64, F32, F32, turned=True),
    "attention with 8 biases": partial(attention, 256, *[F32] * 8),
}
for head in (16, 64, 128, 256):
    for types in (), [torch.bool], [BF16], [F32, F64, BF16, torch.bool]:
        SLOW[f"attention of {head} with {types}"] = partial(attention, head, *types)
for head in (64, 256):
    SLOW[f"flex attention of {head}"] = partial(flex, head, F32)
for dtype in (BF16, F64):
    SLOW[f"pointwise {dtype}"] = partial(pointwise, dtype)
    SLOW[f"transpose {dtype}"] = partial(transpose, dtype)
    SLOW[f"matmul with two layouts {dtype}"] = partial(matmul_with_two_layouts, dtype)
    for length in (4096, 16384):
        SLOW[f"sums across rows of {length} {dtype}"] = partial(norm_backward, length, dtype)
    for operator in (torch.var, torch.max, torch.cummax):
        for dimension, shape in (1, (2048, 16384)), (0, (4096, 2048)), (1, (2, 1 << 22)):
            name = f"{operator.__name__} along {dimension} of {shape} {dtype}"
            SLOW[name] = partial(along, operator, dimension, shape, dtype)
    for dimension, length in (0, 512), (0, 4096), (1, 64), (1, 16384):
        name = f"softmax along {dimension} of {length} with two layouts {dtype}"
        SLOW[name] = partial(softmax_with_two_layouts, dimension, length, dtype)


def target_for(capability, processors=68):
    target = CudaTarget(torch.device("cpu"))
    target._capabilities, target._processors = [capability], processors
    return target


@pytest.fixture
def kernels_of(monkeypatch):
    """The kernels that a case hands to the target. None is built, and no launch does anything."""
    monkeypatch.setattr(compiler, "Context", lambda *given: Context(*given[:3], lambda offer: True))
    kernels = []

    class Collector(CudaTarget):
        def schedules(self, kernel):
            kernels.append(kernel)
            return super().schedules(kernel)

        def build(self, sources, workshop):
            return [b"not built"] * len(sources)

        def load(self, source, artifact):
            return lambda *arguments: None

    def collect(function, *inputs):
        with registry.supplied("collector", Collector):
            support.compiled(function, "collector")[0](*inputs)
        return kernels

    return collect


@pytest.fixture
def built(monkeypatch, tmp_path_factory):
    """What Triton says of each variant of a source."""

    def build(source, capability, **facts):
        monkeypatch.chdir(tmp_path_factory.mktemp("build"))
        given = source.name, source.text, {**source.facts, **facts}, capability
        return [kernel.metadata for kernel in builder.compile_kernel(*given)]

    return build


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_the_default_schedule_fits(name, kernels_of, built):
    kernels, texts = kernels_of(*(QUICK | SLOW)[name]()), []
    for capability in (86, 89, 120):
        target = target_for(capability)
        for source in (target.emit(x) for k in kernels for x in target.schedules(k)[0]):
            texts.append(source.text)
            for variant in built(source, capability):
                assert variant.shared <= LIMIT and variant.num_stages == source.facts["stages"]
    multiplies = any(word in name for word in ("attention", "matmul", "convolution"))
    assert texts and any("gpu.dot(" in text for text in texts) == multiplies


@pytest.mark.parametrize(
    "name",
    ["attention with a bias for each key", f"softmax along 0 of 512 with two layouts {BF16}"],
)
def test_index_checks_and_several_joins_have_a_cost(name, kernels_of):
    target = target_for(90)
    times = [target.estimate(kernel) for kernel in kernels_of(*SLOW[name]())]
    assert times and all(time is None or 0 < time < 1 for time in times)


def test_a_small_gpu_loads_less_ahead_for_many_biases(kernels_of):
    def scores_in_flight(capability):
        settings = target_for(capability).schedules(kernel)[0][-1].settings
        ((keys, queries),) = settings["nests"][0]["stages"]
        return keys * queries * settings["stages"]

    kernel = kernels_of(*attention(64, F32, F32, F32))[-1]
    assert scores_in_flight(86) < scores_in_flight(90)


def test_a_kernel_that_was_underestimated_is_built_with_a_shallower_pipeline(kernels_of, built):
    kernel, target = kernels_of(*attention(128, F32, F32))[-1], target_for(86)
    (variant,) = built(target.emit(target.schedules(kernel)[0][-1]), 86, stages=5)
    assert variant.shared <= LIMIT and variant.num_stages < 5


@pytest.mark.filterwarnings("error::polyfuse.PolyfuseWarning", "ignore:.*emulated")
def test_the_tuner_passes_over_what_does_not_fit(device, monkeypatch, tmp_path):
    # Its operands need 256 KiB, more than any GPU has.
    monkeypatch.setattr(
        tiles, "shapes", lambda *_: [tiles.Shape(16, 16, 64, 4, 2), tiles.Shape(16, 16, 8192, 4, 1)]
    )
    monkeypatch.setattr(compiler, "LibraryChoice", lambda *_: lambda offer: True)
    monkeypatch.setattr(tuner, "fastest", lambda target, runs: len(runs) - 1)
    x, w = (torch.randint(-1, 2, (16, 8192), device=device).half() for _ in range(2))
    options = {"mode": "max-autotune-no-cudagraphs", "cache_dir": str(tmp_path)}
    (program,) = support.check(F.linear, x, w, target="cuda", **options)
    (launch,) = program.kernels[0].built.schedule
    assert launch.settings["nests"][0]["stages"] == [[64]] and not program.notes


def test_the_limit_is_the_devices_own(gpu):
    found = torch.cuda.get_device_properties(gpu)
    assert shared_bytes(10 * found.major + found.minor) == found.shared_memory_per_block_optin


@pytest.mark.parametrize(("head", "count"), [(64, 4), (256, 20)])
def test_attention_with_many_biases_keeps_a_fast_schedule(gpu, head, count):
    function, *inputs = attention(head, *[F32] * count)
    inputs = [torch.randn_like(x, device=gpu) / 4 for x in inputs]
    (program,) = support.check(function, *inputs, target="cuda")
    assert not program.notes and "lib.attend(" in program.kernels[-1].sources[0].text
