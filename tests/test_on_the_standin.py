"""Runs the tests that need a GPU on the stand-in for one, which needs a process of its own."""

import os
import sys

import pytest
import torch

from tests.support import CHECKOUT, NO_GPU, execute

# On this release the stand-in is known to work, so a failure of its own check is a fault of ours.
TRIED_ON = "2.14."


@pytest.mark.slow
def test_the_tests_that_need_a_gpu_pass_on_the_standin(tmp_path):
    # Collecting the other files would take longer than most of these tests do.
    files = [path for path in CHECKOUT.glob("tests/**/test_*.py") if "needs_gpus" in path.read_text()]
    files = [*(path for path in files if not path.samefile(__file__)), CHECKOUT / "tests/standin"]
    options = ["-p", "tests.standin.plugin", "-m", "gpu", "--basetemp", tmp_path / "inner"]
    options += ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    result = execute(sys.executable, "-m", "pytest", *options, *files, cwd=CHECKOUT)
    if result.returncode:
        skip_if_the_standin_cannot_work()
        failed = [
            line.partition(" ")[2] for line in result.stdout.splitlines() if line.startswith(("FAILED ", "ERROR "))
        ]
        pytest.fail(f"On the stand-in: {'; '.join(failed)}\n{result.stdout}{result.stderr}", pytrace=False)
    # Only NCCL is beyond it, so the stand-in was there.
    assert f"{NO_GPU} (1)" not in result.stdout


def skip_if_the_standin_cannot_work():
    if torch.version.cuda and torch.__version__.startswith(TRIED_ON):
        return
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    check = execute(sys.executable, "-m", "tests.standin.installation", cwd=CHECKOUT, env=environment)
    if check.returncode:
        reason = check.stderr.strip().rpartition("\n")[2] or f"it ends with status {check.returncode}"
        pytest.skip(f"{NO_GPU}, since the stand-in's own check fails on torch {torch.__version__}: {reason}")
