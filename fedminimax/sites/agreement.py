"""What a coordinator and its sites have agreed on: its file, and the settings and encoding that follow from it."""

import math
from pathlib import Path

from google.protobuf import json_format

from fedminimax.config import Config
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.settings import adapted
from fedminimax.data.labels import affirmative
from fedminimax.data.sources import can
from fedminimax.data.tabular import encoding, missing
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.data.tabular.scaling import FIELDS, Scaling
from fedminimax.data.tabular.table import Reading
from fedminimax.errors import InputError, check_format
from fedminimax.sites import protocol_pb2 as pb

FORMAT = 1
FILE = "agreement.json"
PARTS = ("train", "validation", "test")
# Over all sites. Each end holds a label for every row.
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
    check_format(path, agreement.format, FORMAT)
    return agreement


def encoding_of(agreement: pb.Agreement, config: Config) -> Encoding | None:
    if agreement.kind == "can":
        return {"kind": "can", "format": can.FORMAT, "window": config.window}
    if agreement.kind != "table":
        return None
    layout, plan = agreement.survey.layout, agreement.plan
    # Sites may write their files in different ways, so only what a flag has settled is remembered.
    reading: Encoding = {name: getattr(config, name) for name in ("decimal", "date_order", "text_encoding", "sheet")}
    reading = {name: "" if way == "auto" else way for name, way in reading.items()}
    table = {"kind": "table", "format": encoding.FORMATS[config.scaling], "names": list(layout.names)}
    table |= {"header": layout.has_header, "label": plan.label}
    reading |= missing.stored(missing.by_column(Reading.of(config), layout.names))
    table |= {"reading": reading | {"delimiter": ""}}
    table |= {"noisy": True} if covers_statistics(config) else {}
    return table | {"columns": [_column(feature, config.scaling) for feature in plan.features]}


def settings_of(agreement: pb.Agreement, config: Config) -> Config:
    """`config`, adapted to these sites."""
    count = len(agreement.plan.sites)
    cohort = {"clients": count, "clients_per_round": min(config.clients_per_round, count)}
    config = adapted(config, dataset=f"{agreement.kind}-at-sites", partition="natural", **cohort)
    return config if config.positive else adapted(config, positive=_positive_as_begun(agreement, config))


def _positive_as_begun(agreement: pb.Agreement, config: Config) -> tuple[str, ...]:
    """A study that has no --scaling began when the rarer label was positive, even of no and yes."""
    classes, has_sides = agreement.plan.classes, config.task == "auc" or agreement.kind == "table"
    if "scaling" in agreement.study.settings or not has_sides or not affirmative([each.name for each in classes]):
        return ()
    return (min(reversed(classes), key=lambda each: each.train or math.inf).name,)


def _column(feature: pb.Feature, scaling: str) -> Encoding:
    column = {"name": feature.name, "kind": feature.kind, "flag_missing": feature.flag_missing}
    if feature.kind == "category":
        return column | {"values": list(feature.values)}
    if scaling == "robust":
        column |= Scaling(**{name: getattr(feature, name) for name in FIELDS}).stored()
    else:
        column |= {"mean": feature.mean, "scale": feature.scale}
    return column | {"words_are_missing": feature.words_are_missing}
