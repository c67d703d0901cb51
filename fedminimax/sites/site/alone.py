"""A site trains on its own rows alone, to see what the study has gained it."""

from dataclasses import replace

import numpy as np

from fedminimax.config import Config
from fedminimax.config.aggregation import PEACEFUL
from fedminimax.data import Dataset, Partition
from fedminimax.errors import DivergedError, OneClassError
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.site.work import Work
from fedminimax.training.build import Components, assemble_dealt
from fedminimax.training.launch import Job
from fedminimax.training.origins import origins_of, unsettled


def train_alone(as_told: Config, work: Work, folder: SiteFolder) -> dict[str, float]:
    """The test figures, or none if no model can be trained alone, which is itself a finding.

    `as_told` are the study's settings, before the pooled rows have settled any.
    """
    study = work.components.config
    # The site's own rows settle such things as a table's penalty, but not which label is positive.
    config = unsettled(as_told.replace(**work.components.stored_settings()), origins_of(as_told, study))
    settings = PEACEFUL | {"clients": 1, "clients_per_round": 1, "positive": study.positive or None}
    settings |= {"out": folder.private.path / "alone", "overwrite": True}
    settings |= {"charts": False, "checkpoints": False, "patience": 0, "personal": (), "fine_tune_steps": 0}
    if as_told.dp != "none":  # A site needs no noise against itself.
        settings |= {"dp": "none", "epsilon": 0, "clip": 0}
    config = config.replace(**settings)
    folder.private.add_part("alone")
    print("Training on this site's rows alone, for comparison.", flush=True)
    try:
        return Alone(config, work.dataset, work.site).run(config, "alone").headline
    except (OneClassError, DivergedError) as error:
        print(f"alone: {'the site holds one class only' if isinstance(error, OneClassError) else 'diverged'}")
        return {}


class Alone(Job):
    def __init__(self, config: Config, dataset: Dataset, site: str) -> None:
        super().__init__(config)
        self._dataset = dataset
        self._partition = replace(Partition.of_owners(np.zeros(len(dataset.train), np.int64)), names=np.array([site]))

    def assemble(self, config: Config) -> Components:
        return assemble_dealt(config, self.communicator, self._dataset, self._partition)
