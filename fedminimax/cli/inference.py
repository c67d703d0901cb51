"""The commands that use a trained model: `predict`, `evaluate`, `card`, `export`, `sample` and `score`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedminimax.cli.flags import Parser, config_from, path
from fedminimax.config import Config, values
from fedminimax.config.settings import NEW_ROW_SETTINGS
from fedminimax.errors import InputError
from fedminimax.utils.files import result_file
from fedminimax.utils.meter import warn
from fedminimax.utils.outputs import check_apart, check_replaceable, head
from fedminimax.utils.text import counted

if TYPE_CHECKING:
    import torch

    from fedminimax.runs.storage.saved import SavedModel

PREDICT = """\
Score new rows with a trained model. The output has a row for each row of FILE, in order:
its own columns, then `score` and, where the run allows, `probability` and `prediction`.
With several labels, each has its own: `score_LABEL` and so on. A regression gives `estimate`."""
EVALUATE = """\
Judge a trained model on labelled rows, overall and by subgroup or period: AUC, sensitivity and PPV,
the accuracy of several classes, or a regression's errors. Each has an interval that resamples
--group-column, and there is a calibration plot. --label, --positive, --group-column,
--time-column and --image-column are the run's unless you give them."""
CARD = "Write one HTML page about a finished model, to hand to a reviewer. It needs no other file."
EXPORT = "Write a trained classifier or generator, with its preprocessing, as one ONNX file."
SAMPLE = """\
Draw synthetic rows, points, signals or images from a finished run of --task gan. A conditional
GAN goes through its classes in turn."""
SCORE = """\
FID, Inception Score, KID, precision and recall of the images A against the reference B.

Each is a GAN's run folder, a folder of images, an .npz file or a dataset's name. A name
stands for its training images; add :train or :test to any dataset to choose a part."""
RUN = "the run's folder, or a model file in it"
CLIENT = "use this client's own model, after --personal or --fine-tune-steps"
COLUMN_SETTINGS = ("label", "positive", "group_column", "time_column", "time_format")
SCORE_SETTINGS = (
    "feature_network",
    "inception_weights",
    "score_samples",
    "data_dir",
    "cache_dir",
    "image_size",
    "pixel_range",
    "whole_files",
    "device",
)


def predict(words: list[str]) -> None:
    flags = Parser("predict RUN FILE [--out scores.csv]", PREDICT)
    flags.add("run", "RUN", RUN, path)
    flags.add("file", "FILE", "a table, a LIBSVM file, a CAN log, an .npz or a folder of images", path)
    flags.add("--client", "NAME", CLIENT)
    flags.add("--reasons", "N", "add the N columns that most moved each row's score", values.whole(1, 100))
    flags.add("--out", "PATH", "the CSV file to write", path, "scores.csv")
    flags.add_settings([*NEW_ROW_SETTINGS, "device"])
    own, given = flags.read(words)
    config, out = config_from(given), own.out

    from fedminimax.distributed.devices import local_device
    from fedminimax.inference.predicting import meaning, predictions
    from fedminimax.inference.writing import check_predictions, check_target, training_data, write_csv

    model = _opened(own.run, local_device(config.device), own.client)
    check_target(out, ".csv", [own.file, *training_data(model)])
    check_predictions(out)
    reading = _reading(config)
    table, warnings = predictions(model, own.file, reading, own.reasons or 0)
    check_predictions(out, table.columns)
    for warning in warnings:
        warn(warning)
    if said := meaning(model):
        print(said)
    write_csv(table, out)
    print(f"Wrote {counted(len(table), 'row')} to {out}")


def evaluate(words: list[str]) -> None:
    flags = Parser("evaluate RUN DATA [--by COLUMN] [--against RUN] [--out DIR]", EVALUATE)
    flags.add("run", "RUN", RUN, path)
    flags.add("data", "DATA", "a table, a LIBSVM file, an .npz or a folder of images by class", path)
    flags.add("--by", "COLUMN", "the columns of the subgroups, as in site,sex,age:40:60", default="")
    flags.add("--client", "NAME", CLIENT)
    flags.add("--against", "RUN", "another run, for the paired difference in the main figure", path)
    flags.add("--rows", "WHICH", "all, or COLUMN=VALUE [the test rows if marked, and none trained on]")
    flags.add("--specificity", "SHARE", "at which to give the sensitivity", values.share, 0.9)
    flags.add("--resamples", "N", "of the bootstrap", values.whole(100, 100_000), 2000)
    flags.add("--out", "DIR", "for the figures and the plot", path, "evaluation")
    flags.add_settings([*COLUMN_SETTINGS, *NEW_ROW_SETTINGS, "seed", "device"])
    own, given = flags.read(words)
    config, data, out = config_from(given), own.data, own.out

    from fedminimax.data.specs import ColumnSpec
    from fedminimax.distributed.devices import local_device
    from fedminimax.inference import evaluating
    from fedminimax.inference.labelled import Question
    from fedminimax.inference.writing import training_data

    device = local_device(config.device)
    model = _opened(own.run, device, own.client)
    other = _opened(own.against, device) if own.against else None
    outputs = evaluating.checked_folder(out, [data, *training_data(model)])
    asked = {"by": own.by, "rows": own.rows or "auto", "specificity": own.specificity, "resamples": own.resamples}
    positive = config.positive if "positive" in config.given else ()  # Not that of the default dataset.
    columns = ColumnSpec.of(config, positive=positive)
    question = Question.of(config, **asked, against=other, columns=columns, flags=_reading(config))
    evaluation = evaluating.evaluate(model, data, question)
    for warning in evaluation["warnings"]:
        warn(warning)
    print(evaluating.describe(evaluation))
    written = evaluating.write(evaluation, outputs)
    print(f"Wrote {', '.join(written)} to {out}")


