import json

import faulty_targets
import pytest
import torch
from processes import python, script
from shell_target import ShellTarget

from polyfuse.cli import main
from polyfuse.core.build.cache import Cache
from polyfuse.core.plugins import registry

APP = """
    import sys, torch
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    fast = torch.compile(model, backend="polyfuse", options={"target": sys.argv[1]})
    fast(torch.ones(2, 4)).sum().backward()
    assert list(fast.state_dict())[0] == "_orig_mod.0.weight"
    print("finished")
"""


def polyfuse(*arguments, **keywords):
    return python("-m", "polyfuse", *arguments, **keywords)


def test_targets_lists_each_with_its_status_and_reason(capsys, monkeypatch):
    monkeypatch.setattr("polyfuse.core.plugins.discovery.installed", list)
    with registry.supplied("old", type("Old", (ShellTarget,), {"sdk_version": 0})):
        assert main(["targets"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "unavailable" in rows["old"] and "too old" in rows["old"]
    assert "native" in rows["reference"]
    assert {"cpu", "cuda", "xpu"} <= rows.keys()


def test_cache_shows_and_clears_the_folder_in_use(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("POLYFUSE_CACHE_DIR", str(tmp_path))
    Cache(tmp_path).put_blob(b"code")
    assert [main(["cache", action]) for action in ("info", "clear", "info")] == [0, 0, 0]
    before, _, after = capsys.readouterr().out.partition("removed 1 entries")
    assert str(tmp_path) in before and "entries: 1" in before and "entries: 0" in after


def test_explain_reports_on_an_unchanged_script(tmp_path, capsys):
    app = """
        import sys, torch, polyfuse
        @polyfuse.compile(target=sys.argv[1])
        def twice(x):
            return x * 2
        assert __name__ == "__main__" and twice(torch.ones(3))[0] == twice(torch.ones(5))[0] == 2
        torch.compile(torch.sin, backend="eager")(torch.ones(3))
        sys.exit(3)
    """
    compile, page = torch.compile, tmp_path / "page.html"
    assert main(["explain", "-o", str(page), str(script(tmp_path, app)), "reference"]) == 3
    assert "2 graphs, 2 kernels" in capsys.readouterr().err and torch.compile is compile
    data = json.loads(page.read_text().split('application/json">')[1].split("</script>")[0])
    (recompile,) = data["recompiles"]
    assert "size mismatch" in recompile["reason"]
    assert data["graphs"][0]["steps"][0]["seconds"] is not None


def test_explain_passes_arguments_on_as_they_are_and_waits_for_threads(tmp_path, capsys):
    app = """
        import sys, threading, torch
        from concurrent.futures import ThreadPoolExecutor
        assert sys.argv[1:] == ["--", "-x"]
        sys.idle = ThreadPoolExecutor(1)
        sys.idle.submit(int)
        fast = torch.compile(torch.sin, backend="polyfuse", options={"target": "reference"})
        threading.Timer(0.2, fast, [torch.ones(3)]).start()
    """
    page = str(tmp_path / "page.html")
    assert main(["explain", "-o", page, str(script(tmp_path, app)), "--", "-x"]) == 0
    assert "1 graph, 1 kernel" in capsys.readouterr().err


def test_explain_does_not_write_over_the_script(tmp_path):
    app = script(tmp_path, "pass")
    assert main(["explain", "-o", str(app), str(app)]) == 2 and app.read_text() == "pass"


def test_verify_leaves_a_folder_with_another_bundle_json_alone(tmp_path, capsys):
    (tmp_path / "bundle.json").write_text('{"name": "web assets"}')
    assert main(["verify", "-o", str(tmp_path), str(script(tmp_path, APP))]) == 2
    assert "is not a bundle" in capsys.readouterr().err


@pytest.mark.slow
def test_verify_reports_on_a_script_that_exits_at_once(tmp_path):
    app = script(tmp_path, APP + "    fast(torch.ones(2, 4))\n    import os; os._exit(0)")
    printed = polyfuse("verify", app, "reference", cwd=tmp_path).stderr
    assert "polyfuse: ok" in printed and "later calls of a graph were not checked" in printed


def test_a_missing_script_is_named(capsys, tmp_path):
    assert main(["explain", "-o", str(tmp_path / "page.html"), "absent.py"]) == 2
    assert "no script absent.py" in capsys.readouterr().err


def test_verify_saves_a_bundle_that_replays_in_a_new_process(tmp_path):
    env, out = faulty_targets.installed(tmp_path), tmp_path / "bundle"
    found = polyfuse("verify", "-o", out, script(tmp_path, APP), "wrong", env=env, status=1)
    assert "stage: target" in found.stderr and "aten.tanh" in found.stderr
    assert "holds your data" in found.stderr and "finished" not in found.stdout
    assert "FAILS" in python(out / "repro.py", "--shrink", env=env, status=1).stdout
    assert (out / "shrunk" / "code.ir").exists()


@pytest.mark.slow
def test_a_kernel_that_kills_the_process_is_named_and_replays(tmp_path):
    env, out = faulty_targets.installed(tmp_path), tmp_path / "bundle"
    found = polyfuse("verify", "-o", out, script(tmp_path, APP), "crashing", env=env, status=1)
    assert "died in kernel tanh" in found.stderr
    assert "holds your data" in found.stderr
    replayed = polyfuse("replay", out, "--shrink", env=env, status=1).stdout
    assert "the process died" in replayed and "  parallel:\n" in replayed
    assert "PASSES" in polyfuse("replay", out, "--target", "reference", env=env).stdout
    assert "no target named 'crashing'" in polyfuse("replay", out, status=125).stderr


@pytest.mark.slow
def test_a_death_in_a_later_call_is_named(tmp_path):
    app = script(tmp_path, APP + "    fast(torch.ones(2, 4))")
    env = faulty_targets.installed(tmp_path)
    found = polyfuse("verify", app, "later", env=env, cwd=tmp_path, status=1)
    assert "died in kernel tanh" in found.stderr and "raise --calls" in found.stderr


@pytest.mark.slow
def test_a_fault_in_a_servers_thread_ends_the_run_with_a_bundle(tmp_path):
    app = """
        import threading, torch
        threading.Thread(target=torch.compile(torch.tanh), args=[torch.ones(3)]).start()
        threading.Event().wait()
    """
    env = faulty_targets.installed(tmp_path) | {"POLYFUSE_TARGET": "wrong"}
    polyfuse("verify", "--no-data", script(tmp_path, app), env=env, cwd=tmp_path, status=1)
    kept = {path.name for path in (tmp_path / "polyfuse-bundle").iterdir()}
    assert kept == {"bundle.json", "code.ir", "repro.py", "source-0.txt"}


@pytest.mark.slow
def test_verify_lets_a_right_script_finish_and_leaves_no_files(tmp_path):
    done = polyfuse("verify", script(tmp_path, APP), "reference", cwd=tmp_path)
    assert done.stdout == "finished\n" and "polyfuse: ok" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["app.py"]


def test_cache_clear_names_what_stops_it(tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setenv("POLYFUSE_CACHE_DIR", str(tmp_path))
    Cache(tmp_path).put("ab" * 32, 1)
    monkeypatch.setattr("os.unlink", refuse)
    assert main(["cache", "clear"]) == 2
    assert "could not be removed: Permission denied" in capsys.readouterr().err
