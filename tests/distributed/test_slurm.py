"""Under real SLURM daemons, on a private cluster of two nodes."""

import os
import re
import shutil
from pathlib import Path

import pytest

from fedminimax.distributed import slurm
from fedminimax.distributed.rank import Rank, this_rank
from tests.distributed.runs import FLAGS, slow_down
from tests.support import CHECKOUT, assert_same_run, execute, status

needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root, and Debian's slurm-wlm and munge"
)
# `sbatch --wait` would look only after 2, 10 and 42 seconds.
UNTIL_ALL_COMPLETE = """
while squeue -h | grep -q .; do sleep 0.2; done
scontrol show job
[[ $(squeue -h --states=all --format=%T | sort -u) == COMPLETED ]]
"""


def on_cluster(script, *arguments):
    """The output of the script and of its jobs, which must all succeed."""
    script += UNTIL_ALL_COMPLETE
    result = execute(CHECKOUT / "scripts/local-slurm", "timeout", "400", "bash", "-ec", script, "bash", *arguments)
    logs = "".join(path.read_text() for path in Path().glob("slurm-*.out"))
    assert result.returncode == 0, result.stdout + result.stderr + logs
    return result.stdout + result.stderr + logs


@pytest.mark.slow
@needs_slurm
def test_a_job_is_warned_requeued_and_finishes(unbroken):
    slow_down()
    log = on_cluster(
        """
        job=$(sbatch --parsable --nodes=2 "$@")
        until grep -qs '^round  5/' slurm-$job.out; do squeue -h | grep -q .; sleep 0.1; done
        scancel --batch --signal=USR1 $job
        until grep -q Requeueing slurm-$job.out; do squeue -h | grep -q .; sleep 0.1; done
        rm crawl
        """,
        *(CHECKOUT / "launch.sh", *FLAGS),
    )
    assert "JobState=COMPLETED" in log
    assert "Restarts=1" in log
    assert log.count("Stopped by SIGUSR1") == log.count("Resuming from round") == 1
    (folder,) = Path("runs").iterdir()
    assert status(folder)["ranks"] == 2
    assert_same_run(folder, unbroken)


@pytest.mark.slow
@needs_slurm
def test_plain_srun_starts_the_ranks(unbroken):
    log = on_cluster('srun --nodes=2 python -m fedminimax "$@"', *FLAGS, "--out", "run")
    assert log.count("Run folder:") == 1
    assert_same_run("run", unbroken)


@pytest.mark.slow
@needs_slurm
def test_each_node_keeps_all_its_gpus_when_they_are_asked_for_by_task():
    # The real batch script's step, with this in place of each node's launcher.
    Path("job.py").write_text(
        "#!/usr/bin/env python\nimport sys\nfrom fedminimax.cli import launch\n"
        "sys.executable = './python'\nsys.exit(launch.run_job([], lambda: None))\n"
    )
    Path("python").write_text('#!/bin/sh\necho "sees $CUDA_VISIBLE_DEVICES."\n')
    Path("python").chmod(0o755)
    log = on_cluster("sbatch --nodes=2 --ntasks=3 --gpus-per-task=1 job.py")
    assert sorted(re.findall(r"sees (.*)\.", log)) == ["0", "0,1"]


STEP = {"JOB_ID": 1, "STEP_ID": 0, "STEP_NUM_TASKS": 7, "PROCID": 6, "LOCALID": 2, "NODEID": 2, "NTASKS": 7}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, Rank(6, 7, 2, 3)),
        ({"SLURM_STEP_ID": None, "SLURM_STEP_NUM_TASKS": None}, Rank()),
        ({"SLURM_STEP_ID": "4294967290"}, Rank()),
        ({"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, Rank(1, 4, 1, 2)),
    ],
    ids=["srun", "batch script", "salloc's shell", "torchrun under srun"],
)
def test_a_ranks_place(changes, expected, monkeypatch):
    step = {f"SLURM_{name}": str(value) for name, value in STEP.items()} | {"SLURM_STEP_TASKS_PER_NODE": "2(x2),3"}
    for name, value in (step | changes).items():
        if value is not None:
            monkeypatch.setenv(name, value)
    assert this_rank() == expected


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("gpu[07-09,12],cpu1", "gpu07"), ("x,y[1-2]", "x"), ("r[2,4]n[01-03]-ib", "r2n01-ib")],
)
def test_the_first_node_of_a_list(nodes, first):
    assert slurm.first_node(nodes) == first
