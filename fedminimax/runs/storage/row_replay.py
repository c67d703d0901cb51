"""The rows of a run whose folder has no record of them, from reading and splitting its data again."""

import filecmp
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedminimax.config import Config
from fedminimax.config.catalog import SOURCES, TABULAR, TASKS
from fedminimax.config.data_kinds import AT_SITES, GIVEN_AS_OBJECTS, kind_of
from fedminimax.config.privacy import PRIVATE
from fedminimax.config.roles import Role
from fedminimax.config.settings import with_role
from fedminimax.config.starting import facts_of
from fedminimax.config.user_code import load_class
from fedminimax.data import Dataset
from fedminimax.data.schema import Layout, Schema, Survey
from fedminimax.data.seen_rows import SeenRows
from fedminimax.data.source import Site
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError
from fedminimax.runs.storage import checkpoint_files
from fedminimax.runs.storage.contents import SENT
from fedminimax.runs.storage.resume import status_of, stored_settings
from fedminimax.tasks import Task

# These name files or code that may be gone, and that the data does not depend on.
NOT_FOR_READING = set(with_role(Role.CODE | Role.WEIGHTS)) - {"task", "partition"}


def may_have_had(run: Path, dataset: str) -> bool:
    """Whether `dataset` is the run's own data, or may be. A site's folder does not name its file."""
    earlier = stored_settings(run).get("dataset", "")
    if earlier in AT_SITES:
        return "site" in status_of(run) and AT_SITES[earlier] == kind_of(dataset)
    if earlier in GIVEN_AS_OBJECTS or kind_of(earlier) == "code":
        return False
    are_files = Path(earlier).is_file() and Path(dataset).is_file()
    return earlier == dataset or (are_files and filecmp.cmp(earlier, dataset, shallow=False))


def table_of(run: Path) -> str:
    """The table that the run was trained on, if it is still there. Other data may take too long to read unasked."""
    dataset = stored_settings(run).get("dataset", "")
    is_there = dataset not in AT_SITES and Path(dataset).is_absolute() and Path(dataset).exists()
    return dataset if is_there and kind_of(dataset) in TABULAR else ""


def replayed(model: Path, dataset: str) -> SeenRows | None:
    """Return the rows of the model's run, or None if `dataset` does not give the very rows that the run had.

    A site's table may have gained rows at its end, since the site's log says how many it had.
    """
    rows_then = _rows_told(model.parent) if _stored_digests(model.parent) else 0
    return _replayed(model, dataset, 0) or (_replayed(model, dataset, rows_then) if rows_then else None)


def _rows_told(run: Path) -> int:
    with suppress(OSError, ValueError), (run / SENT).open(encoding="utf-8") as log:
        summaries = (json.loads(line).get("summary", {}).get("labels") for line in log)
        labels = next(filter(None, summaries), ())
        return sum(label.get(part, 0) for label in labels for part in ("train", "validation", "test"))
    return 0


def _replayed(model: Path, dataset: str, first_rows: int) -> SeenRows | None:
    run, facts = model.parent, facts_of(model)
    settings = {name: value for name, value in stored_settings(run).items() if name not in NOT_FOR_READING}
    site = status_of(run).get("site")
    try:
        # As its own start, the model lends the encoding wherever a second fit would give another.
        config = Config(dataset=dataset).settled(**settings | {"dataset": dataset, "init": str(model)})
        spec, read = DataSpec.of(config), load_class(TASKS, config.task, Task).read
        data = _at_site(run, facts, spec, Site(site, (), read, first_rows)) if site else read(spec)
    except InputError:
        return None
    # A run on one client alone has a digest of that client's rows.
    digests = set() if config.only_client else _stored_digests(run)
    if digests:
        is_same = data.digest() in digests
    else:
        is_same = may_have_had(run, dataset) and json.loads(json.dumps(data.encoding)) == facts["encoding"]
    return SeenRows.of(data) if is_same else None


def _at_site(run: Path, facts: dict[str, Any], spec: DataSpec, site: Site) -> Dataset:
    # It brings polars, without which training on arrays starts sooner.
    from fedminimax.data.summaries.classes import MARKS

    try:
        agreement = json.loads((run / "agreement.json").read_bytes())
    except (OSError, ValueError):
        raise InputError(f"{run} has no agreement.") from None
    source, plan = SOURCES.load(agreement["kind"])(spec, site), agreement["plan"]
    survey = Survey(Layout(**agreement["survey"].get("layout", {})), agreement["survey"].get("elsewhere", ()))
    summary = source.summarise(survey)

    classes = tuple(label["name"] for label in plan["classes"])
    multilabel = {name: [MARKS[each[place]] for each in classes] for place, name in enumerate(plan.get("labels", ()))}
    schema = Schema(
        shape=tuple(facts["input_shape"]),
        is_pixels=facts["input_dtype"] == "uint8",
        classes=classes,
        counts=np.zeros((0, 0), np.int64),
        encoding=facts["encoding"],
        multilabel=multilabel or None,
        subgroups=dict(sorted(plan.get("subgroups", {}).items())),
    )
    codes = [] if multilabel else source.pooling()(spec, survey).places_of(summary.labels, classes)
    if None in codes or summary.is_multilabel != bool(multilabel):
        raise InputError(f"{run} had other labels.")
    return schema.relabelled(source.encode(schema), [code for code in codes if code is not None])


def _stored_digests(run: Path) -> set[str]:
    """A site keeps the digest of its data in its status, and any other run in its checkpoints."""
    digests = set()
    for folder in (run, run / PRIVATE):
        manifests = map(checkpoint_files.read_manifest, checkpoint_files.manifests(folder / "checkpoint"))
        digests |= {manifest.identity["data"] for manifest in manifests if manifest}
        digests.add(status_of(folder).get("data", ""))
    return digests - {""}
