import importlib
import multiprocessing
import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax.cli import main
from tests.support import wait_until

# A fork finds its code by name, and there `tests` may be another package's.
sys.path.append(str(Path(__file__).parent))
children, spies = map(importlib.import_module, ("children", "spies"))
# Each program is a fork of one process that has done the imports, which take far longer than a test's run.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "fedminimax.sites.coordinator.serve",
        "fedminimax.sites.site.joining",
        "fedminimax.runs.logging.folder_recorder",
        "dp_accounting",
    ]
)
NAMES = ("east", "north", "west")
UNMASKED = ["--secure-aggregation", "false"]


class Programs:
    """Each is known by a name, which is also that of its log."""

    def __init__(self):
        self.running = {}
        self.address = ""

    def start(self, name, *words, namespace="", changes=()):
        Path(f"{name}.log").touch()
        arguments = (list(map(str, words)), f"{name}.log", dict(os.environ), namespace, changes)
        self.running[name] = FORKS.Process(target=children.run, args=arguments)
        self.running[name].start()

    def serve(self, *words, listen="127.0.0.1:0", out="run", **options):
        Path("serve.log").write_text("")
        self.start("serve", "serve", "--listen", listen, "--out", out, "--charts", "false", *words, **options)
        self.address = self.wait_for("serve", r"Listening on (\S+)\.")[1]

    def join(self, site, *words, file=None, address=None, compare=False, **options):
        data = ["--dataset", file or f"data/{site}.csv", "--baselines", compare]
        invitation = f"federation/{site}.invitation"
        self.start(site, "join", invitation, "--address", address or self.address, *data, *words, **options)

    def follow(self, line):
        """A line of the docs that runs in the background, or the `wait` for those. Loopback's port is a free one."""
        words = shlex.split(line)[1:-1]
        if line == "wait":
            self.finish()
        elif words[0] == "serve":
            self.serve(*words[1:], *(["--resamples", 100] if "--validate" in words else ["--rounds", 2]))
        else:
            self.start(Path(words[1]).stem, *words, "--address", self.address)

    def wait_for(self, name, pattern):
        wait_until(lambda: not self.running[name].is_alive() or re.search(pattern, log(name)))
        found = re.search(pattern, log(name))
        assert found, log(name)
        return found

    def status(self, name):
        process = self.running[name]
        process.join(240)
        assert process.exitcode is not None, log(name) + log("serve")
        return self.running.pop(name).exitcode

    def finish(self):
        for name in list(self.running):
            assert self.status(name) == 0, log(name)

    def kill(self, name):
        self.running[name].kill()
        self.running.pop(name).join()

    def close(self):
        for name in list(self.running):
            self.kill(name)


def assert_alike(columns, expected):
    """Masked summaries are added up exactly, and a simulation's as floats."""
    assert columns == [
        each | {name: pytest.approx(x, rel=1e-12) for name, x in each.items() if isinstance(x, float)}
        for each in expected
    ]


def log(name):
    return Path(f"{name}.log").read_text()


def invite(*names):
    assert main(["invite", *names]) == 0


def write_sites(names=NAMES):
    """Synthetic patients. Each site has a ward of its own that is rare, and all share one that is rare at each.

    Each site's wing is also used by the site before it, since a masked study leaves out what one site alone has.
    """
    Path("data").mkdir()
    for number, site in enumerate(names):
        rng, rows = np.random.default_rng(number), 120 + 40 * number
        age, dose = rng.normal(50 + 5 * number, 10, rows).round(6), rng.gamma(2, 2, rows).round(6)
        wards = rng.choice(["surgery", "cardiology", f"{site} wing"], rows).astype(object)
        wards[np.flatnonzero(wards == f"{site} wing")[::2]] = f"{list(names)[(number + 1) % len(names)]} wing"
        wards[:8] = [f"rare-{site}"] * 4 + ["leprosy"] * 4
        columns = {"patient": [f"P-{site}-{row:05}" for row in range(rows)], "age": age, "dose": dose}
        columns |= {"ward": wards.tolist(), "ill": np.where(age + 3 * dose + rng.normal(0, 8, rows) > 72, "yes", "no")}
        pl.DataFrame(columns).write_csv(f"data/{site}.csv")


def start_study(flags, programs, *words, sites=NAMES, changes=(), of_sites=lambda site: ()):
    """`changes` are made to the coordinator's program, and `of_sites` gives those to each site's."""
    write_sites(sites)
    invite(*sites)
    programs.serve(*flags, *words, changes=changes)
    for site in sites:
        programs.join(site, changes=of_sites(site))


def simulate(*words, dataset="data"):
    words = ["--dataset", dataset, "--out", "simulated", "--charts", "false", "--baselines", "false", *words]
    assert main(list(map(str, words))) == 0
    return "simulated"
