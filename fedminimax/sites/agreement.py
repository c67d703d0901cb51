"""What a coordinator and its sites have agreed on: its file, and the schema that follows from it."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format

from fedminimax.config import migrations
from fedminimax.data.dataset import Dataset, Indices, Moments
from fedminimax.data.schema import Layout, Schema, SitePartition, Survey
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries.classes import MARKS
from fedminimax.data.summaries.columns import as_stored
from fedminimax.data.summaries.inputs import scales_of
from fedminimax.data.summaries.pooling import Pooling, pooling_for
from fedminimax.data.summaries.targets import MOST_TARGETS
from fedminimax.errors import InputError
from fedminimax.runs.storage.older_studies import settings_as_begun
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.wire import MOST_DIMENSIONS, MalformedError
from fedminimax.training.build import Components
from fedminimax.utils.digest import digest
from fedminimax.utils.text import counted

FILE = "agreement.json"
PARTS = ("train", "validation", "test")
WITHOUT_START_FORMAT = 2
# Over all sites.
MOST_ROWS = 50_000_000
MOST_VALUES_IN_A_ROW = 1 << 24


def as_json(agreement: pb.Agreement) -> bytes:
    return json_format.MessageToJson(agreement, preserving_proto_field_name=True, sort_keys=True).encode() + b"\n"


def format_for(study: pb.Study) -> int:
    """Return the lowest format that holds the study, so that as many releases as possible can read it."""
    return migrations.AGREEMENT.number if study.HasField("start") else WITHOUT_START_FORMAT


def digest_of(study: pb.Study, survey: pb.Survey, plan: pb.Plan | None = None) -> str:
    """Return a digest of what all the members of a masked sum must have been told alike."""
    return digest(as_json(pb.Agreement(study=study, survey=survey, plan=plan)).decode())


def read_agreement(folder: Path) -> pb.Agreement | None:
    if not (path := folder / FILE).exists():
        return None
    try:
        agreement = json_format.Parse(path.read_bytes(), pb.Agreement(), ignore_unknown_fields=True)
    except (OSError, ValueError, json_format.ParseError):
        raise InputError(f"{path} is damaged. Restore it, or choose another --out.") from None
    migrations.AGREEMENT.check(agreement.format, path)
    if agreement.study.HasField("validation"):
        return agreement
    rows = {label.name: label.train for label in agreement.plan.classes}
    agreement.study.settings.update(settings_as_begun(agreement.study.settings, agreement.kind, rows))
    return agreement


def schema_of(agreement: pb.Agreement, spec: DataSpec) -> Schema:
    pooling, plan = pooling_of(agreement, spec), agreement.plan
    features = list(map(_fields_of, plan.features))
    columns = [] if spec.fits_scale else [as_stored(feature, spec.summary.scaling) for feature in features]
    layout, (rule, shape) = pooling.survey.layout, pooling.encoding(columns, plan.label, plan.image)
    classes = tuple(label.name for label in plan.classes)
    multilabel = {name: [MARKS[each[place]] for each in classes] for place, name in enumerate(plan.labels)}
    return Schema(
        tuple(plan.shape) or shape,
        layout.is_pixels or bool(plan.image),
        classes,
        counts_of(plan.classes),
        rule,
        multilabel or None,
        tuple(plan.mean_shares),
        dict(sorted(plan.subgroups.items())),
        [Moments(target.mean, target.deviation) for target in plan.targets],
        layout.target_shape,
        scales_of(features) if spec.fits_scale else (),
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
    return Layout(
        tuple(layout.names), layout.has_header, tuple(layout.shape), layout.is_pixels, tuple(layout.target_shape)
    )


def checked_layout_in(told: pb.Layout, kind: str) -> Layout:
    layout = layout_of(told)
    limits = ((layout.shape, MOST_VALUES_IN_A_ROW), (layout.target_shape, MOST_TARGETS))
    is_small = all(len(shape) < MOST_DIMENSIONS and 0 < math.prod(shape) <= most for shape, most in limits)
    if not (is_small and pooling_for(kind).can_have(layout)):
        raise MalformedError("a layout that no data has")
    return layout


def survey_of(survey: pb.Survey) -> Survey:
    return Survey(layout_of(survey.layout), tuple(survey.elsewhere))


def pooling_of(agreement: pb.Agreement, spec: DataSpec) -> Pooling:
    """Return the way in which this study's sites agree. The agreement need not have its plan yet."""
    return pooling_for(agreement.kind)(spec, survey_of(agreement.survey))


def dataset_of(agreement: pb.Agreement, spec: DataSpec) -> Dataset:
    """Return what the coordinator builds its task on."""
    source, dropped = counted(len(agreement.founders), "site"), dict(sorted(agreement.dropped.items()))
    return pooling_of(agreement, spec).with_description(schema_of(agreement, spec).without_rows(), source, dropped)


def partition_of(agreement: pb.Agreement) -> SitePartition:
    """A site that was not there at the start has told no counts, and is taken to have the mean size."""
    sites = list(agreement.plan.sites)
    told, sizes = np.zeros((len(sites), len(agreement.plan.classes)), np.int64), np.zeros(len(sites), np.int64)
    for name, summary in agreement.founders.items():
        counts = [label.train for label in summary.labels]
        sizes[sites.index(name)] = sum(counts)
        if not agreement.plan.HasField("pooled"):  # Under masks, a site tells its size and not its labels.
            told[sites.index(name)] = counts
    sizes = np.where(sizes, sizes, sizes.sum() // len(agreement.founders))
    return SitePartition(np.arange(0), np.zeros_like(sizes), sizes, np.array(sites), told=told)


def model_digest(components: Components) -> str:
    """Of the model's layout, and of the weights that do not train and so never travel."""
    frozen = components.engine.game.frozen().values()
    return digest(components.identity()["model"], *(weight.double() for weight in frozen))


def _fields_of(feature: pb.Feature) -> dict[str, Any]:
    return {field.name: getattr(feature, field.name) for field in feature.DESCRIPTOR.fields}
