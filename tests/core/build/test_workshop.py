import os
import signal
import subprocess
import sys

import pytest
from processes import eventually, is_running, python, script

from polyfuse import BuildError
from polyfuse.core.build.workshop import CompilerDied, Workshop


@pytest.fixture
def workshop():
    with Workshop(timeout=120) as made:
        yield made


def test_a_program_runs_in_a_folder_that_is_then_removed():
    with Workshop(timeout=120) as workshop:
        folder = workshop.folder
        assert workshop.run(["sh", "-c", "echo $WORD | tee out"], {"WORD": "hi"}) == "hi\n"
        assert (folder / "out").read_text() == "hi\n"
    assert not folder.exists()


def test_a_refusal_carries_what_the_program_printed(workshop):
    with pytest.raises(BuildError, match="exit status 3:\nline 7 is bad") as caught:
        workshop.run(["sh", "-c", "echo line 7 is bad >&2; exit 3"])
    assert not isinstance(caught.value, CompilerDied)


def test_a_missing_program_is_named(workshop):
    with pytest.raises(BuildError, match="cannot run no-such-compiler"):
        workshop.run(["no-such-compiler"])


def test_a_hang_ends_with_all_that_it_started(tmp_path):
    with Workshop(timeout=2) as workshop, pytest.raises(CompilerDied, match="build_timeout"):
        workshop.run(["sh", "-c", f"sleep 600 & echo $! > {tmp_path}/pid; wait"])
    eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_worker_is_reused_and_imports_no_torch(workshop):
    assert workshop.call("os:getpid") == workshop.call("os:getpid") != os.getpid()
    code = "'torch' in __import__('sys').modules"
    fresh = f"from {Workshop.__module__} import Workshop\nwith Workshop(60) as w: "
    assert python("-c", f"{fresh}print(w.call('builtins:eval', {code!r}))").stdout == "False\n"


def test_an_idle_worker_ends_and_another_takes_its_place(workshop, monkeypatch):
    monkeypatch.setattr(f"{Workshop.__module__}._idle_workers", [])
    monkeypatch.setattr(f"{Workshop.__module__}.IDLE_SECONDS", 2)
    first = workshop.call("os:getpid")
    eventually(lambda: not is_running(first))
    assert workshop.call("os:getpid") != first


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's memory")
def test_a_worker_that_keeps_growing_is_replaced_but_one_that_starts_large_is_not(
    workshop, monkeypatch
):
    monkeypatch.setattr(f"{Workshop.__module__}._idle_workers", [])
    monkeypatch.setattr(f"{Workshop.__module__}.MOST_GROWTH", 30 << 20)

    def keep(megabytes):
        kept = "vars(__import__('sys')).setdefault('kept', [])"
        code = f"{kept}.append(b'x' * ({megabytes} << 20)) or __import__('os').getpid()"
        return workshop.call("builtins:eval", code)

    first = keep(60)
    assert keep(20) == keep(20) == first
    assert not is_running(first)
    assert keep(0) != first


def test_a_worker_follows_the_parents_environment(workshop, monkeypatch):
    assert workshop.call("os:getenv", "SOME_FLAG") is None
    monkeypatch.setenv("SOME_FLAG", "1")
    assert workshop.call("os:getenv", "SOME_FLAG") == "1"
    monkeypatch.delenv("SOME_FLAG")
    assert workshop.call("os:getenv", "SOME_FLAG") is None
    assert workshop.call("os:getcwd") == str(workshop.folder)


def test_a_worker_that_raises_crashes_or_hangs_harms_no_later_call(workshop):
    with pytest.raises(BuildError, match="ValueError"):
        workshop.call("math:sqrt", -1)
    with pytest.raises(CompilerDied, match="crashed"):
        workshop.call("signal:raise_signal", signal.SIGKILL)
    with Workshop(timeout=0.5) as hasty, pytest.raises(CompilerDied, match="did not finish"):
        hasty.call("time:sleep", 600)
    assert workshop.call("math:sqrt", 4) == 2


def test_a_script_with_no_main_guard_may_fork(tmp_path):
    app = """
        import os, sys
        from polyfuse.core.build.workshop import Workshop
        def worker():
            with Workshop(60) as workshop:
                return workshop.call("os:getpid")
        print("once", flush=True)
        first = worker()
        if os.fork() == 0:
            sys.exit(worker() == first)
        assert os.wait()[1] == 0
        assert worker() == first
    """
    assert python(script(tmp_path, app)).stdout == "once\n"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_an_interrupted_or_killed_parent(tmp_path, ending):
    app = """
        import signal
        from polyfuse.core.build.workshop import Workshop
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Workshop(600) as workshop:
            idle = workshop.call("os:getpid")
            workshop.run(["sh", "-c", f"sleep 600 & echo {idle} $$ $! > $PIDS; wait"])
    """
    pids = tmp_path / "pids"
    variables = {**os.environ, "PIDS": str(pids), "TMPDIR": str(tmp_path)}
    parent = subprocess.Popen([sys.executable, script(tmp_path, app)], env=variables)
    children = eventually(lambda: pids.exists() and pids.read_text().split())
    assert all(map(is_running, children))
    parent.send_signal(ending)
    parent.wait()
    eventually(lambda: not any(map(is_running, children)))
