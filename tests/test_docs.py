"""Runs the commands and programs that the manual shows, each section in order in one folder."""

import os
import re
import runpy
import shlex
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from fedminimax.cli import main
from tests.distributed.test_slurm import needs_slurm, on_cluster
from tests.sites.support import Programs
from tests.support import CHECKOUT, SHARED, execute, needs_fashion, needs_shared

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"(?s)```(\w*)\n(.*?)```")
TABLES = ("bank-full.csv", "bank.csv", "phishing.libsvm")
# What a section needs, by what its commands name.
NEEDS = {
    r"heart/|bank|phishing|cifar10-sample|public-data": needs_shared,
    r"(?i)fashion-?mnist|sweeps/fair": needs_fashion,
    r"sbatch |srun ": needs_slurm,
}
# What is added to a command to keep it short. The first match wins.
SHORTCUTS = {
    r"test\.sh": "--numprocesses 0 --collect-only tests/test_manual.py",
    r"benchmarks\.": "--quick",
    r"--init timm": "--rounds 1 --local-steps 2 --batch-size 4",
    r"sweep benchmarks/": "--dry-run",
    r"^fedminimax sweep": "--rounds 2 --seeds 0 --jobs 1",
    r"fedminimax evaluate": "--resamples 100",
    r"^(sbatch|srun) ": "--dry-run",  # tests/distributed/test_slurm.py trains in both ways.
    r"--task gan --dataset fashion": "--dry-run",  # Its scores would first train a classifier on all the images.
    r"--dataset mnist": "--dry-run",  # Its report would attack all the test images.
    r"score .*timm/": "--score-samples 10",
    r"--task robust": "--rounds 1 --local-steps 1 --charts no",
    r"--task gan": "--rounds 1 --local-steps 1 --score-samples 100",
    r"fedminimax (card|check|download|partition|sample|score|predict|export|report|invite)": "",
    r"": "--rounds 2 --charts no",
}
# These need a process of their own.
FORKING = ("benchmarks.sites", "benchmarks.flamby", "benchmarks.site_thresholds", "benchmarks.synthetic")
# Other tests start eight ranks.
REPLACED = {
    "--nproc_per_node=8": "--standalone --nproc_per_node=1",
    "./launch.sh": "NPROC_PER_NODE=1 ./launch.sh",
    "./test.sh": shlex.quote(f"{CHECKOUT}/test.sh"),
}


def sections():
    """A page's commands build on each other, but those of the measured figures only within a heading."""
    for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))):
        text = page.read_text(encoding="utf-8")
        for part in text.split("\n## ") if page.stem == "performance" else [text]:
            if blocks := BLOCK.findall(part):
                marks = [mark for pattern, mark in NEEDS.items() if re.search(pattern, str(blocks))]
                title = part.partition("\n")[0].strip("# ")
                yield pytest.param(blocks, id=f"{page.name}: {title}", marks=marks)


def run_line(line, background):
    line = line.partition("  #")[0]
    if line.endswith(" &") or line == "wait":
        background.follow(line)
        return
    if line == "python -m benchmarks.kills":  # tests/distributed/test_torchrun.py runs this very command.
        return
    line = next(f"{line} {words}" for pattern, words in SHORTCUTS.items() if re.search(pattern, line))
    for old, new in REPLACED.items():
        line = line.replace(old, new)
    words = shlex.split(line)
    # Starting Python anew would take most of the time.
    if words[0] == "fedminimax":
        assert main(words[1:]) == 0, line
    elif words[:2] == ["python", "-m"] and words[2] not in FORKING:
        with mock.patch.object(sys, "argv", words[2:]), mock.patch.dict(os.environ):
            runpy.run_module(words[2], run_name="__main__", alter_sys=True)
    elif words[0] in ("sbatch", "srun"):
        on_cluster(line)
    else:
        result = execute("bash", "-ec", line)
        assert result.returncode == 0, line + result.stdout + result.stderr


@pytest.mark.parametrize("blocks", list(sections()))
def test_the_commands_run(blocks, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("FEDMINIMAX_MIRROR", "file:///usr/share/datasets/fashion-mnist")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "docs-cache"))
    monkeypatch.setattr("fedminimax.metrics.feature_classifier.MOST_STEPS", 20)  # No score is looked at.
    sources = [CHECKOUT / name for name in ("launch.sh", "scripts", "benchmarks", "examples")]
    for source in (*sources, SHARED / "heart", *(SHARED / "tables" / name for name in TABLES)):
        Path(source.name).symlink_to(source)
    Path("public-data").symlink_to(SHARED)
    if "cifar10-sample" in str(blocks):
        assert execute("tar", "xzf", SHARED / "cifar10-sample.tar.gz").returncode == 0

    for language, block in blocks:
        if file := re.match(r"# (\w+\.(?:py|toml))\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, {"__name__": "__main__"})
        else:
            with closing(Programs()) as background:
                for line in block.splitlines():
                    run_line(line, background)
