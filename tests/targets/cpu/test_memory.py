"""The pool gives memory back, and a shortage of it is an exception. Each test has a new process."""

import os
from pathlib import Path

import pytest
from processes import python, script

from polyfuse.targets.cpu.toolchain import PORTABLE, native_isa

PRELUDE = """
import os, resource, threading, torch, polyfuse, torch.nn.functional as F
from processes import eventually, resident_mib, spare_address_space
from polyfuse.targets.cpu import limits, native, tuning

def outer(a, b):
    return a[:, None] * b

def start():
    polyfuse.compile(outer, dynamic=True)(torch.ones(500), torch.ones(600))

def block(mib):
    return native.RUNTIME.allocate((int(mib * 2**20),), (1,), torch.uint8).fill_(1)

def faults(work):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    work()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
"""


@pytest.fixture
def run(tmp_path):
    def run(text):
        script(tmp_path, PRELUDE, "prelude.py")
        path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
        app = script(tmp_path, f"\n        from prelude import *{text}")
        return python(app, env={"PYTHONPATH": path}, cwd=tmp_path).stdout.split()

    return run


def test_the_pool_stays_near_its_peak_and_a_repeated_call_takes_no_faults(run):
    text = """
        start()
        before = resident_mib()
        def call():
            for mib, count in (10, 9), (30, 3), (45, 2), (65, 1), (95, 1), (140, 1), (200, 1):
                [block(mib) for _ in range(count)]
                yield resident_mib() - before
        print(max(call()), min(faults(lambda: list(call())) for _ in range(3)))
    """
    most, faults = map(int, run(text))
    assert 200 <= most <= 360 and faults < 20


def test_pieces_of_a_block_do_not_overlap_and_are_all_given_back(run):
    text = """
        import random
        random.seed(0)
        start()
        block(100), torch.compiler.reset()
        before, held = resident_mib(), {}
        block(100)
        for step in range(1000):
            if (old := held.pop(slot := random.randrange(20), None)) is not None:
                assert old[::512].eq(slot).all() and old[-1] == slot
            held[slot] = block(2 ** random.uniform(-4, 3.5)).fill_(slot)
        del held, old
        native.RUNTIME.release_memory()
        print(resident_mib() - before)
    """
    assert int(*run(text)) < 16


@pytest.mark.parametrize(
    ("early", "late"),
    [("limits.memory_bytes = lambda: 800 << 20", ""), ("", "spare_address_space(450)")],
    ids=["container", "address space"],
)
def test_a_limit_bounds_what_is_idle(run, early, late):
    text = f"""
        torch.set_num_threads(1)
        {early}
        start()
        {late}
        before = resident_mib()
        [block(16) for _ in range(25)]
        print(resident_mib() - before)
    """
    assert 64 <= int(*run(text)) <= 230


def test_a_reset_gives_the_memory_back_however_it_was_taken(run):
    text = """
        inputs = torch.ones(4096), torch.ones(8192)
        polyfuse.export(outer, inputs, "outer.pf")
        own, loaded = polyfuse.compile(outer), polyfuse.load("outer.pf")
        for fast in own, own, torch.compile(outer, backend="polyfuse"), loaded, loaded:
            fast(*inputs)
            before = resident_mib()
            torch.compiler.reset()
            print(before - resident_mib())
    """
    assert [int(mib) >= 120 for mib in run(text)] == [True] * 5


def test_idle_blocks_and_scratch_are_given_back_by_a_thread_that_then_ends(run):
    text = """
        tuning.IDLE_MILLISECONDS = 500
        torch.set_num_threads(1)
        fast = polyfuse.compile(lambda x: x.exp().softmax(-1))
        x = torch.ones(1000, 32000)
        def has_ended():
            return "polyfuse-sweep" not in os.popen(f"cat /proc/{os.getpid()}/task/*/comm").read()
        def is_given_back():
            y = fast(x)
            before = resident_mib()
            del y
            return eventually(lambda: before - resident_mib() >= 115)
        y = fast(x)
        # The scratch is all that is idle, so the thread ends only if that is given back.
        print(eventually(has_ended), is_given_back(), flush=True)
        if os.fork() == 0:
            print(is_given_back())
        else:
            os.wait()
    """
    assert run(text) == ["True"] * 3


@pytest.mark.skipif(native_isa() is PORTABLE, reason="the library multiplies here")
@pytest.mark.slow
def test_every_kind_of_kernel_succeeds_or_raises_at_any_shortage(run):
    text = """
        torch.set_num_threads(2)
        def norm_backward(x, grad):
            return (grad * x).sum(0), (grad * x).sum(1)
        def attend(q, k):
            return F.scaled_dot_product_attention(q, k, k)
        cases = [
            (attend, (1, 2, 32, 64), (1, 2, 9000, 64)),
            (attend, (1, 2, 32, 64), (1, 2, 90000, 64)),
            (lambda x, w: x @ w, (600, 2000), (2000, 40)),
            (F.linear, (4, 900000), (9, 900000)),
            (lambda x, w: F.conv2d(x, w, padding=1), (1, 200, 20, 20), (24, 200, 3, 3)),
            (lambda x: F.layer_norm(x.exp(), (60000,)).softmax(-1).amax(-1), (4, 60000)),
            (norm_backward, (300, 20000), (300, 20000)),
        ]
        unlimited = resource.getrlimit(resource.RLIMIT_AS)
        for function, *shapes in cases:
            inputs = [torch.rand(shape) for shape in shapes]
            fast, want = polyfuse.compile(function, dynamic=False), function(*inputs)
            fast(*inputs)
            outcomes = ""
            for mib in 0, 0.1, 0.3, 0.6, 1, 2, 4, 8:
                native.RUNTIME.release_memory()
                spare_address_space(mib)
                try:
                    got = fast(*inputs)
                except RuntimeError as error:
                    got = str(error)
                resource.setrlimit(resource.RLIMIT_AS, unlimited)
                if isinstance(got, str):
                    assert "can't allocate memory" in got, got
                else:
                    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
                outcomes += "-" if isinstance(got, str) else "+"
            print(outcomes)
    """
    outcomes = run(text)
    assert [(row[0], row[-1]) for row in outcomes] == [("-", "+")] * 7, outcomes


def test_idle_memory_is_released_for_an_allocation_that_needs_it(run):
    text = """
        torch.set_num_threads(1)
        start()
        [block(50) for _ in range(4)]
        spare_address_space(20)
        print(block(150)[-1].item())
    """
    assert run(text) == ["1"]


def test_a_kernel_runs_alone_if_no_thread_can_start(run):
    text = """
        torch.set_num_threads(1)
        fast, x = polyfuse.compile(lambda x: x.sin().sum()), torch.rand(1 << 20)
        torch.set_num_threads(16)
        fast(x)
        results = []
        def call():
            spare_address_space(1)
            results.append(fast(x).item())
        # Each calling thread has a team of its own.
        (thread := threading.Thread(target=call)).start()
        thread.join()
        print(results[0] / len(x))
    """
    assert float(*run(text)) == pytest.approx(0.46, abs=0.01)
