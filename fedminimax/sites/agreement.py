"""What a coordinator and its sites have agreed on: its file, and the schema that follows from it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from google.protobuf import json_format

from fedminimax.config import migrations
from fedminimax.data.dataset import Dataset, Indices
from fedminimax.data.pooling import MARKS
from fedminimax.data.schema import Layout, Schema, SitePartition
from fedminimax.data.sources import can
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular import encoding, missing
from fedminimax.data.tabular.description import describe_rows
from fedminimax.data.tabular.encoding import FIELDS, Encoding, Scaling
from fedminimax.data.tabular.libsvm import libsvm_encoding
from fedminimax.data.tabular.training import table_encoding, with_description
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.training.build import Components
from fedminimax.utils.digest import digest
from fedminimax.utils.text import counted

FILE = "agreement.json"
PARTS = ("train", "validation", "test")
# Over all sites.
MOST_ROWS = 50_000_000
MOST_VALUES_IN_A_ROW = 1 << 24


def as_json(agreement: pb.Agreement) -> bytes:
    return json_format.MessageToJson(agreement, preserving_proto_field_name=True, sort_keys=True).encode() + b"\n"


def read_agreement(folder: Path) -> pb.Agreement | None:
    if not (path := folder / FILE).exists():
        return None
    try:
        agreement = json_format.Parse(path.read_bytes(), pb.Agreement(), ignore_unknown_fields=True)
    except (OSError, ValueError, json_format.ParseError):
        raise InputError(f"{path} is damaged. Restore it, or choose another --out.") from None
    migrations.AGREEMENT.check(agreement.format, path)
    return agreement


def schema_of(agreement: pb.Agreement, spec: DataSpec) -> Schema:
    layout, plan, rule = agreement.survey.layout, agreement.plan, _encoding(agreement, spec)
    shape, classes = tuple(plan.shape or layout.shape), tuple(label.name for label in plan.classes)
    if plan.features:
        assert rule is not None
        is_table = agreement.kind == "table"
        widths = map(encoding.width, rule["columns"]) if is_table else (x.width for x in encoding.scalings_of(rule))
        shape = (sum(widths),)
    multilabel = {name: [MARKS[each[place]] for each in classes] for place, name in enumerate(plan.labels)}
    return Schema(
        shape,
        layout.is_pixels or bool(plan.image),
        classes,
        counts_of(plan.classes),
        rule,
        multilabel or None,
        tuple(plan.mean_shares),
        dict(sorted(plan.subgroups.items())),
    )


def counts_of(labels: Sequence[pb.Label]) -> Indices:
    """[roles, labels]"""
    return np.array([[getattr(label, part) for label in labels] for part in PARTS], np.int64)


def as_labels(names: Iterable[str], counts: Indices) -> list[pb.Label]:
    rows = zip(names, *counts.tolist(), strict=True)
    return [
        pb.Label(name=name, train=train, validation=validation, test=test) for name, train, validation, test in rows
    ]


def layout_of(layout: pb.Layout) -> Layout:
    return Layout(list(layout.names), layout.has_header, tuple(layout.shape), layout.is_pixels)


def dataset_of(agreement: pb.Agreement, spec: DataSpec) -> Dataset:
    """What the coordinator builds its task on."""
    dataset = schema_of(agreement, spec).without_rows()
    if agreement.kind != "table":
        return dataset
    rows = describe_rows(counted(len(agreement.founders), "site"), dataset, 0, 0)
    return with_description(dataset, rows, dict(sorted(agreement.dropped.items())), spec.columns.positive)


def partition_of(agreement: pb.Agreement) -> SitePartition:
    """A site that was not there at the start has told no counts, and is taken to have the mean size."""
    sites = list(agreement.plan.sites)
    told = np.zeros((len(sites), len(agreement.plan.classes)), np.int64)
    for name, summary in agreement.founders.items():
        told[sites.index(name)] = [label.train for label in summary.labels]
    sizes = np.where(told.any(1), told.sum(1), told.sum() // len(agreement.founders))
    return SitePartition(np.arange(0), np.zeros_like(sizes), sizes, np.array(sites), told=told)


def model_digest(components: Components) -> str:
    """Of the model's layout, and of the weights that do not train and so never travel."""
    frozen = components.engine.game.frozen().values()
    return digest(components.identity()["model"], *(weight.double() for weight in frozen))


def _encoding(agreement: pb.Agreement, spec: DataSpec) -> Encoding | None:
    if agreement.kind == "can":
        return {"kind": "can", "format": can.FORMAT, "window": spec.window}
    layout, plan = layout_of(agreement.survey.layout), agreement.plan
    columns = [_column(feature, spec.summary.scaling) for feature in plan.features]
    if agreement.kind != "table":
        return libsvm_encoding(columns, spec.summary.scaling, spec.standardise) if columns else None
    # Sites may write their files in different ways, so only what a flag has settled is remembered.
    ways = {name: getattr(spec.reading, name) for name in ("decimal", "date_order", "text_encoding", "sheet")}
    reading: Encoding = {name: "" if way == "auto" else way for name, way in ways.items()}
    reading |= missing.stored(missing.by_column(spec.reading, layout.names)) | {"delimiter": ""}
    return table_encoding(layout, plan.label, plan.image, reading, columns, spec)


def _column(feature: pb.Feature, scaling: str) -> Encoding:
    column = {"name": feature.name, "kind": feature.kind, "flag_missing": feature.flag_missing}
    if feature.kind == "category":
        return column | {"values": list(feature.values)}
    if scaling == "robust":
        column |= Scaling(**{name: getattr(feature, name) for name in FIELDS}).stored()
    else:
        column |= {"mean": feature.mean, "scale": feature.scale}
    return column | {"words_are_missing": feature.words_are_missing}