def card(words: list[str]) -> None:
    flags = Parser("card RUN [--evaluation DIR] [--out card.html]", CARD)
    flags.add("run", "RUN", "the run's folder", path)
    flags.add("--evaluation", "DIR", "what `evaluate` wrote, for subgroups and the columns that matter", path)
    flags.add("--out", "PATH", "the file to write", path, "card.html")
    own, _ = flags.read(words)

    from fedminimax.inference.card import OPENING, page
    from fedminimax.inference.writing import check_target

    check_target(own.out, ".html")
    check_replaceable(own.out, "card", lambda path: head(path, len(OPENING)) == OPENING.encode())
    content = page(own.run, own.evaluation)
    with result_file(own.out) as file:
        file.write(content.encode())
    print(f"Wrote {own.out}")


def export(words: list[str]) -> None:
    flags = Parser("export RUN [--out model.onnx]", EXPORT)
    flags.add("run", "RUN", RUN, path)
    flags.add("--client", "NAME", CLIENT)
    flags.add("--out", "PATH", "the file to write", path, "model.onnx")
    own, _ = flags.read(words)

    from fedminimax.distributed.devices import CPU
    from fedminimax.inference.onnx import exporting

    exported = exporting.export(_opened(own.run, CPU, own.client), own.out)
    for warning in exported.warnings:
        warn(warning)
    print(f"Wrote {own.out} ({own.out.stat().st_size / 1000:,.0f} kB)")
    for title, signatures in (("inputs", exported.inputs), ("outputs", exported.outputs)):
        print(title, *signatures, sep="\n  ")
    print(f"On made-up inputs, onnxruntime is within {exported.gap:.1g} of PyTorch.")


def sample(words: list[str]) -> None:
    flags = Parser("sample RUN [--count N] [--out PATH] [--hold COLUMN=VALUE]", SAMPLE)
    flags.add("run", "RUN", RUN, Path)
    flags.add("--count", "N", "how many", values.whole(1, 1_000_000), 100)
    where = "rows: .csv or .parquet; arrays: .npz; images: a .png grid, .npz or a folder"
    flags.add("--out", "PATH", f"{where} [samples.csv, .npz or .png]", path)
    flags.add("--hold", "COLUMN=VALUE", "only rows with this cell; may be repeated", list, action="append")
    flags.add_settings(["seed", "device", "cache_dir"])
    own, given = flags.read(words)
    config = config_from(given)

    from fedminimax.distributed.devices import local_device
    from fedminimax.inference.samples import write_samples
    from fedminimax.inference.synthetic import NO_COLUMNS, write_rows
    from fedminimax.inference.writing import training_data
    from fedminimax.models.row_sampler import RowSampler
    from fedminimax.models.sampler import ArraySampler
    from fedminimax.runs.storage.saved import open_model

    model = open_model(own.run, local_device(config.device))
    sampler = model.generator()
    noun, suffix = {RowSampler: ("row", "csv"), ArraySampler: ("sample", "npz")}.get(type(sampler), ("image", "png"))
    out = own.out or path(f"samples.{suffix}")
    check_apart(out, training_data(model))
    if isinstance(sampler, RowSampler):
        write_rows(sampler, own.count, config.seed, own.hold or [], out, Path(config.cache_dir))
    elif own.hold:
        raise InputError(NO_COLUMNS)
    else:
        write_samples(sampler, own.count, config.seed, out)
    if model.warning:
        warn(model.warning)
    print(f"Wrote {counted(own.count, noun)} to {out}")


def score(words: list[str]) -> None:
    flags = Parser("score A B [FLAGS]", SCORE)
    flags.add("scored", "A", "the images to score")
    flags.add("reference", "B", "the images to compare them with")
    flags.add_switch("--json", "print one JSON object")
    flags.add_settings(SCORE_SETTINGS)
    own, given = flags.read(words)
    config = config_from(given)

    from fedminimax.data.specs import DataSpec
    from fedminimax.distributed.connect import connect
    from fedminimax.inference.image_comparison import ComparisonSpec, compare, lent_settings, open_source

    communicator = connect(config.device)
    with communicator.failing_together():
        sources = [open_source(word, communicator.device) for word in (own.scored, own.reference)]
        config = Config(**lent_settings(sources) | {name: getattr(config, name) for name in config.given})
    spec = ComparisonSpec.of(config)
    scores = compare(sources, spec, lambda name: DataSpec.of(config.replace(dataset=name)), communicator)
    if not communicator.is_leader:
        return
    if own.json:
        print(json.dumps({**scores.metrics, "class_shares": scores.class_shares, "scored_with": scores.method}))
        return
    for name, value in scores.metrics.items():
        print(f"{name:<16} {value:.5g}")
    if scores.class_shares:
        print(f"{'class shares':<16}", "  ".join(f"{name}: {a:.0%}" for name, (a, _) in scores.class_shares.items()))
    print(f"Scored with: {scores.method}")


def _opened(run: Path, device: "torch.device", client: str | None = None) -> "SavedModel":
    from fedminimax.runs.storage.saved import open_model

    model = open_model(run, device, client)
    if model.client != client:
        print(f"Using the own model of the site {model.client}. For the shared one, give {model.path}.")
    elif model.has_own_threshold:
        print(f"Using this site's own calibration and threshold. For the study's, give {model.path}.")
    return model


def _reading(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in NEW_ROW_SETTINGS if name in config.given}
