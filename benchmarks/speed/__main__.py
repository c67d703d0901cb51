"""fedminimax beside pfl, Opacus, a plain PyTorch loop and the floor: python -m benchmarks.speed [GROUP ...]"""

import argparse
import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

from benchmarks import environments
from benchmarks.options import parse
from benchmarks.speed import page, scaling
from benchmarks.speed.cases import GPU_CASES, GROUPS, Case, beside_checkout, write_synthetic_data
from benchmarks.speed.racing import Line, race
from benchmarks.speed.teams import Side, Team

ON_PROCESSOR = [*GROUPS, "unequal", "frozen", "growth", "copies", "commands"]
BETWEEN_CHECKOUTS = [group for group in GROUPS if group != "ranks"]
PACKAGES = {"opacus": "opacus", "frozen": "timm"}


def races(cases: list[Case], folder: Path, repeats: int, device: str) -> Iterator[Line]:
    with ExitStack() as stack:
        teams: dict[Side, Team] = {}

        def team_of(side: Side) -> Team:
            return teams.get(side) or teams.setdefault(side, stack.enter_context(closing(Team(side, folder))))

        for case in cases:
            yield from race(case, team_of, folder, repeats, device)


def measure(group: str, folder: Path, repeats: int, only: str, checkout: Path | None) -> Iterator[Line]:
    if group == "growth":
        yield from scaling.growth(folder, repeats)
    elif group == "unequal":
        yield from scaling.unequal_clients(folder, repeats)
    elif group == "frozen":
        yield scaling.frozen_backbone(folder)
    elif group == "copies":
        yield scaling.dataset_copies(folder)
    elif group == "commands":
        yield from scaling.command_times(repeats)
    else:
        cases, device = (GPU_CASES, "cuda") if group == "gpu" else (GROUPS[group], "cpu")
        cases = [case for case in cases if re.search(only, case.name)]
        if checkout:
            cases = [beside_checkout(case, checkout.absolute()) for case in cases]
        yield from races(cases, folder, repeats, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(ON_PROCESSOR)} (the default), or gpu")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", default="", metavar="PATTERN", help="the cases whose names match")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="race another checkout, and not the peers")
    options = parse(parser, repeats=1, only="linear, 8")
    usual = BETWEEN_CHECKOUTS if options.against else ON_PROCESSOR
    groups = options.groups or (["models"] if options.quick else usual)
    if unknown := set(groups) - {*ON_PROCESSOR, "gpu"}:
        parser.error(f"no such group: {', '.join(unknown)}")
    if options.against and (alone := set(groups) - {*GROUPS, "gpu"}):
        parser.error(f"--against races rounds, and {', '.join(sorted(alone))} measures something else")
    for package in (PACKAGES[group] for group in groups if group in PACKAGES and not options.against):
        if not importlib.util.find_spec(package):
            parser.error(f'{package} is not installed. Run: pip install ".[benchmark]"')

    lines = []
    print(page.HEADER)
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic_data(Path(folder))
        for group in groups:
            for line in measure(group, Path(folder), options.repeats, options.only, options.against):
                print(page.row(line), flush=True)
                lines.append(line)
    if not (options.groups or options.only or options.quick or options.against):
        versions = f"torch {version('torch')}, pfl {environments.version('pfl')}, opacus {version('opacus')}"
        page.write_page(lines, f"{len(os.sched_getaffinity(0))} cores, {versions}, {options.repeats} timings each.")


if __name__ == "__main__":
    main()
