"""Runs the commands and programs that the docs show, each page in order in one folder."""

import re
import shlex
import sys
from contextlib import closing
from pathlib import Path

import pytest

from fedminimax.cli import main
from tests.distributed.test_slurm import needs_slurm
from tests.sites.support import Programs
from tests.support import CHECKOUT, SHARED, execute, needs_fashion, needs_shared

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# What is added to a command to keep it short. The first match wins.
SHORTCUTS = {
    r"test\.sh": "--collect-only tests/test_docs.py",
    r"benchmarks\.speed": "models --only 'linear, 8' --repeats 1",
    r"benchmarks\.cifar_table": "--most 4",
    r"benchmarks\.auto_rates": "--cells 6 --rounds 3 --jobs 1",
    r"--init timm": "--rounds 1 --local-steps 2 --batch-size 4",
    r"sweep benchmarks/": "--dry-run",
    r"^fedminimax sweep": "--rounds 2 --seeds 0 --jobs 1",
    r"fedminimax report": "",
    r"--task fair": "--rounds 2 --charts no",
    r"fedminimax evaluate": "--resamples 100",
    # These take minutes each.
    r"benchmarks\.(kills|checkpoint_cost|table_|int8|aggregators|attacks|guerraoui|privacy|asynchrony)": "--help",
    r"benchmarks\.checkpoint_growth": "--rounds 1",
    r"benchmarks\.fine_tuning": "--help",
    r"benchmarks\.sites large": "--rounds 3 --megabytes 0.1",
    r"benchmarks\.sites": "--help",
    r"fedminimax invite": "",
    r"^(sbatch|srun) ": "--dry-run",  # tests/distributed/test_slurm.py trains in both ways.
    r"benchmarks\.can_traffic": "--frames 60000",
    r"--task gan|--algorithm_to_run": "--rounds 2 --score-samples 100",
    r"benchmarks\.": "--rounds 1 --jobs 1",
    r"fedminimax (check|list|download|partition|sample|score|predict|export)": "",
    r"": "--rounds 2",
}
# Other tests start eight ranks.
REPLACED = {"--nproc_per_node=8": "--standalone --nproc_per_node=1", "./test.sh": shlex.quote(f"{CHECKOUT}/test.sh")}


def run_line(line, background):
    line = line.partition("  #")[0]
    if line.endswith(" &") or line == "wait":
        background.follow(line)
        return
    line = next(f"{line} {words}" for pattern, words in SHORTCUTS.items() if re.search(pattern, line))
    for old, new in REPLACED.items():
        line = line.replace(old, new)
    if line.startswith("fedminimax ") and "--help" not in line:
        assert main(shlex.split(line)[1:]) == 0, line  # Starting Python anew would take most of the time.
        return
    if line.startswith(("sbatch", "srun")):
        line = f"scripts/local-slurm {line.replace('sbatch', 'sbatch --wait')}"
    result = execute("bash", "-ec", line)
    assert result.returncode == 0, line + result.stdout + result.stderr


@pytest.mark.slow
@needs_fashion
@needs_shared
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=needs_slurm if "\nsbatch " in page.read_text() else ()) for page in PAGES],
)
def test_a_pages_commands_run_and_its_links_lead_somewhere(page, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("FEDMINIMAX_MIRROR", "file:///usr/share/datasets/fashion-mnist")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "docs-cache"))
    for source in (*(CHECKOUT / name for name in ("launch.sh", "scripts", "benchmarks", "examples")), SHARED / "heart"):
        Path(source.name).symlink_to(source)
    for name in ("bank-full.csv", "bank.csv", "phishing.libsvm"):
        Path(name).symlink_to(SHARED / "tables" / name)
    text = page.read_text()
    if "cifar10-sample" in text:
        assert execute("tar", "xzf", SHARED / "cifar10-sample.tar.gz").returncode == 0

    for language, block in re.findall(r"```(\w*)\n(.*?)```", text, flags=re.DOTALL):
        if file := re.match(r"# (\w+\.(?:py|toml))\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            result = execute(sys.executable, "-c", block)
            assert result.returncode == 0, block + result.stdout + result.stderr
        else:
            with closing(Programs()) as background:
                for line in block.splitlines():
                    run_line(line, background)

    targets = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    targets += [CHECKOUT / path for path in re.findall(r"`((?:fedminimax|tests|benchmarks|scripts)/[\w/.-]*)`", text)]
    assert [target for target in targets if not target.exists()] == []
