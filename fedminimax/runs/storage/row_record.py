"""A run's record of the rows that it had. A guessed row could be checked against it, so it is encrypted."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedminimax.config import migrations
from fedminimax.config.catalog import is_hub_name
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.privacy import PRIVATE
from fedminimax.config.starting import facts_of
from fedminimax.data import Dataset
from fedminimax.data.group_matching import Groups
from fedminimax.data.seen_notes import Gap
from fedminimax.data.seen_rows import SeenRows
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError
from fedminimax.runs.storage.contents import ROW_RECORD
from fedminimax.runs.storage.folder import RunFolder, holds_a_run
from fedminimax.runs.storage.private_part import keep_apart
from fedminimax.runs.storage.resume import stored_settings
from fedminimax.runs.storage.row_replay import may_have_had, replayed, table_of
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.runs.storage.user_key import decrypted, encrypted
from fedminimax.utils.outputs import head

STORED_AS = {"inputs": torch.int64, "labels": torch.int64, "roles": torch.int8}


class History(NamedTuple):
    """The rows that went into a model."""

    # Those of its own run, and of the runs that this one started from.
    runs: list[SeenRows]
    gaps: list[Gap]
    # Whether the model may have learnt from the data at hand, though nothing tells from which rows.
    is_in_doubt: bool = False


def record_rows(folder: RunFolder, dataset: Dataset) -> None:
    """Rows at other sites and rows that are loaded on demand are not at hand, so they get no record."""
    if dataset.train.is_remote or dataset.train.is_lazy:
        return
    rows = SeenRows.of(dataset)
    tensors = {name: torch.from_numpy(getattr(rows, name)).to(dtype) for name, dtype in STORED_AS.items()}
    tensors |= {"sketches": torch.from_numpy(rows.sketches), **_packed_groups(rows)}
    metadata = {"fedminimax": json.dumps({"format": migrations.ROW_RECORD.number})}
    # Where the user can keep no key, the run has no record, and its data is split again when that is needed.
    with suppress(OSError):
        sealed = torch.frombuffer(bytearray(encrypted(safetensors.torch.save(tensors))), dtype=torch.uint8)
        keep_apart(folder, ROW_RECORD, safetensors.torch.save({"sealed": sealed}, metadata))


def with_earlier_rows(spec: DataSpec) -> DataSpec:
    """Add the rows that went into --init, so that the source can keep them out of its test rows."""
    history = history_of(spec.init, spec.dataset)
    if history.is_in_doubt and spec.keep_split:
        raise InputError(
            f"{Path(spec.init).parent} has no record of its rows that can be read here, and {Path(spec.dataset).name} "
            "is not as it was then, so the test rows may have been trained on. Give the data as it was. If none of "
            "these rows was there, or flattering test figures do no harm, give --keep-split false."
        )
    return replace(spec, earlier=history.runs, gaps=history.gaps)


def history_of(model: str, dataset: str) -> History:
    """`model` is a model file, or whatever else --init takes. `dataset` names the data that it is about to meet."""
    lineage = lineage_of(model)
    records, is_in_doubt = list(map(_recorded, lineage)), False
    if lineage and not records[0]:
        is_its_data = may_have_had(lineage[0].parent, dataset)
        records[0] = _split_again(lineage[0], dataset, is_its_data)
        is_in_doubt = is_its_data and not records[0]
    return History([rows for rows in records if rows], _gaps(model, lineage, records), is_in_doubt)


def _split_again(model: Path, dataset: str, is_its_data: bool) -> SeenRows | None:
    # A run from another user or machine has a record that cannot be read, and may have had this data at another path.
    rows = replayed(model, dataset) if is_its_data or _record_of(model) else None
    if rows or is_its_data:
        return rows
    table = table_of(model.parent)
    return replayed(model, table) if table else None


def _gaps(model: str, lineage: Sequence[Path], records: Sequence[SeenRows | None]) -> list[Gap]:
    """A later run's record closes no gap, unless that run has kept its split apart from the missing rows."""
    gaps, start, known = [], model, None
    for path, record in zip(lineage, records, strict=True):
        settings = stored_settings(path.parent)
        if settings.get("dataset") in AT_SITES:
            gaps.append(Gap("the rows of a study's sites, and a site's folder knows only its own", record))
        elif not record:
            gaps.append(Gap(f"the rows of {path.parent.name}, of which no record can be read here", known))
        start, known = settings.get("init", ""), None if facts_of(path).get("may_flatter") else record
    if not start or is_hub_name(start):
        return gaps
    if not Path(start).exists():
        gaps.append(Gap(f"the rows behind {start}, which is not there any more", known))
    elif facts_of(Path(start)):  # Weights from elsewhere have no facts, and are taken to be of other rows.
        gaps.append(Gap(f"the rows behind {Path(start).name}, which lies without its run's folder", known))
    return gaps


def lineage_of(model: str) -> list[Path]:
    """The model, the one that its run started from, and so on for as long as their folders are there."""
    found: list[Path] = []
    while model and not is_hub_name(model):
        if (path := Path(model)) in found or not (path.exists() and holds_a_run(path.parent)):
            break
        found.append(path)
        model = stored_settings(path.parent).get("init", "")
    return found


def _record_of(model: Path) -> Path | None:
    """A private run's exact model lies in the private folder itself."""
    return next(filter(head, (model.parent / PRIVATE / ROW_RECORD, model.parent / ROW_RECORD)), None)


def _recorded(model: Path) -> SeenRows | None:
    if not (path := _record_of(model)):
        return None
    content = decrypted(read_model_file(path, migrations.ROW_RECORD)[0]["sealed"].numpy().tobytes())
    if content is None:
        return None
    tensors, facts = safetensors.torch.load(content), facts_of(model)
    inputs, labels, roles = (tensors[name].long().numpy() for name in STORED_AS)
    rows = SeenRows(inputs, labels, roles, tuple(facts["input_shape"]), facts["encoding"])
    if "sketches" in tensors:
        rows = replace(rows, sketches=tensors["sketches"].numpy())
    return _with_groups(rows, tensors) if "groups" in tensors else rows


def _packed_groups(rows: SeenRows) -> dict[str, Tensor]:
    if not rows.groups:
        return {}
    names, traits, clients = rows.groups
    facts = {"column": rows.group_column, "parted": rows.parts_groups, "traits": traits.shape[1]}
    return {
        "groups": torch.from_numpy(names),
        "traits": torch.from_numpy(np.packbits(traits)),
        "clients": torch.from_numpy(clients).int(),
        "group_facts": torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8),
    }


def _with_groups(rows: SeenRows, tensors: dict[str, Tensor]) -> SeenRows:
    facts, names = json.loads(tensors["group_facts"].numpy().tobytes()), tensors["groups"].numpy()
    bits = np.unpackbits(tensors["traits"].numpy(), count=len(names) * facts["traits"])
    groups = Groups(names, bits.reshape(len(names), facts["traits"]).astype(bool), tensors["clients"].long().numpy())
    return replace(rows, groups=groups, group_column=facts["column"], parts_groups=facts["parted"])
