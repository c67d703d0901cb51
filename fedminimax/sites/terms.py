"""A study's settings: which of them travel, and which cannot work at real sites."""

import json
from pathlib import Path

from fedminimax.config import Config, stored
from fedminimax.config.catalog import ALGORITHMS, ALL_MODELS, TASKS, Catalog
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import InputError, flag
from fedminimax.federation import compatibility
from fedminimax.sites import protocol_pb2 as pb

# These do not travel. Most name files or devices, of which each end has its own.
LOCAL = ("dataset", "test_data", "image_root", "data_dir", "cache_dir", "inception_weights", "out", "device", "fold")
# What is built in. Any other code, and any trained weights, a site must name itself.
PARTS: dict[str, Catalog | list[str]] = {"model": ALL_MODELS, "task": TASKS, "algorithm": ALGORITHMS, "init": [""]}
# A resumed run may change these, and the sites must know.
EXTENSIBLE = ("rounds", "epsilon")
SHARED = [name for name, setting in SETTINGS.items() if name in EXTENSIBLE or (setting.fixed and name not in LOCAL)]
IMPOSSIBLE = {
    "imratio": "thins rows to a share that a benchmark wants, and sites train on what they have. Leave it out",
    "image_column": "does not work at real sites yet. Give each site's images as a folder for each class",
}
ONE_LABEL = "real sites pool their counts and scores for one label. Name one column with --label."


def check_possible(config: Config) -> None:
    compatibility.check(config, compatibility.REAL_SITES)
    for name in (name for name in IMPOSSIBLE if getattr(config, name)):
        raise InputError(f"{flag(name)} {IMPOSSIBLE[name]}.")
    if config.task == "fair":
        raise InputError(
            "--task fair needs every site's rows and errors in each group, and real sites do not send those. "
            "Simulate it on a folder of the sites' tables, or use --task classify."
        )


def study_of(config: Config) -> pb.Study:
    settings = {name: stored.plain(getattr(config, name)) for name in SHARED}
    # Where the coordinator keeps its files is its own affair.
    settings |= {name: Path(settings[name]).name for name in PARTS if Path(settings[name]).is_absolute()}
    as_json = {name: json.dumps(value) for name, value in settings.items()}
    return pb.Study(settings=as_json, given=sorted(config.given.intersection(SHARED)))


def extended(study: pb.Study, config: Config) -> pb.Study:
    """The same study, for as long as `config` says."""
    changes = {name: json.dumps(getattr(config, name)) for name in EXTENSIBLE}
    return pb.Study(settings={**study.settings, **changes}, given=study.given)
