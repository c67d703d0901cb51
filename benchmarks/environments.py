"""Environments of their own for the libraries that are compared with, whose requirements clash with ours.

Each borrows every package that suits it from the active environment, so all contenders run on the same PyTorch.
"""

import functools
import site
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).absolute().parents[1]
# pfl needs an older dp-accounting than the extra `privacy` allows, and dpmm an older NumPy.
REQUIREMENTS = {"pfl": "pfl>=0.6", "ctgan": "ctgan>=0.12", "dpmm": "dpmm>=0.1.9"}


@functools.cache
def python(name: str) -> Path:
    """Return the environment's Python. The first call installs what is missing."""
    folder = CHECKOUT / f".venv-{name}"
    program = folder / "bin/python"
    venv.create(folder, symlinks=True)
    packages = _output(program, "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    # pip's warning that the borrowed packages want other versions is the reason for this environment.
    install = [sys.executable, "-m", "pip", "--python", program, "install", "--quiet", "--no-warn-conflicts"]
    if subprocess.run([*install, REQUIREMENTS[name]], stdout=sys.stderr).returncode:
        raise SystemExit(f"cannot install {REQUIREMENTS[name]} into {folder}")
    return program


def version(name: str) -> str:
    """Return that of the package after which an environment is named."""
    return _output(python(name), f"from importlib.metadata import version; print(version({name!r}))")


def _output(program: Path, code: str) -> str:
    return subprocess.run([program, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
