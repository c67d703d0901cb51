"""A study's settings: which of them travel, and what its sites settle."""

import json
from typing import NamedTuple, Self

from fedminimax.config import Config, stored
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, with_role
from fedminimax.data.specs import DataSpec
from fedminimax.sites import protocol_pb2 as pb

# The settings that travel to the sites.
SHARED = [
    name
    for name, setting in SETTINGS.items()
    if Role.EXTENSIBLE in setting.roles or (setting.fixed and Role.LOCAL not in setting.roles)
]
# What is built in. Any other code, and any trained weights, a site must name itself.
PARTS = {name: setting.built_in for name, setting in SETTINGS.items() if setting.built_in is not None}
# A site has no use for this code, so a study may name only what is built in.
NO_CODE = [name for name in with_role(Role.CODE) if name in SHARED and name not in (*PARTS, "metrics")]


class Terms(NamedTuple):
    """What the coordinator needs of its settings to reach an agreement."""

    study: pb.Study
    data: DataSpec
    needs_mean_shares: bool
    has_masks: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(study_of(config), DataSpec.of(config), needs_mean_shares(config), config.secure_aggregation)

    @property
    def has_census(self) -> bool:
        """Whether the holders of each value are counted before a masked sum. Noise already hides what few rows have."""
        return self.has_masks and not covers_statistics(self.data.privacy)


def needs_mean_shares(config: Config) -> bool:
    """Return whether the loss goes by the mean of the sites' shares of each label, if the sites differ in size."""
    return DataSpec.of(config).columns.needs.mean_class_shares


def study_of(config: Config) -> pb.Study:
    settings = {name: stored.plain(getattr(config, name)) for name in SHARED}
    # Where the coordinator keeps its files is its own affair.
    settings |= {name: stored.without_folders(settings[name]) for name in (*PARTS, "metrics")}
    as_json = {name: json.dumps(value) for name, value in settings.items()}
    return pb.Study(settings=as_json, given=sorted(config.given.intersection(SHARED)))


def extended(study: pb.Study, later: pb.Study) -> pb.Study:
    """Return the same study, with what a resumed one may change as it is in `later`."""
    changes = {name: later.settings[name] for name in with_role(Role.EXTENSIBLE) if name in later.settings}
    same = pb.Study()
    same.CopyFrom(study)
    same.settings.update(changes)
    return same


def settings_of(agreement: pb.Agreement, config: Config) -> Config:
    """Return `config` as adapted to these sites."""
    count = len(agreement.plan.sites)
    return config.settled(
        dataset=f"{agreement.kind}-at-sites",
        partition="natural",
        clients=count,
        clients_per_round=min(config.clients_per_round, count),
    )
