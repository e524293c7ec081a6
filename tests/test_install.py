"""The core and a plugin, installed as a user would, far from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODEL = """
import os, sys, warnings, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)).eval()
x = torch.randn(4, 8)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="polyfuse")(x), model(x))
    import polyfuse
    report = polyfuse.explain(model, x, strict=True)
report.save("page.html")
assert polyfuse.__file__.startswith(sys.prefix), polyfuse.__file__
print(report.graphs[0].target)
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the files of this checkout, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    skip = shutil.ignore_patterns("__pycache__")
    for name in "polyfuse", "plugins":
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=skip)
    for name in "pyproject.toml", "LICENSE", "README.md", "_polyfuse_autoload.py":
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
    for command in ["init"], ["add", "."], [*author, "commit", "-m", "Test"]:
        run("git", *command, cwd=folder)
    return folder


class Environment:
    """A new virtual environment that borrows the installed packages, but none of Polyfuse's."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)
        (site,) = (folder / "venv").glob("lib/*/site-packages")
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if "polyfuse" not in path.name:
                (borrowed / path.name).symlink_to(path)
        (site / "borrowed.pth").write_text(str(borrowed))

    def install(self, *requirements):
        offline = "--no-index", "--no-build-isolation", f"torch=={metadata.version('torch')}"
        run(self.python, "-m", "pip", "install", *offline, *requirements, cwd=self.folder)

    def compile_a_model(self):
        return run(self.python, "-c", MODEL, cwd=self.folder)


def test_every_dependency_has_a_lower_bound():
    files = [ROOT / "pyproject.toml", *ROOT.glob("[cp]*/**/pyproject.toml")]
    assert len(files) > 4
    for project in (tomllib.loads(file.read_text())["project"] for file in files):
        groups = project["dependencies"], *project.get("optional-dependencies", {}).values()
        assert [x for group in groups for x in group if ">=" not in x and "==" not in x] == []


def test_from_wheels(repository, tmp_path):
    for project in repository, repository / "plugins/cpu":
        wheel = "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path
        run(sys.executable, *wheel, project, cwd=tmp_path)
    environment = Environment(tmp_path)
    environment.install(*tmp_path.glob("*.whl"))
    assert environment.compile_a_model().stdout == "cpu\n"
    assert "cpu (default)" in run(tmp_path / "venv/bin/polyfuse", "targets", cwd=tmp_path).stdout


@pytest.mark.slow
def test_from_a_git_url_by_the_command_that_the_core_suggests(repository, tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"git+{repository.as_uri()}")
    alone = environment.compile_a_model()
    assert alone.stdout == "reference\n" and alone.stderr.count("pip install") == 1
    environment.install(alone.stderr.split("pip install '")[1].split("'")[0])
    assert environment.compile_a_model().stdout == "cpu\n"
