"""Runs the commands and programs that the docs show, each page in order in one folder."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import CHECKOUT, execute, needs_fashion

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# What is added to a command to keep it short. The first match wins.
SHORTCUTS = {
    r"test\.sh": "--collect-only",
    r"round_speed": "--rounds 1 --repeats 1",
    r"--task gan|--algorithm_to_run": "--rounds 2 --score-samples 100",
    r"benchmarks\.": "--rounds 1",
    r"fedminimax (list|download|partition|sample|score)": "",
    r"": "--rounds 2",
}


def shortened(command):
    return next(f"{command} {words}" for pattern, words in SHORTCUTS.items() if re.search(pattern, command))


@needs_fashion
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run_and_its_links_lead_somewhere(page, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FEDMINIMAX_MIRROR", "file:///usr/share/datasets/fashion-mnist")
    for name in ("launch.sh", "scripts", "benchmarks"):
        Path(name).symlink_to(CHECKOUT / name)
    text = page.read_text()

    for language, block in re.findall(r"```(\w*)\n(.*?)```", text, flags=re.DOTALL):
        if file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
            continue
        lines = [shortened(line.partition("  #")[0]) for line in block.splitlines()]
        script = "\n".join(lines).replace("./test.sh", shlex.quote(str(CHECKOUT / "test.sh")))
        result = execute(*{"python": (sys.executable, "-c", block), "bash": ("bash", "-ec", script)}[language])
        assert result.returncode == 0, block + result.stdout + result.stderr

    targets = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    targets += [CHECKOUT / path for path in re.findall(r"`((?:fedminimax|tests|benchmarks)/[\w/.]*)`", text)]
    assert [target for target in targets if not target.exists()] == []
