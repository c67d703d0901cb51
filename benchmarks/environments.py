"""An environment of its own for pfl, which needs an older dp-accounting than the extra `privacy` allows.

It borrows every package that suits pfl from the active environment, so all contenders run on the same PyTorch.
"""

import functools
import site
import subprocess
import sys
import venv
from pathlib import Path

FOLDER = Path(__file__).absolute().parents[2] / ".venv-pfl"
REQUIREMENT = "pfl>=0.6"


@functools.cache
def python() -> Path:
    """Return the environment's Python. The first call installs what is missing."""
    program = FOLDER / "bin/python"
    venv.create(FOLDER, symlinks=True)
    packages = _output(program, "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    # pip's warning that the borrowed packages want a newer dp-accounting is the reason for this environment.
    install = [sys.executable, "-m", "pip", "--python", program, "install", "--quiet", "--no-warn-conflicts"]
    if subprocess.run([*install, REQUIREMENT], stdout=sys.stderr).returncode:
        raise SystemExit(f"cannot install {REQUIREMENT} into {FOLDER}")
    return program


def version() -> str:
    return _output(python(), "from importlib.metadata import version; print(version('pfl'))")


def _output(program: Path, code: str) -> str:
    return subprocess.run([program, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
