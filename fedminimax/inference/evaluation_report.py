"""An evaluation as text, as files and as a calibration plot."""

import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure

from fedminimax.errors import InputError
from fedminimax.inference.evaluating import ALL
from fedminimax.inference.writing import as_csv
from fedminimax.runs.logging.summary import shown, table
from fedminimax.utils import png
from fedminimax.utils.outputs import Outputs, check_apart, head

FILES = ("evaluation.csv", "evaluation.json", "calibration.png")
MOST_PANELS, PANELS_A_ROW = 20, 4

Evaluation = Mapping[str, Any]


def checked_folder(folder: Path, data: Sequence[object]) -> Outputs:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, and evaluate writes {', '.join(FILES)} into a folder. Name one.")
    for name in FILES:
        check_apart(folder / name, data)
    outputs = Outputs(folder, "evaluate", _unrecorded)
    outputs.check(*FILES)
    return outputs


def describe(evaluation: Evaluation) -> str:
    figures, group = evaluation["figures"], evaluation["group_column"]
    several = len({record["label"] for record in figures}) > 1
    columns = {
        "auc": "AUC",
        "sensitivity_at_specificity": f"sensitivity at {100 * evaluation['specificity']:g}% specificity",
    }
    columns |= {"ppv": "PPV"} if "ppv" in {key for record in figures for key in record} else {}
    columns |= {"other_auc": "other's AUC", "auc_difference": "difference"} if evaluation["against"] else {}
    plain = ["rows", "groups", "positives"] if group else ["rows", "positives"]
    plain = ["label", *plain] if several else plain
    rows = [
        [
            ALL if record["by"] == ALL else f"{record['by']} = {record['subgroup']}",
            *(record.get(key, "") for key in plain),
            *(_cell(record, key) for key in columns),
        ]
        for record in figures
    ]
    unit = f"the groups of {shown(group)}" if group else "the rows"
    lines = [
        f"Rows of {Path(evaluation['data']).name}: {evaluation['rows']}."
        + ("" if several else f" Positive: {shown(figures[0]['label'])}."),
        table(["subgroup", *plain, *columns.values()], rows),
        f"In brackets: 95% intervals from {evaluation['resamples']:,} resamples of {unit}.",
        "PPV is at the run's threshold."
        if "ppv" in columns
        else "No PPV: the run had too few validation rows to choose a threshold.",
    ]
    if evaluation["against"]:
        lines.append(f"The difference is this run's AUC minus that of {Path(evaluation['against']).parent}, paired.")
    return "\n".join(lines)


def write(evaluation: Evaluation, outputs: Outputs) -> None:
    as_csv(pl.DataFrame(evaluation["figures"], infer_schema_length=None), figures := io.BytesIO())
    whole, picture = json.dumps(evaluation, indent=2).encode() + b"\n", calibration_picture(evaluation["calibration"])
    try:
        for name, content in zip(FILES, (figures.getvalue(), whole, picture), strict=True):
            outputs.write(name, content)
    except OSError as error:
        raise InputError(f"cannot write to {outputs.folder}: {error.strerror}. Choose another --out.") from None


def calibration_picture(curves: Evaluation) -> bytes:
    names = list(curves)[:MOST_PANELS]
    across, down = min(len(names), PANELS_A_ROW), math.ceil(len(names) / PANELS_A_ROW)
    figure = Figure(figsize=(4 * across, 4 * down), layout="constrained")
    for place, name in enumerate(names, 1):
        bins, axes = curves[name]["bins"], figure.add_subplot(down, across, place)
        predicted, observed = ([each[key] for each in bins] for key in ("probability", "positive_share"))
        # A rare finding would fill only a corner.
        top = min(1, 1.15 * max(0.01, *predicted, *observed, 0))
        axes.plot([0, 1], [0, 1], color="0.7", linestyle="--", label="perfect")
        axes.plot(
            predicted,
            observed,
            marker="o",
            clip_on=False,
            label=f"{sum(each['rows'] for each in bins):,} rows in {len(bins)} bins",
        )
        given = "predicted probability" if curves[name]["has_probability"] else "sigmoid of the score (not calibrated)"
        axes.set(xlim=(0, top), ylim=(0, top), xlabel=given, ylabel="observed positive share")
        axes.set_title(f"positive: {shown(name)[:36]}", parse_math=False)
        axes.legend(loc="upper left")
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()


def _unrecorded(folder: Path) -> Iterator[str]:
    if re.match(rb'\{\n  "format": 1,\n  "model": .*\n  "against": ', head(folder / "evaluation.json", 8192)):
        yield "evaluation.json"
        if head(folder / "evaluation.csv").startswith(b"by,subgroup,"):
            yield "evaluation.csv"
        if png.is_chart(folder / "calibration.png"):
            yield "calibration.png"


def _cell(record: Mapping[str, Any], key: str) -> str:
    if key not in record:
        return ""
    low, high = record[f"{key}_low"], record[f"{key}_high"]
    return shown(record[key]) + (f" ({low:.3f} to {high:.3f})" if low is not None and key != "other_auc" else "")
