"""Memory planning, and what each call checks of its inputs."""

import dataclasses
import textwrap
import weakref

import pytest
import torch
from support import compiled

from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.errors import BuildError, PolyfuseWarning
from polyfuse.core.ir.parser import parse
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.core.runtime.executable import Use


def spying(allocations, **abilities):
    class Spy(ReferenceTarget):
        def capabilities(self):
            return dataclasses.replace(super().capabilities(), **abilities)

        def allocator(self):
            allocate = super().allocator()

            def noted(shape, strides, dtype):
                allocations.append(allocate(shape, strides, dtype))
                return allocations[-1]

            return noted

    return registry.supplied("spy", Spy)


@pytest.mark.parametrize("dynamic", [False, True])
def test_temporaries_share_one_arena_and_outputs_live_outside_it(dynamic):
    def layers(x, w):
        for _ in range(10):
            x = (x @ w).flip(1).relu()
        return x

    allocations, x, w = [], torch.randn(48, 64), torch.randn(64, 64) / 8
    with spying(allocations):
        result = compiled(layers, "spy", dynamic)[0](x, w)
    torch.testing.assert_close(result, layers(x, w))
    arena, output = allocations
    assert arena.nbytes == 2 * x.nbytes and output.data_ptr() == result.data_ptr()


@pytest.fixture
def alignments():
    """What each kernel that the target "aligned" has emitted assumes."""
    alignments = []

    class Aligned(ReferenceTarget):
        def capabilities(self):
            return dataclasses.replace(super().capabilities(), alignment=16)

        def emit(self, launch):
            alignments.append(launch.kernel.alignment)
            return super().emit(launch)

    with registry.supplied("aligned", Aligned):
        yield alignments


def test_a_small_misaligned_input_is_copied_for_the_same_kernels(alignments):
    def step(x, time, ids):
        return x * time + ids

    fast, _ = compiled(step, "aligned")
    x, times, ids = torch.randn(4, 8), torch.arange(5), torch.randint(9, (4, 5), dtype=torch.int32)
    for at in range(5):
        inputs = x, times[at], ids[:, at : at + 1]
        assert torch.equal(fast(*inputs), step(*inputs))
    assert alignments == [16]


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (lambda x: x + 1, 300_000),
        (lambda x: (x + 1, x[2:]), 8),
        (lambda x: x.as_strided((9,), (1,)) + 1, 8),
    ],
    ids=["large", "returned", "read past its end"],
)
def test_a_misaligned_input_that_a_copy_cannot_replace_is_read_in_place(
    alignments, function, length
):
    fast, _ = compiled(function, "aligned")
    line = torch.randn(length + 2)
    for x in line[:length], line[1 : length + 1]:
        torch.testing.assert_close(fast(x), function(x), rtol=0, atol=0)
    assert alignments[-1] == 1


def test_a_misaligned_input_that_is_written_gets_kernels_that_assume_nothing(alignments):
    line = torch.zeros(20)
    fast, _ = compiled(lambda x: x.add_(1), "aligned")
    for start in (0, 4, 1, 3):
        fast(line[start : start + 8])
    assert alignments == [16, 1]
    assert line.tolist() == [1, 2, 2, 3, 4, 4, 4, 4, 3, 2, 2, 1] + [0] * 8


def test_sizes_past_32_bits_get_wide_indices():
    narrow = []

    class Watching(ReferenceTarget):
        def emit(self, launch):
            narrow.append(launch.kernel.narrow)
            return super().emit(launch)

    def scaled(x):
        return torch.arange(3) + x.shape[0] * x[:3]

    with registry.supplied("watching", Watching):
        fast, programs = compiled(scaled, "watching", dynamic=True)
        for length in (10, 2**33):
            x = torch.ones(1, dtype=torch.int64).expand(length)
            assert torch.equal(fast(x), scaled(x))
    assert narrow == [True, False] and len(programs) == 1


def test_a_program_lets_go_of_its_inputs():
    fast, programs = compiled(lambda x: x * 2)
    fast(torch.ones(3))
    inputs = [torch.ones(3)]
    alive = weakref.ref(inputs[0])
    programs[0](inputs)
    assert alive() is None


def test_a_kernel_that_fails_to_build_is_interpreted_unless_strict():
    class Broken(ReferenceTarget):
        def toolchain(self):
            return "broken"

        def build(self, sources, workshop):
            raise BuildError("internal compiler error")

    x = torch.randn(5)
    with registry.supplied("broken", Broken):
        with pytest.warns(PolyfuseWarning, match="internal compiler error"):
            assert torch.equal(compiled(lambda x: x * 3, "broken", strict=False)[0](x), x * 3)
        with pytest.raises(Exception, match="internal compiler error"):
            compiled(lambda x: x * 4, "broken")[0](x)


def test_training_keeps_large_temporaries_out_of_the_arena():
    def layers(x, w):
        return ((x @ w).flip(1) @ w).sum()

    allocations, x, w = [], torch.randn(2048, 32), torch.randn(32, 32, requires_grad=True)
    with spying(allocations):
        compiled(layers, "spy")[0](x, w).backward()
    assert max(tensor.nbytes for tensor in allocations) == x.nbytes


@pytest.mark.parametrize(("side", "runs"), [(4, [3, 1]), (256, [2, 1, 1])])
def test_launches_are_joined_between_calls_unless_that_holds_memory_longer(side, runs):
    joined = []

    class Joining(ReferenceTarget):
        def capabilities(self):
            return dataclasses.replace(super().capabilities(), asynchronous=True)

        def load(self, source, artifact):
            launch = super().load(source, artifact)
            return lambda x, y: launch(x, y)

        def joined(self, launchers):
            def launch_all(*arguments):
                joined.append(len(launchers))
                for at, launch in enumerate(launchers):
                    launch(*arguments[2 * at : 2 * at + 2])

            return launch_all

    text = """
        program main(x: f32[N, N]):
          temporary a: f32[N, N]
          temporary b: f32[N, N]
          temporary c: f32[N, N]
          temporary d: f32[N, N]
          temporary e: f32[N, N]
    """.rstrip()
    for result, operand in "ax", "ba", "cb", "dc", "ed":
        kernel = f"""
          kernel make_{result}:
            parallel i < N, j < N:
              {result}[i, j] = {operand}[j, i] + 1.0"""
        call = '\n          call library "aten.neg.out"(c, out=d) mutates(d)'
        text += call if result == "d" else kernel
    program = parse(textwrap.dedent(text.replace("N", str(side)) + "\n          return c, e"))
    x = torch.randn(side, side)
    with registry.supplied("joining", Joining):
        selected = registry.select("joining", x.device)
        training = Use(saved_outputs=frozenset([1]))
        c, e = CompiledProgram(program, program, selected, Options(), training)([x])
    assert torch.equal(c, x.t() + 1 + 1 + 1) and torch.equal(e, 1 - c.t())
    assert joined == runs
