"""What all the passes together put in one kernel, and what they must not."""

import pytest
import torch
import torch.nn.functional as F
from support import check, kernels_of

from polyfuse.core.ir.scalar import IndexTest, Op


def only_nest(programs):
    (kernel,) = kernels_of(*programs)
    (nest,) = kernel.nests
    return nest


def count(nest, op):
    return sum(isinstance(s, Op) and s.op == op for s in nest.statements())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: (x * w + 1).softmax(-1) * 2,
        lambda x, w: (x + w).log_softmax(1).exp(),
        lambda x, w: F.gelu(F.layer_norm(x.tanh() + x, w.shape, w)),
        lambda x, w: (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) * w, x.amax(-1)),
        lambda x, w: F.silu(F.group_norm(x, 2)),
        lambda x, w: (x.sigmoid() * w).cumsum(-1) + x,
    ],
)
def test_a_reduction_with_its_neighbours_is_one_kernel(program, dynamic):
    only_nest(check(program, torch.randn(3, 6, 40), torch.randn(40), dynamic=dynamic))


def test_sibling_reductions_share_a_loop():
    nest = only_nest(check(lambda x: (x.sum(1), x.amax(1), (x * x).sum(1)), torch.randn(8, 50)))
    assert len(nest.stages) == 1


def test_sibling_pointwise_results_share_their_reads():
    nest = only_nest(check(lambda x: (x.sin(), x.cos(), x.exp().view(-1)), torch.randn(8, 50)))
    assert len(nest.accesses) == 4


def test_a_dear_row_is_kept_and_not_computed_again():
    (program,) = check(lambda x: x.tanh().softmax(-1), torch.randn(8, 50))
    assert count(only_nest([program]), "tanh") == 1
    assert kernels_of(program)[0].locals and len(kernels_of(program)[0].writes) == 1


def test_a_dear_value_is_not_recomputed_for_each_use():
    programs = check(lambda x, y: x.exp()[None, :] * y, torch.randn(50), torch.randn(30, 50))
    holders = [n for k in kernels_of(*programs) for n in k.nests if count(n, "exp")]
    assert [nest.extent for nest in holders] == [50]


def test_repeated_work_is_done_once():
    programs = check(lambda x, a: (a @ x.erf(), a @ x.erf() + 1), *torch.randn(2, 30, 30))
    assert sum(count(nest, "erf") for k in kernels_of(*programs) for nest in k.nests) == 1


def test_loops_follow_the_layout_of_the_data():
    x = torch.randn(4, 6, 5, 7).contiguous(memory_format=torch.channels_last)
    (program,) = check(lambda x: x.relu() + 1, x)
    assert [axis.extent for axis in program.kernels[0].kernel.nests[0].axes] == [x.numel()]


def test_halves_of_a_concatenation_need_no_masks():
    nest = only_nest(check(lambda x: x + torch.cat((-x[:, 8:], x[:, :8]), 1), torch.randn(5, 16)))
    assert not any(isinstance(statement, IndexTest) for statement in nest.body)


def test_an_optimizer_step_is_one_launch():
    def step(weights, gradients, moments):
        for w, g, m in zip(weights, gradients, moments, strict=True):
            m.mul_(0.9).add_(g)
            w.sub_(m, alpha=0.1)

    tensors = [[torch.randn(n) for n in (3, 40, 40, 500)] for _ in range(3)]
    (kernel,) = kernels_of(*check(step, *tensors))
    assert len(kernel.nests) == 4


def test_a_norms_backward_reads_its_operands_in_one_kernel():
    x, w, b = (torch.randn(s, requires_grad=True) for s in [(300, 256), 256, 256])
    _, backward = check(lambda x, w, b: F.layer_norm(x, (256,), w, b) / 99, x, w, b, grad=True)
    large = [k for k in kernels_of(backward) if any(r.numel == x.numel() for r in k.reads)]
    assert len(large) == 1


def test_a_result_needed_by_other_rows_is_not_fused_and_the_reason_is_kept():
    def program(x):
        y = x.exp().sin()
        return y + y.t(), y

    (compiled,) = check(program, torch.randn(20, 20))
    assert len(compiled.kernels) == 2
    assert "may touch the same element" in compiled.program.refusals[0].reason


def test_a_dying_operand_is_overwritten_only_element_for_element():
    a = torch.randn(96, 96) / 9
    (same,) = check(lambda a: (a @ a).tanh() @ a, a)
    (mirrored,) = check(lambda a: (a @ a).flip(0).tanh() @ a, a)
    assert set(kernels_of(same)[0].writes) == set(kernels_of(same)[0].reads)
    assert set(kernels_of(mirrored)[0].writes).isdisjoint(kernels_of(mirrored)[0].reads)


def test_a_long_chain_needs_no_deep_recursion():
    def chain(x):
        for _ in range(400):
            x = x.sin() + 0.1
        return x

    assert len(kernels_of(*check(chain, torch.randn(9)))) <= 4


def test_interleaved_groups_are_reduced_down_columns_first():
    x = torch.randn(2, 24, 20, 20).contiguous(memory_format=torch.channels_last)
    (program,) = check(lambda x: F.silu(F.group_norm(x, 8)), x)
    large = [n for k in program.kernels for n in k.kernel.nests if n.extent.hint >= 48]
    assert all(nest.axes[-1].extent.hint >= 24 for nest in large)
