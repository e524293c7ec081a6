"""Embedding bags, segment reductions and jagged tensors."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled

import polyfuse

aten, slow = torch.ops.aten, pytest.mark.slow
TARGETS = ["reference", *(pytest.param(name, marks=slow) for name in ("cpu", "cuda", "xpu"))]
pytestmark = pytest.mark.filterwarnings("ignore::polyfuse.PolyfuseWarning")
INDICES, OFFSETS = torch.tensor([3, 1, 1, 4, 0, 3, 2, 2]), torch.tensor([0, 0, 3, 4, 4, 8])


def table(dtype=torch.float32):
    """With ties, and a NaN that comes first in one bag and later in another."""
    rows = torch.randint(-2, 3, (5, 3)).to(dtype)
    rows[3, 0] = torch.nan
    return rows.requires_grad_()


@pytest.mark.parametrize("target", TARGETS)
def test_bags_and_their_gradients(target):
    def bags(rows, indices, offsets, weights):
        pooled = [F.embedding_bag(indices, rows, offsets, mode=x) for x in ("sum", "mean", "max")]
        settings = {"padding_idx": 4, "include_last_offset": True}
        for mode in "mean", "max":
            pooled.append(F.embedding_bag(indices, rows, offsets, mode=mode, **settings))
        pooled.append(
            F.embedding_bag(indices, rows, offsets, mode="sum", per_sample_weights=weights)
        )
        return *pooled, F.embedding_bag(indices.view(2, -1), rows)

    weights = torch.randn(8, requires_grad=True)
    check(bags, table(), INDICES, OFFSETS, weights, grad=True, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_one_bag_may_be_far_longer_than_the_others(target):
    def bags(rows, indices, offsets, weights):
        settings = {"mode": "sum", "per_sample_weights": weights, "padding_idx": 2}
        return F.embedding_bag(indices, rows, offsets), F.embedding_bag(
            indices, rows, offsets, **settings
        )

    offsets = torch.tensor([0, 1, 1, 2, 27, 28, 28, 29])
    given = torch.randn(5, 3), torch.randint(5, (30,)), offsets, torch.randn(30)
    check(bags, *given, target=target, dynamic=True)


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("offsets", [[0, 2, 6], [0, 8, 8], [0]])
def test_entries_past_the_last_offset_count_as_in_eager(dtype, offsets):
    def bags(rows, indices, offsets):
        modes = "sum", "mean", "max"
        return [
            F.embedding_bag(indices, rows, offsets, mode=x, include_last_offset=True) for x in modes
        ]

    given = table(dtype), INDICES.int(), torch.tensor(offsets).int()
    if len(offsets) > 1:  # For sums, eager's gradient then reads outside its memory.
        check(bags, *given, dynamic=True)
        check(lambda *given: bags(*given)[1:], *given, grad=True)
    check(bags, given[0], given[1][:0], given[2] * 0)


@pytest.mark.parametrize("target", TARGETS)
def test_bad_bags_raise(target):
    fast, _ = compiled(lambda *given: F.embedding_bag(*given, mode="sum"), target)
    for indices, offsets, message in [
        ([0, 5, 1], [0, 1, 2], "index 5 is out of range"),
        ([0, -1, 1], [0, 1, 2], "index -1 is out of range"),
        ([0, 1, 2], [1, 1, 2], r"offsets\[0\] has to be 0"),
        ([0, 1, 2], [0, 1, 4], "greater than input's length"),
        ([0, 1, 2], [0, 3, 1], "must not decrease"),
    ]:
        given = torch.tensor(indices), torch.randn(5, 3), torch.tensor(offsets)
        with pytest.raises(RuntimeError):
            F.embedding_bag(*given, mode="sum")
        with pytest.raises(RuntimeError, match=message):
            fast(*given)
            polyfuse.synchronize()


@pytest.mark.parametrize("target", TARGETS)
def test_segments_and_their_gradients(target):
    def reduced(data, offsets):
        kinds = "sum", "mean", "max", "min", "prod"
        rows = [torch.segment_reduce(data, x, lengths=offsets.diff()) for x in kinds]
        inner = torch.stack([offsets, offsets // 2 + 1, offsets])
        settings = {"offsets": inner, "axis": 1, "initial": 1.5}
        return rows, [torch.segment_reduce(data.t(), x, **settings) for x in kinds]

    data = table().detach()[INDICES].requires_grad_()
    check(reduced, data, OFFSETS, grad=True, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_bad_segments_and_offsets_raise(target):
    data = torch.randn(5, 2)
    for function, cases in [
        (lambda x: torch.segment_reduce(data, "sum", lengths=x), ([6, -1], [2, 2], [4, 4])),
        (lambda x: torch.segment_reduce(data, "max", offsets=x), ([0, 3, 2],)),
        (lambda x: aten._jagged_to_padded_dense_forward(data, [x], [3]), ([0, 3, 2], [0, 3, 7])),
        (lambda x: aten._padded_dense_to_jagged_forward(data.t(), [x], 7), ([0, 2, 5], [0, 1, 7])),
    ]:
        fast, _ = compiled(function, target)
        for case in map(torch.tensor, cases):
            for run in function, fast:
                with pytest.raises(RuntimeError, match=None if run is function else "in aten"):
                    run(case)
                    polyfuse.synchronize()


@pytest.mark.parametrize("target", TARGETS)
def test_jagged_tensors_are_padded_and_reduced(target):
    def function(x):
        padded = torch.nested.to_padded_tensor(x * 2, -1.0)
        return padded, x.softmax(1).values(), x.sin().amax(1), x.detach().mean(1)

    values, outcomes = torch.randn(8, 3, requires_grad=True), []
    for run in compiled(function, target, dynamic=None)[0], function:
        x = torch.nested.nested_tensor_from_jagged(values, OFFSETS, min_seqlen=0, max_seqlen=4)
        results = run(x)
        loss = sum(y.nan_to_num().sin().sum() for y in results[:3])
        outcomes.append((results, torch.autograd.grad(loss, values)))
    torch.testing.assert_close(*outcomes, equal_nan=True)
