import signal
import threading
from dataclasses import replace

import pytest
from processes import eventually, is_running, python, script
from shell_target import ShellTarget

from polyfuse import BuildError, TargetError
from polyfuse.core.build.builds import balanced_batches, build_all, preparing
from polyfuse.core.options import Options
from polyfuse.core.plugins.registry import HOST, Selected
from polyfuse.sdk import Source


@pytest.fixture
def options(tmp_path):
    return Options(cache_dir=str(tmp_path / "cache"), build_jobs=2)


def new_process():
    return Selected("shell", ShellTarget(HOST), ShellTarget.status())


def build(selected, options, *scripts):
    results = build_all(selected, [Source("kernel", text) for text in scripts], options)
    return [result if isinstance(result, BuildError) else result() for result in results]


def test_equal_sources_are_built_and_loaded_once(options):
    selected, sources = new_process(), [Source("a", "echo 1"), Source("a", "echo 1")]
    first, second = build_all(selected, sources, options)
    assert first is second is build_all(selected, sources, options)[0]
    assert selected.target.batches == [["echo 1"]]


def test_a_second_process_runs_no_compiler(options):
    build(new_process(), options, "echo 1", "echo 2")
    warm = new_process()
    assert build(warm, options, "echo 2", "echo 1") == ["2", "1"]
    assert warm.target.batches == []


def test_preparing_runs_meanwhile_and_ends_with_the_compile(options, tmp_path):
    target, note = ShellTarget(HOST), tmp_path / "pid"
    script = 'echo $$ > "$0"; exec sleep 600'
    target.prepare = lambda workshop: workshop.run(["sh", "-c", script, str(note)])
    with preparing(target, options):
        pid = int(eventually(lambda: note.exists() and note.read_text()))
        assert is_running(pid)
    assert not is_running(pid)


def test_every_part_of_a_source_and_the_toolchain_is_in_the_key(options):
    selected, source = new_process(), Source("a", "echo 1")
    for change in {}, {"name": "b"}, {"text": "echo 2"}, {"binary": b"1"}, {"facts": {"n": 1}}:
        build_all(selected, [replace(source, **change)], options)
    selected.target.version = "2"
    build_all(selected, [source], options)
    assert len(selected.target.batches) == 6


def test_a_damaged_cache_is_built_again(options, tmp_path):
    build(new_process(), options, "echo 1")
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        path.write_bytes(path.read_bytes()[:-1])
        again = new_process()
        assert build(again, options, "echo 1") == ["1"]
        assert again.target.batches == [["echo 1"]]


def test_batches_run_at_the_same_time(options, tmp_path):
    meet = "touch {0}/{1}; until [ -e {0}/{2} ]; do sleep 0.01; done; echo met"
    scripts = meet.format(tmp_path, "a", "b"), meet.format(tmp_path, "b", "a")
    assert build(new_process(), options, *scripts) == ["met", "met"]


def test_batches_are_balanced_over_the_jobs():
    sources = {str(n): Source("k", "x" * n) for n in range(1, 13)}
    batches = balanced_batches(sources, jobs=2, batch_size=8)
    assert [sum(len(source.text) for source in b.values()) for b in batches] == [39, 39]
    assert [len(b) for b in balanced_batches(sources, jobs=2, batch_size=5)] == [3, 3, 3, 3]


def test_one_bad_source_does_not_fail_its_batch(options):
    scripts = "echo 1", "kill -s KILL $$", "echo 3"
    one, bad, three = build(new_process(), replace(options, build_jobs=1), *scripts)
    assert (one, three) == ("1", "3")
    assert "crashed" in str(bad)


@pytest.mark.parametrize(
    "failure",
    [
        "kill -s KILL $$",
        "kill -s TERM $$",
        "kill -s SEGV $$",
        "echo 'g++: fatal error: Killed signal terminated program cc1plus'; exit 1",
        "echo 'virtual memory exhausted: Cannot allocate memory'; exit 1",
        "sleep 600",
        "exit 1",
    ],
)
def test_a_later_process_tries_a_failed_build_again(options, tmp_path, failure):
    text = f"[ -e {tmp_path}/mended ] || {{ {failure}; }}; echo done"
    options = replace(options, build_timeout=2)
    assert isinstance(*build(new_process(), options, text), BuildError)
    (tmp_path / "mended").touch()
    assert build(new_process(), options, text) == ["done"]


def test_a_process_waits_for_a_hang_again_only_when_it_is_given_longer(options):
    selected, slow, hasty = (
        new_process(),
        "sleep 1; echo done",
        replace(options, build_timeout=0.01),
    )
    for _ in range(2):
        assert "did not finish" in str(*build(selected, hasty, slow))
    assert selected.target.batches == [[slow]]
    assert build(selected, options, slow) == ["done"]


def test_a_target_that_gives_too_few_artifacts_is_named(options):
    selected = new_process()
    selected.target.build = lambda sources, workshop: []
    with pytest.raises(TargetError, match=r"ShellTarget\.build"):
        build(selected, options, "echo 1")


def test_ctrl_c_ends_the_compilers(options, tmp_path):
    pid = tmp_path / "pid"
    text = f"[ -e {pid} ] || {{ sleep 600 & echo $! > {pid}; wait; }}; echo done"

    def interrupt():
        eventually(lambda: pid.exists() and pid.read_text())
        signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            build(new_process(), options, text)
    finally:
        signal.signal(signal.SIGINT, handler)
    eventually(lambda: not is_running(int(pid.read_text())))
    assert build(new_process(), options, text) == ["done"]


def test_a_thread_can_build_after_the_main_one_has_ended(tmp_path):
    app = """
        import threading, torch, polyfuse
        fast = polyfuse.compile(torch.sin, target="reference", dynamic=False)
        fast(torch.zeros(2))
        def serve():
            threading.main_thread().join()
            print(fast(torch.zeros(3)).tolist())
        threading.Thread(target=serve).start()
    """
    done = python(script(tmp_path, app), env={"POLYFUSE_CACHE_DIR": str(tmp_path / "cache")})
    assert done.stdout == "[0.0, 0.0, 0.0]\n", done.stderr
