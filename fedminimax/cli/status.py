"""`fedminimax status`."""

import csv
import time
from collections import Counter
from pathlib import Path
from typing import Any

from fedminimax.cli.flags import Parser, path
from fedminimax.config.privacy import PRIVATE
from fedminimax.errors import InputError
from fedminimax.runs.storage.presence import presence_in
from fedminimax.runs.storage.resume import status_of, stored_settings
from fedminimax.statistics.absence import describe_absent
from fedminimax.utils.text import counted, shown

DESCRIPTION = (
    "Say where a run, a sweep or a study stands. Of a study, also who is connected, and each site's ε and last reply."
)


def run(words: list[str]) -> None:
    flags = Parser("status RUN", DESCRIPTION)
    flags.add("folder", "RUN", "the folder of a run, a sweep, a coordinator or a site", path)
    folder = flags.read(words)[0].folder

    from fedminimax.experiments.sweeps.trials import MANIFEST
    from fedminimax.runs.logging.summary import table

    status, presence = status_of(folder), presence_in(folder)
    if status or presence:
        lines = _of_run(folder, status, presence)
    elif (folder / MANIFEST).exists():
        lines = _of_sweep(folder)
    else:
        raise InputError(f"{folder} holds no run. Give the --out of `fedminimax`, `sweep`, `serve` or `join`.")
    for title, line in lines.items():
        if line:
            print(f"{title:<9} {shown(line, 1000)}")
    if sites := presence.get("sites"):
        rows = [[name, *_cells(site, presence["serving"])] for name, site in sites.items()]
        print(table(["site", "connected", "last reply", "in round", "ε"], rows))


def _of_run(folder: Path, status: dict[str, Any], presence: dict[str, Any]) -> dict[str, Any]:
    state = status.get("state", "waiting for its sites")
    if presence and not presence["serving"] and state in ("running", "waiting for its sites"):
        state = "no coordinator is serving it"
    part = _latest_part(folder, status)
    latest, last = status_of(part), _last_row(part)
    asked = [site.get("round", 0) for site in presence.get("sites", {}).values()] if presence.get("serving") else []
    round = max([latest.get("round", 0), int(last.pop("round", 0)), *asked])
    settings = stored_settings(part)
    lines = {"state": state, "part": part.name if part != folder else ""}
    lines["round"] = f"{round:,}" + (f" of {settings['rounds']:,}" if settings.get("rounds") else "")

    is_private, lacks_figures = settings.get("dp", "none") != "none", "nan" in last.values()
    if is_private:
        last = {name: value for name, value in last.items() if value != "nan"}
    if is_private and not settings.get("statistics_epsilon"):
        lines["privacy"] = "ε covers the weights alone, and not these figures"
    elif is_private and lacks_figures:
        lines["privacy"] = "figures that ε does not cover are not shared, nor are those that the noise would drown"
        lines["privacy"] += f". The exact ones are in {part / PRIVATE}" if status_of(part / PRIVATE) else ""
    if state == "finished" and (mean := _mean_of_folds(folder)):
        lines["figures"] = f"{_figures(mean)}  (the mean of the folds)"
    else:
        lines["figures"] = _figures(last)
    lines["absent"] = describe_absent(status.get("absent_sites", {}))
    lines |= {name: status.get(name) or latest.get(name) for name in ("reason", "error", "shortfall")}
    return lines | {"roster": presence.get("roster")}


def _latest_part(folder: Path, status: dict[str, Any]) -> Path:
    """With --folds, the folds train one after another in folders of their own. Any other run is its own part."""
    if status.get("round") is not None:
        return folder
    running = (name for name in status.get("files", ()) if status_of(folder / name).get("state") == "running")
    return folder / next(running, status.get("part") or "")


def _of_sweep(folder: Path) -> dict[str, Any]:
    from fedminimax.experiments.sweeps.trials import read_manifest

    runs = {trial.folder for trial in read_manifest(folder)}
    states = Counter(status_of(folder / run).get("state", "not begun") for run in sorted(runs))
    return {
        "sweep": counted(len(runs), "run"),
        "state": ", ".join(f"{count:,} {state}" for state, count in states.most_common()),
    }


def _figures(row: dict[str, str]) -> str:
    return "  ".join(f"{name} {float(value):.4g}" for name, value in row.items() if value)


def _cells(site: dict[str, Any], is_serving: bool) -> list[str]:
    ago = f"{max(0, time.time() - site['time']):,.0f} s ago" if "time" in site else "none"
    epsilon = f"{site['epsilon']:.3g}" if "epsilon" in site else "–"
    return ["yes" if is_serving and site["connected"] else "no", ago, str(site.get("round", "–")), epsilon]


def _last_row(folder: Path) -> dict[str, str]:
    rows = _rows(folder / "metrics.csv")
    costs = ("seconds", "bytes_up", "bytes_down", "gradients")
    return {name: value for name, value in (rows[-1] if rows else {}).items() if name not in costs}


def _mean_of_folds(folder: Path) -> dict[str, str]:
    mean = next((row for row in _rows(folder / "folds.csv") if row.get("fold") == "mean"), {})
    return {name: value for name, value in mean.items() if name not in ("fold", "held_out")}


def _rows(file: Path) -> list[dict[str, str]]:
    """A row that is still being written is passed over."""
    return list(csv.DictReader(file.read_text(encoding="utf-8").split("\n")[:-1])) if file.exists() else []
