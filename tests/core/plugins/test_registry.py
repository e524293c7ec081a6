import json
import shlex
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from shell_target import ShellTarget
from stevedore import ExtensionManager

from polyfuse import PolyfuseWarning, TargetError
from polyfuse.core.plugins import discovery
from polyfuse.core.plugins.registry import HOST, Registry
from polyfuse.sdk import SDK_VERSION, Availability, Capabilities, Status

ROOT = Path(__file__).parents[3]


def target(availability=Availability.NATIVE, **attributes):
    status = classmethod(lambda cls: Status(availability, "some detail"))
    return type("Made", (ShellTarget,), {"status": status, **attributes})


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Makes a registry that finds only these plugins: classes, or the text of modules."""
    monkeypatch.syspath_prepend(tmp_path)

    def installing(**found):
        points = []
        for name, plugin in found.items():
            module = f"plugin_{name}_{tmp_path.name}"
            if isinstance(plugin, str):
                (tmp_path / f"{module}.py").write_text(plugin)
                points.append(EntryPoint(name, f"{module}:Plugin", discovery.GROUP))
            else:
                monkeypatch.setattr(discovery, module, plugin, raising=False)
                points.append(EntryPoint(name, f"{discovery.__name__}:{module}", discovery.GROUP))
        monkeypatch.setitem(ExtensionManager.ENTRY_POINT_CACHE, discovery.GROUP, points)
        return Registry()

    return installing


def test_only_a_declared_default_is_picked_unasked(install):
    registry = install(first=target(), second=target(is_default=True))
    assert registry.select(None, HOST).name == "second"
    assert registry.select("first", HOST).name == "first"
    assert registry.select(None, HOST) is registry.select("second", HOST)


def test_a_tie_is_an_error_that_naming_one_settles(install):
    registry = install(first=target(is_default=True), second=target(is_default=True))
    with pytest.raises(TargetError, match="'first' and 'second' each claim"):
        registry.select(None, HOST)
    assert registry.select("first", HOST).name == "first"


def test_with_no_plugin_the_reference_runs_and_warns_once(install):
    registry = install()
    with pytest.warns(PolyfuseWarning, match=r"pip install \S*plugins/cpu") as caught:
        assert [registry.select(None, HOST).name for _ in range(2)] == ["reference"] * 2
    assert len(caught) == 1


def test_the_reference_asked_for_does_not_warn(install):
    with warnings.catch_warnings(action="error"):
        assert install().select("reference", HOST).name == "reference"


def test_a_missing_target_gives_the_command_or_the_nearest_name(install):
    with pytest.raises(TargetError, match=r"pip install \S*plugins/cuda"):
        install().select("cuda", HOST)
    with pytest.raises(TargetError, match="did you mean 'reference'"):
        install().select("refrence", HOST)


def test_the_command_uses_the_repository_that_the_core_came_from(monkeypatch):
    origin = {"url": "https://example.org/p.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    found = SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(discovery.metadata, "distribution", lambda name: found)
    monkeypatch.setattr(discovery.metadata, "version", {"torch": "2.13.0"}.get)
    url = "'git+https://example.org/p.git@abc#subdirectory=plugins/cpu'"
    assert discovery.install_command("cpu") == f"pip install {url} torch==2.13.0"


@pytest.mark.parametrize("origin", [{}, {"url": ROOT.as_uri(), "dir_info": {}}])
def test_the_command_pins_the_installed_torch_with_its_local_part(monkeypatch, origin):
    found = SimpleNamespace(read_text=lambda name: json.dumps(origin), version="2.13.0+xpu")
    monkeypatch.setattr(discovery.metadata, "distribution", lambda name: found)
    *_, plugin, pin = shlex.split(discovery.install_command("xpu"), comments=True)
    assert plugin.endswith("plugins/xpu") and pin == "torch==2.13.0+xpu"


def test_choosing_a_default_imports_no_plugin_of_another_device(install, tmp_path):
    tell = f"open({str(tmp_path / 'imported')!r}, 'w').close()"
    assert install(cpu=target(is_default=True), cuda=tell).select(None, HOST).name == "cpu"
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ("import no_such_driver", "broken: importing it raised ModuleNotFoundError"),
        ("assert False, 'no driver'", "AssertionError: no driver"),
        ("pass\nimport no_such_driver", ".py:2"),
        ("raise SystemExit(1)", "SystemExit"),
        ("Plugin = 3", "not a polyfuse.sdk.Target"),
        (target(sdk_version=0, is_default=True), "too old"),
        (target(sdk_version=SDK_VERSION + 1, is_default=True), "too new"),
        (target(status=classmethod(lambda cls: 1 / 0), is_default=True), "ZeroDivisionError"),
        (target(Availability.UNAVAILABLE, is_default=True), "some detail"),
    ],
)
def test_a_bad_plugin_is_listed_with_its_reason_and_harms_no_other(install, bad, reason):
    registry = install(bad=bad, good=target(is_default=True))
    assert registry.select(None, HOST).name == "good"
    assert registry.names() == ["bad", "good", "reference"]
    assert reason in registry.plugin("bad").status().detail
    with pytest.raises(TargetError, match=reason):
        registry.select("bad", HOST)


def test_a_misspelt_entry_point_group_is_named(install, monkeypatch):
    stray = EntryPoint("stray", "stray:Plugin", "polyfuse.target")
    monkeypatch.setattr(discovery.metadata, "entry_points", lambda name: [stray])
    with pytest.raises(TargetError, match=r"in the group 'polyfuse\.target', and belongs in"):
        install().select("stray", HOST)


def test_capabilities_refuse_the_names_of_types():
    with pytest.raises(TypeError, match="not 'f32'"):
        Capabilities(dtypes={"f32"})


def test_an_unavailable_default_says_what_it_needs(install):
    with pytest.raises(TargetError, match="'cpu' target is unavailable: some detail"):
        install(cpu=target(Availability.UNAVAILABLE, is_default=True)).select(None, HOST)


@pytest.mark.parametrize("availability", [Availability.NATIVE, Availability.EMULATED])
def test_another_devices_target_is_emulated_on_cpu_tensors_and_warns_once(install, availability):
    registry = install(gpu=target(availability, device_type="mtia"))
    with pytest.warns(PolyfuseWarning, match="emulated") as caught:
        registry.select("gpu", HOST)
        assert registry.select("gpu", HOST).status.availability is Availability.EMULATED
    assert len(caught) == 1
    with pytest.raises(TargetError, match="runs on mtia tensors, but these are on meta"):
        registry.select("gpu", torch.device("meta"))


def test_an_absent_device_is_emulated_only_if_its_target_says_so(install):
    absent, facts = torch.device("mtia"), {"device_type": "mtia", "is_default": True}
    willing = target(Availability.EMULATED, emulates_unasked=True, **facts)
    assert install(gpu=willing).place(absent, None) == (HOST, "gpu")
    with pytest.raises(TargetError, match=r"no mtia device.*target='gpu'"):
        install(gpu=target(Availability.EMULATED, **facts)).place(absent, None)
    with pytest.raises(TargetError, match="no plugin emulates one"):
        install().place(absent, None)


def test_a_supplied_class_hides_a_plugin_for_a_while(install):
    registry = install(shell=target())
    with registry.supplied("shell", ShellTarget):
        assert type(registry.select("shell", HOST).target) is ShellTarget
    assert type(registry.select("shell", HOST).target).__name__ == "Made"
