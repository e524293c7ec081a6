"""A child that is forked while another thread compiles, or runs kernels, can do both itself."""

from processes import python, script

PRELUDE = """
import os, signal, subprocess, sys, threading, time, warnings
warnings.simplefilter("ignore")
signal.alarm(300)
import torch, polyfuse
from polyfuse.core.build import builds
from polyfuse.core.build import forks

def compiles():
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh())
    x = torch.randn(3, 5)
    if torch.backends.cuda.is_built():  # Such a build refuses a backward pass after a fork.
        model.requires_grad_(False)
        return torch.testing.assert_close(polyfuse.compile(model, target="reference")(x), model(x))
    results = polyfuse.compile(model, target="reference")(x), model(x)
    gradients = [torch.autograd.grad(y.sum(), model[0].weight) for y in results]
    torch.testing.assert_close([results[0], gradients[0]], [results[1], gradients[1]])
    assert results[0].grad_fn.name() == "CompiledFunctionBackward"
    assert not torch.compiler.is_compiling()

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        work()
        sys.exit()
    if os.waitpid(child, 0)[1]:
        os._exit(1)

def beside(work):
    thread = threading.Thread(target=lambda: (work(), print("parent done")))
    thread.start()
    return thread

def join_all():
    for thread in threading.enumerate()[1:]:
        thread.daemon or thread.join()

reached, go_on = threading.Event(), threading.Event()

def pause():
    if not reached.is_set():
        reached.set()
        go_on.wait()
"""


def run(folder, text):
    script(folder, PRELUDE, "prelude.py")
    app = script(folder, f"\n        from prelude import *{text}    join_all()")
    done = python(app, env={"POLYFUSE_CACHE_DIR": str(folder / "cache"), "OMP_NUM_THREADS": "2"})
    assert "parent done" in done.stdout and "forks.py" not in done.stderr, done.stderr


def test_a_fork_during_the_imports_of_the_first_compile(tmp_path):
    text = """
        beside(lambda: polyfuse.compile(torch.sin, target="reference")(torch.ones(3)))
        while "torch._dynamo" not in sys.modules:
            time.sleep(0.001)
        in_child(compiles)
    """
    run(tmp_path, text)


def test_a_fork_waits_for_a_compile_even_if_others_follow_at_once(tmp_path):
    text = """
        from polyfuse.core.torch_internals import dynamo_state
        dynamo_state.abandon_compile = lambda: os._exit(1)
        def compile_again_and_again():
            while not go_on.is_set():
                torch.compiler.reset()
                compiles()
                reached.set()
        import torch._dynamo
        beside(compile_again_and_again)
        reached.wait()
        for delay in 0.01, 0.05, 0.1:
            time.sleep(delay)
            in_child(lambda: (torch.compiler.reset(), compiles()))
        go_on.set()
    """
    run(tmp_path, text)


def test_a_fork_that_a_compile_waits_for_at_any_phase(tmp_path):
    text = """
        import torch._dynamo
        forks.STANDSTILL_SECONDS, phase = 0.2, None
        def at(name):
            return name == phase and pause()

        @torch._dynamo.assume_constant_result
        def two():
            return at("dynamo") or 2

        @torch.library.custom_op("test::copy", mutates_args=())
        def copy(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        @copy.register_fake
        def _(x):
            return (torch.fx._symbolic_trace._is_fx_tracing_flag and at("fx")) or x.clone()

        build_all = builds.build_all
        builds.build_all = lambda *given: at("build") or build_all(*given)

        def model(x):
            return torch.nn.functional.interpolate(copy(x * two()), scale_factor=2).sin()

        def compiled():
            torch.compiler.config.force_disable_caches = True  # Each thread has its own settings.
            x = torch.randn(1, 2, 3)
            torch.testing.assert_close(polyfuse.compile(model, target="reference")(x), model(x))

        def exported():
            path = f"{sys.argv[0]}.{os.getpid()}"
            polyfuse.export(model, torch.ones(1, 2, 3), path, target="reference")

        for phase, work in [*((x, compiled) for x in ("dynamo", "fx", "build")), ("fx", exported)]:
            torch.compiler.reset(), reached.clear(), go_on.clear()
            thread = beside(work)
            reached.wait()
            in_child(lambda: (compiles(), work()))
            go_on.set(), thread.join()
    """
    run(tmp_path, text)


def test_a_fork_while_the_cpu_target_builds_its_runtime(tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *runtime.cpp*) mkdir "$0.waits" && '
        'until [ -e "$0.go" ]; do sleep 0.05; done;; esac\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    text = f"""
        import polyfuse.api.compiling
        os.environ["CXX"], forks.STANDSTILL_SECONDS = "{compiler}", 0.2
        x = torch.randn(1 << 20)
        def work():
            fast = polyfuse.compile(torch.sin, target="cpu", strict=True)
            torch.testing.assert_close(fast(x), want)
        want = x.sin()  # This thread now has a team of OpenMP's.
        beside(work)
        while not os.path.exists("{compiler}.waits"):
            time.sleep(0.01)
        in_child(work)
        open("{compiler}.go", "w").close()
    """
    run(tmp_path, text)


def test_neither_the_compiling_thread_nor_subprocess_waits(tmp_path):
    text = """
        import torch._dynamo
        forks.STANDSTILL_SECONDS = 1e9

        @torch._dynamo.assume_constant_result
        def two():
            in_child(lambda: os._exit(0))
            return pause() or 2

        beside(lambda: polyfuse.compile(lambda x: x * two(), target="reference")(torch.ones(3)))
        reached.wait()
        subprocess.run(["true"], preexec_fn=os.getpid, check=True)
        go_on.set()
    """
    run(tmp_path, text)


def test_a_fork_while_kernels_run(tmp_path):
    text = """
        fast, x = polyfuse.compile(lambda x: x.exp().softmax(-1)), torch.randn(16, 8000)
        want = fast(x).numpy()
        def work():
            while not go_on.is_set():
                fast(x)
        beside(work)
        for _ in range(12):
            in_child(lambda: os._exit(int(abs(fast(x).numpy() - want).max() > 1e-6)))
        go_on.set()
    """
    run(tmp_path, text)
