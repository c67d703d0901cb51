"""The usual job and trainer, with the sites in the place of the data."""

import csv
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fedminimax.config import Config, threats
from fedminimax.config.privacy import covers_statistics
from fedminimax.federation.worker import Worker
from fedminimax.runs.logging.recorder import Recorder, Row
from fedminimax.runs.logging.stopwatch import Stopwatch
from fedminimax.runs.storage.checkpoints import Checkpoints
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.sites import agreement as agreed
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.common import model_digest
from fedminimax.sites.coordinator import journal
from fedminimax.sites.coordinator.counts import check_counts, check_quorum
from fedminimax.sites.coordinator.dispatcher import Desk
from fedminimax.sites.coordinator.evaluator import Jury
from fedminimax.sites.coordinator.handshake import Reception
from fedminimax.sites.coordinator.private_evaluator import NoisyJury
from fedminimax.sites.coordinator.transport import SiteTransport
from fedminimax.sites.stand_in import StandIn, partition_of
from fedminimax.training.build import Parts, assemble_dealt
from fedminimax.training.launch import Claim, Job
from fedminimax.training.trainer import Trainer
from fedminimax.utils.files import writing_to

FIGURES = "sites.csv"


class Coordination(Job):
    transport: SiteTransport
    jury: Jury
    folder: RunFolder

    def __init__(self, config: Config, agreement: pb.Agreement, desk: Desk, reception: Reception) -> None:
        super().__init__(config)
        self.agreement, self.desk, self.reception = agreement, desk, reception

    def assemble(self, config: Config) -> Parts:
        check_counts(config, len(self.agreement.plan.sites), self.desk.hub.rules.quorum)
        config, partition = agreed.settings_of(self.agreement, config), partition_of(self.agreement)
        fewest = self.desk.hub.rules.quorum or threats.replies_needed(config)

        def connect(worker: Worker) -> SiteTransport:
            self.transport = SiteTransport(self.desk, config, partition, fewest, worker)
            return self.transport

        parts = assemble_dealt(config, self.communicator, StandIn.of(self.agreement, config), partition, connect)
        check_quorum(parts.config, parts.server.pool.strata, self.desk.hub.rules.quorum)
        self.jury = (NoisyJury if covers_statistics(config) else Jury)(self.desk, parts)
        return replace(parts, judge=self.jury)

    def trainer(self, parts: Parts, recorder: Recorder, checkpoints: Checkpoints, stopwatch: Stopwatch) -> Trainer:
        # On disk before any site is bound by it.
        self.folder.write(agreed.FILE, agreed.as_json(self.agreement))
        self.folder.adopt(journal.FILE, FIGURES)
        self.desk.journal.keep_in(self.folder.path)
        self.reception.admit(model_digest(parts))
        return SiteTrainer(self, parts, self.communicator, recorder, checkpoints, stopwatch)

    @contextmanager
    def claiming(self, config: Config) -> Iterator[Claim]:
        with super().claiming(config) as claim:
            assert claim.folder is not None
            self.folder = claim.folder
            yield claim


class SiteTrainer(Trainer):
    """Its checkpoints also name each site's state, and it keeps each site's figures."""

    def __init__(self, job: Coordination, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transport, self._jury, self._figures = job.transport, job.jury, job.folder.path / FIGURES
        self._figures_bytes = 0

    def evaluate(self, reports: Row) -> None:
        super().evaluate(reports)
        columns, round = self._jury.columns, self.server.round
        rows: list[list[Any]] = [] if self._figures_bytes else [["round", "site", "test_rows", *columns]]
        for site, verdict in self._jury.verdicts.items():
            rows.append([round, site, verdict.test_rows, *(verdict.metrics.get(name, math.nan) for name in columns)])
        with writing_to(self._figures.parent), self._figures.open("a", encoding="utf-8") as file:
            file.truncate(min(self._figures_bytes, file.tell()))  # A resumed run takes back what came later.
            csv.writer(file, lineterminator="\n").writerows(rows)
        self._figures_bytes = self._figures.stat().st_size

    def save(self) -> None:
        before = self._saved_round
        super().save()
        if self._saved_round != before:
            self._transport.saved(self.server.round)

    def state_dict(self) -> dict[str, Any]:
        own = {"columns": self._jury.columns, "figures_bytes": self._figures_bytes}
        return super().state_dict() | {"sites": own | self._transport.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._transport.load_state_dict(saved["sites"], self.server.round)
        self._jury.columns, self._figures_bytes = saved["sites"]["columns"], saved["sites"]["figures_bytes"]
