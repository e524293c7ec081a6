"""The programs behind the design's guarantees, and the regression cases, on the CPU target."""

import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from polyfuse_conformance.programs.cases import found_cases, open_cases
from support import check, compiled

sys.path.insert(0, str(Path(__file__).parent / "cases"))

import replay

CASES = open_cases.CASES | found_cases.CASES
each_target = pytest.mark.parametrize("target", ["reference", "cpu"])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", CASES)
def test_regression_case(name, monkeypatch):
    monkeypatch.setenv("POLYFUSE_STRICT", "1")
    replay.check(*CASES[name], "polyfuse", "cpu")


@each_target
def test_argmax_over_equal_values_indexes_the_first(target):
    def pooled(ids, hidden):
        return hidden[torch.arange(2), ids.argmax(-1)]

    check(pooled, torch.full((2, 77), 49407), torch.randn(2, 77, 16), target=target, exact=True)


@each_target
def test_indices_are_not_incremented_while_a_reduction_still_reads_them(target):
    def program(ids, table):
        shifted = ids + 1
        pooled = F.embedding(ids, table).sum(1)
        ids.copy_(shifted)
        return pooled, F.embedding(shifted, table).mean(1)

    check(program, torch.randint(99, (64, 40)), torch.randn(100, 33), target=target)


@each_target
def test_half_precision_reflection_pad_gradient(target):
    def program(grad, x, dead):
        back = torch.ops.aten.reflection_pad2d_backward(grad, x, [1, 1, 1, 1])
        return (torch.where(dead, 0, back).float() * x).sum((0, 2, 3))

    # Small whole numbers keep every partial sum exact, whatever its order.
    grad, x = (torch.randint(-4, 5, (2, 5, n, n)).half() for n in (19, 17))
    check(program, grad, x, torch.rand(x.shape) > 0.5, target=target, exact=True)


@each_target
def test_a_matmul_with_ragged_edges(target):
    inputs = torch.randn(77, 33), torch.randn(33, 257), torch.randn(257)
    check(lambda a, b, bias: (a[1:] @ b + bias).relu(), *inputs, target=target)


@each_target
def test_any_nan_in_half_precision(target):
    fast, _ = compiled(lambda x: x.isnan().any(), target)
    x = torch.zeros(1, 1024, 1024, dtype=torch.float16)
    assert not fast(x)
    x[0, -1, -1] = torch.nan
    assert fast(x)


@each_target
def test_a_bad_index_names_the_operator_the_line_the_value_and_the_limit(target):
    fast, _ = compiled(lambda x, at: x[:, at] * 2, target)
    x = torch.randn(3, 77)
    message = r"index 992 is out of range for dimension 1 of size 77\n.*aten.index.*guarantees.py:"
    with pytest.raises(IndexError, match=message):
        fast(x, torch.tensor([0, 992]))
    assert torch.equal(fast(x, torch.tensor([0, -1])), x[:, [0, -1]] * 2)


@each_target
def test_a_bad_index_is_found_where_its_result_is_never_used(target):
    fast, _ = compiled(lambda table, ids: F.embedding(ids, table)[0] + 1, target)
    with pytest.raises(IndexError, match="index 9 "):
        fast(torch.randn(4, 8), torch.tensor([0, 9]))


@each_target
def test_a_bad_index_leaves_the_inputs_as_they_were(target):
    def program(table, rows):
        table[rows] = 1.0

    table = torch.zeros(4, 8)
    with pytest.raises(IndexError):
        compiled(program, target)[0](table, torch.tensor([0, 2**40]))
    assert not table.any()


def test_a_fault_is_raised_only_in_the_thread_that_made_it():
    fast, _ = compiled(lambda x, at: x[at] + 1, "cpu")
    x, faults = torch.randn(9, 64), {0: 0, 99: 0}
    fast(x, torch.tensor([0]))

    def call(index):
        for _ in range(300):
            try:
                fast(x, torch.tensor([index]))
            except IndexError:
                faults[index] += 1

    threads = [threading.Thread(target=call, args=(index,)) for index in faults]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert faults == {0: 0, 99: 300}
