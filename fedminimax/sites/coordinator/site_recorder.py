"""What a study records beside its run: each site's figures and ε, and in every checkpoint the state of each site."""

import csv
import math
from pathlib import Path
from typing import Any

from fedminimax.config.model_files import BEST
from fedminimax.runs.logging.recorder import Opening, Recorder, Row
from fedminimax.sites.coordinator.client_manager import ClientManager
from fedminimax.sites.coordinator.held_rows import RowsAtSites
from fedminimax.sites.coordinator.transport import SiteTransport
from fedminimax.tasks import Evaluation, Task
from fedminimax.training.build import Components
from fedminimax.utils.files import writing_to

FILE = "sites.csv"


class SiteRecorder(Recorder):
    def __init__(
        self, folder: Path, components: Components, transport: SiteTransport, rows: RowsAtSites, manager: ClientManager
    ) -> None:
        self._path = folder / FILE
        self._server, self._partition = components.server, components.partition
        self._transport, self._rows, self._manager = transport, rows, manager
        # How much of the file the run has written so far.
        self._length = 0

    def begin(self, opening: Opening) -> None:
        self._transport.best_round = opening.best_round
        if opening.saved:
            self._transport.load_state_dict(dict(opening.saved), opening.round)
            self._rows.columns, self._length = opening.saved["columns"], opening.saved["figures_bytes"]

    def evaluated(self, row: Row, extras: Row, evaluation: Evaluation) -> None:
        budget, columns = self._server.budget, self._rows.columns
        if budget:
            for client in range(len(self._partition)):
                self._manager.note_news(self._partition.name(client), epsilon=budget.spent_by(client))
        lines: list[list[Any]] = [] if self._length else [["round", "site", "test_rows", *columns]]
        for site, own in self._rows.own.items():
            figures = (own.metrics.get(name, math.nan) for name in columns)
            lines.append([self._server.round, site, own.sizes["test"], *figures])
        with writing_to(self._path.parent), self._path.open("a", encoding="utf-8") as file:
            file.truncate(min(self._length, file.tell()))  # A resumed run takes back what came later.
            csv.writer(file, lineterminator="\n").writerows(lines)
        self._length = self._path.stat().st_size

    def save_model(self, name: str, task: Task, facts: dict[str, Any]) -> None:
        if name == BEST:
            self._transport.best_round = facts["round"]

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self._rows.columns, "figures_bytes": self._length} | self._transport.state_dict()

    def saved(self) -> None:
        self._transport.saved(self._server.round)
