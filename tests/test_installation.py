"""The package installed away from the checkout."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import CHECKOUT, execute, metrics, status, torchrun

pytestmark = pytest.mark.slow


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


def install(origin):
    """The Python of a new environment, with the package from there. The working folder has misleading packages."""
    source, python = Path("source").absolute(), Path("env/bin/python").absolute()
    shutil.copytree(CHECKOUT / "fedminimax", source / "fedminimax", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    venv.create("env")
    succeed(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", origin(source))
    shutil.rmtree(source)
    # Borrow the dependencies, which are gigabytes, from the environment that runs the tests.
    next(Path("env/lib").glob("*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("data", "models", "algorithms"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise SystemExit('the wrong package was imported')")

    assert succeed(python, "-c", "import fedminimax; print(fedminimax.__file__)").startswith(f"{Path.cwd()}/env")
    assert "CODASCA" in succeed("env/bin/fedminimax", "list")
    return python


@pytest.fixture(autouse=True)
def nothing_from_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_the_headline_command_learns_from_any_folder():
    result = torchrun(2, "-m", "fedminimax", "--algorithm", "CODASCA", python=install(wheel))
    assert result.returncode == 0, result.stderr
    (folder,) = Path("runs").iterdir()
    assert status(folder)["ranks"] == 2
    assert metrics(folder)[-1]["auc"] >= 0.97
    assert f"tensorboard --logdir {folder.absolute()}" in result.stdout


def test_an_installation_from_git_has_every_file_and_trains():
    install(git_url)
    package = next(Path("env/lib").glob("*/site-packages/fedminimax"))
    assert files_of(package) == files_of(CHECKOUT / "fedminimax")
    succeed("env/bin/fedminimax", "--algorithm", "CODASCA", "--rounds", 2, "--charts", "no", "--out", "run")
    assert status("run")["state"] == "finished"


def files_of(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}
