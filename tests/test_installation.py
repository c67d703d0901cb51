"""The package installed away from the checkout."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import CHECKOUT, execute, metrics, status, torchrun


def succeed(*command):
    result = execute(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(source):
    succeed(sys.executable, "-m", "build", "--outdir", "dist", source)
    return next(Path("dist").glob("*.whl"))


def git_url(source):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
        succeed(*git, *words)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize(("origin", "ranks"), [(wheel, 2), (git_url, 1)])
def test_the_headline_command_learns_from_any_folder(origin, ranks, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "fedminimax", source / "fedminimax")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    venv.create("env", with_pip=True)
    python = tmp_path / "env/bin/python"
    succeed(python, "-m", "pip", "install", "--no-deps", origin(source))
    shutil.rmtree(source)
    # Borrow the dependencies, which are gigabytes, from the environment that runs the tests.
    next(Path("env/lib").glob("*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("data", "models", "algorithms"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise SystemExit('the wrong package was imported')")

    assert succeed(python, "-c", "import fedminimax; print(fedminimax.__file__)").startswith(f"{tmp_path}/env")
    assert "CODASCA" in succeed("env/bin/fedminimax", "list")
    result = torchrun(ranks, "-m", "fedminimax", "--algorithm", "CODASCA", python=python)
    assert result.returncode == 0, result.stderr
    (folder,) = Path("runs").iterdir()
    assert status(folder)["ranks"] == ranks
    assert metrics(folder)[-1]["auc"] >= 0.97
    assert f"tensorboard --logdir {folder.absolute()}" in result.stdout
