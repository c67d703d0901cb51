"""`fedminimax status`."""

import csv
import time
from pathlib import Path
from typing import Any

from fedminimax.cli.flags import Parser, path
from fedminimax.errors import InputError
from fedminimax.utils.text import shown

DESCRIPTION = "Say where a run or a study stands. Of a study, also who is connected, each site's last reply and its ε."


def run(words: list[str]) -> None:
    flags = Parser("status RUN", DESCRIPTION)
    flags.add("folder", "RUN", "the folder of a run, of a coordinator or of a site", path)
    folder = flags.read(words)[0].folder

    from fedminimax.runs.logging.summary import table
    from fedminimax.runs.storage.presence import presence_in
    from fedminimax.runs.storage.resume import status_of, stored_settings

    status, presence = status_of(folder), presence_in(folder)
    if not (status or presence):
        raise InputError(f"{folder} holds no run. Give the --out of `fedminimax`, `serve` or `join`.")
    state, last = status.get("state", "waiting for its sites"), _last_row(folder)
    if presence and not presence["serving"] and state in ("running", "waiting for its sites"):
        state = "no coordinator is serving it"
    sites = presence.get("sites", {})
    asked = [site.get("round", 0) for site in sites.values()] if presence.get("serving") else []
    round = max([status.get("round", 0), int(last.pop("round", 0)), *asked])
    rounds = stored_settings(folder).get("rounds") if (folder / "config.toml").exists() else None
    lines = {"state": state, "round": f"{round:,}" + (f" of {rounds:,}" if rounds else "")}
    lines["figures"] = "  ".join(f"{name} {float(value):.4g}" for name, value in last.items() if value)
    lines |= {name: status.get(name) for name in ("reason", "error", "shortfall")}
    lines["roster"] = presence.get("roster")
    for title, line in lines.items():
        if line:
            print(f"{title:<9} {shown(line, 1000)}")
    if sites:
        rows = [[name, *_cells(site, presence["serving"])] for name, site in sites.items()]
        print(table(["site", "connected", "last reply", "in round", "ε"], rows))


def _cells(site: dict[str, Any], is_serving: bool) -> list[str]:
    ago = f"{max(0, time.time() - site['time']):,.0f} s ago" if "time" in site else "none"
    epsilon = f"{site['epsilon']:.3g}" if "epsilon" in site else "–"
    return ["yes" if is_serving and site["connected"] else "no", ago, str(site.get("round", "–")), epsilon]


def _last_row(folder: Path) -> dict[str, str]:
    """A row that is still being written is passed over."""
    if not (file := folder / "metrics.csv").exists():
        return {}
    rows = list(csv.DictReader(file.read_text(encoding="utf-8").split("\n")[:-1]))
    costs = ("seconds", "bytes_up", "bytes_down", "gradients")
    return {name: value for name, value in (rows[-1] if rows else {}).items() if name not in costs}
