"""The declared ranges can all be met at once, and a release outside its range gets one message."""

import os
import shlex
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from tests.support import CHECKOUT, execute


def pip(*words, python=sys.executable):
    result = execute(python, "-m", "pip", *words, "--quiet", "--disable-pip-version-check")
    assert result.returncode == 0, result.stderr


def pretend_installed(name, version):
    """Return a folder that, first on the path, makes this the installed release."""
    folder = Path(f"pretended/{name}-{version}.dist-info")
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder.parent.absolute()


@pytest.mark.slow
def test_all_extras_install_together():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    pip("install", "--dry-run", *(line for group in groups for line in group if not line.startswith("fedminimax[")))


@pytest.mark.parametrize("program", [["-m", "fedminimax", "--rounds", 1], ["-c", "from fedminimax import train"]])
def test_an_old_dependency_is_named_before_it_is_imported(program):
    path = os.pathsep.join([str(pretend_installed("torch", "2.4.1+cu121")), os.environ["PYTHONPATH"]])
    result = execute(sys.executable, *program, env=os.environ | {"PYTHONPATH": path})
    assert result.returncode
    assert "needs torch>=2.11, and 2.4.1+cu121 is installed. Run: " in result.stderr.splitlines()[-1]


@pytest.fixture
def installed(monkeypatch):
    from fedminimax.utils.requirements import check_versions

    def install(name, version):
        monkeypatch.syspath_prepend(pretend_installed(name, version))
        check_versions.cache_clear()

    yield install
    check_versions.cache_clear()


def test_a_vendors_build_and_an_extra_that_is_not_used_stop_nothing(installed):
    installed("torch", "2.11.0a0+nv26.1")
    installed("dp_accounting", "0.5.1")
    assert main(["--rounds", "0"]) == 0


@pytest.mark.parametrize(
    ("name", "extra", "words"),
    [
        ("timm", "timm", ["--init", "timm/resnet18"]),
        ("onnxscript", "onnx", ["export", "run"]),
        ("fastexcel", "xlsx", ["--dataset", "table.xlsx"]),
    ],
)
def test_an_old_package_of_an_extra_is_named_where_it_is_needed(name, extra, words, installed, capsys):
    import xlsxwriter

    xlsxwriter.Workbook("table.xlsx").close()
    train(Config(rounds=0, out="run"))
    installed(name, "0.1")
    assert main(words) == 2
    assert f'0.1 is installed. Run: {sys.executable} -m pip install "fedminimax[{extra}]"' in capsys.readouterr().err


@pytest.mark.slow
def test_the_advice_mends_an_old_accountant():
    """This is what installing pfl leaves behind."""
    venv.create("env", symlinks=True)
    borrowed = f"{sysconfig.get_path('purelib')}\n{CHECKOUT}\n"
    next(Path("env/lib").glob("*/site-packages")).joinpath("borrowed.pth").write_text(borrowed)
    python = Path("env/bin/python").absolute()
    pip("install", "--no-deps", "--no-compile", "dp-accounting==0.5.1", python=python)
    program = "from fedminimax.privacy.accounting import Exposure; Exposure().epsilon({1: 1}, 1, 1e-5)"

    refusal = execute(python, "-c", program).stderr.strip().rpartition("\n")[2]
    assert "and 0.5.1 is installed" in refusal
    advised = execute(*shlex.split(refusal.partition("Run: ")[2]))
    assert advised.returncode == 0, advised.stderr
    result = execute(python, "-c", f"{program}; import typing_extensions; typing_extensions.TypeIs")  # torch needs it.
    assert result.returncode == 0, result.stderr
