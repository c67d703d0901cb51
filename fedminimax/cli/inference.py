"""The commands that use a trained model: `predict`, `evaluate`, `export`, `sample` and `score`."""

import json
from pathlib import Path

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.config.settings import NEW_ROW_SETTINGS
from fedminimax.utils.outputs import check_apart
from fedminimax.utils.text import counted

PREDICT = """\
Score new rows with a trained classifier. The output has a row for each row of FILE, in order:
its own columns, then `score` and, where the run allows, `probability` and `prediction`.
With several labels, each has its own: `score_LABEL` and so on."""
EVALUATE = """\
Judge a trained classifier on labelled rows, overall and by subgroup: AUC, sensitivity at a given
specificity and PPV, each with an interval that resamples --group-column, and a calibration plot.
--label, --positive, --group-column and --image-column are the run's unless you give them."""
EXPORT = "Write a trained classifier or generator, with its preprocessing, as one ONNX file."
SAMPLE = "Draw images from a finished GAN. A conditional one goes through its classes in turn."
SCORE = """\
FID, Inception Score, KID, precision and recall of the images A against the reference B.

Each is a GAN's run folder, a folder of images, an .npz file or a dataset's name. A name
stands for its training images; add :train or :test to any dataset to choose a part."""
SCORE_SETTINGS = (
    "feature_network",
    "inception_weights",
    "score_samples",
    "data_dir",
    "cache_dir",
    "image_size",
    "whole_files",
    "device",
)


def predict(words: list[str]) -> None:
    flags = Parser("predict RUN FILE [--out scores.csv]", PREDICT)
    flags.add_argument("run", metavar="RUN", help="the run's folder, or a model file in it")
    flags.add_argument("file", metavar="FILE", help="a table, a LIBSVM file, a CAN log, an .npz or a folder of images")
    flags.add_argument("--out", default="scores.csv", metavar="PATH", help="the CSV file to write [scores.csv]")
    flags.add_settings([*NEW_ROW_SETTINGS, "device"])
    parsed = flags.parse(words)
    predict, file = (Path(values.path(parsed.pop(name))) for name in ("run", "file"))
    out = Path(read_flag("out", values.path, parsed.pop("out")))
    config = config_from(parsed)

    from fedminimax.distributed.devices import local_device
    from fedminimax.inference.predicting import meaning, predictions
    from fedminimax.inference.writing import check_predictions, check_target, training_data, write_csv
    from fedminimax.runs.logging.progress import warn
    from fedminimax.runs.storage.saved import open_model

    model = open_model(predict, local_device(config.device))
    check_target(out, ".csv", [file, *training_data(model)])
    check_predictions(out)
    reading = {name: getattr(config, name) for name in NEW_ROW_SETTINGS if name in config.given}
    table, warnings = predictions(model, file, reading)
    check_predictions(out, table.columns)
    for warning in warnings:
        warn(warning)
    if said := meaning(model):
        print(said)
    write_csv(table, out)
    print(f"Wrote {counted(len(table), 'row')} to {out}")


def evaluate(words: list[str]) -> None:
    flags = Parser("evaluate RUN DATA [--by COLUMN] [--against RUN] [--out DIR]", EVALUATE)
    flags.add_argument("run", metavar="RUN", help="the run's folder, or a model file in it")
    flags.add_argument("data", metavar="DATA", help="a table, a LIBSVM file, an .npz or a folder of images by class")
    flags.add_argument("--by", default="", metavar="COLUMN", help="the columns of the subgroups, as in site,sex")
    flags.add_argument("--against", default="", metavar="RUN", help="another run, for the paired difference in AUC")
    flags.add_argument(
        "--rows", default="auto", metavar="WHICH", help="all, or COLUMN=VALUE [the test rows, if marked]"
    )
    flags.add_argument("--specificity", default=0.9, metavar="SHARE", help="at which to give the sensitivity [0.9]")
    flags.add_argument("--resamples", default=2000, metavar="N", help="of the bootstrap [2000]")
    flags.add_argument("--out", default="evaluation", metavar="DIR", help="for the figures and the plot [evaluation]")
    flags.add_settings(["label", "positive", "group_column", *NEW_ROW_SETTINGS, "seed", "device"])
    parsed = flags.parse(words)
    evaluate, data, out = (Path(read_flag(name, values.path, parsed.pop(name))) for name in ("run", "data", "out"))
    by, rows, against = (parsed.pop(name) for name in ("by", "rows", "against"))
    specificity = read_flag("specificity", values.share, parsed.pop("specificity"))
    resamples = read_flag("resamples", values.whole(100, 100_000), parsed.pop("resamples"))
    config = config_from(parsed)

    from fedminimax.distributed.devices import local_device
    from fedminimax.inference import evaluating
    from fedminimax.inference.writing import training_data
    from fedminimax.runs.logging.progress import warn
    from fedminimax.runs.storage.saved import open_model

    device = local_device(config.device)
    model, other = open_model(evaluate, device), open_model(Path(values.path(against)), device) if against else None
    outputs = evaluating.checked_folder(out, [data, *training_data(model)])
    evaluation = evaluating.evaluate(model, data, config, evaluating.Question(by, rows, specificity, resamples, other))
    for warning in evaluation["warnings"]:
        warn(warning)
    print(evaluating.describe(evaluation))
    evaluating.write(evaluation, outputs)
    print(f"Wrote {', '.join(evaluating.FILES)} to {out}")


def export(words: list[str]) -> None:
    flags = Parser("export RUN [--out model.onnx]", EXPORT)
    flags.add_argument("run", metavar="RUN", help="the run's folder, or a model file in it")
    flags.add_argument("--out", default="model.onnx", metavar="PATH", help="the file to write [model.onnx]")
    parsed = flags.parse(words)
    export, out = Path(values.path(parsed["run"])), Path(read_flag("out", values.path, parsed["out"]))

    import torch

    from fedminimax.inference.onnx import exporting
    from fedminimax.runs.logging.progress import warn
    from fedminimax.runs.storage.saved import open_model

    exported = exporting.export(open_model(export, torch.device("cpu")), out)
    for warning in exported.warnings:
        warn(warning)
    print(f"Wrote {out} ({out.stat().st_size / 1000:,.0f} kB)")
    for title, signatures in (("inputs", exported.inputs), ("outputs", exported.outputs)):
        print(title, *signatures, sep="\n  ")
    print(f"On made-up inputs, onnxruntime is within {exported.gap:.1g} of PyTorch.")


def sample(words: list[str]) -> None:
    flags = Parser("sample RUN [--count N] [--out PATH]", SAMPLE)
    flags.add_argument("run", metavar="RUN", help="the run's folder, or a model file in it")
    flags.add_argument("--count", default=100, metavar="N", help="how many images [100]")
    flags.add_argument(
        "--out", default="samples.png", metavar="PATH", help="a .png grid, an .npz file, or a folder [samples.png]"
    )
    flags.add_settings(["seed", "device"])
    parsed = flags.parse(words)
    folder, out = Path(parsed.pop("run")), Path(read_flag("out", values.path, parsed.pop("out")))
    count = read_flag("count", values.whole(1, 1_000_000), parsed.pop("count"))
    config = config_from(parsed)

    from fedminimax.distributed.devices import local_device
    from fedminimax.inference.samples import write_samples
    from fedminimax.runs.storage.saved import open_gan

    gan = open_gan(folder, local_device(config.device))
    check_apart(out, [gan.settings.get("dataset")])
    write_samples(gan.sampler, count, config.seed, out)
    print(f"Wrote {counted(count, 'image')} to {out}")


def score(words: list[str]) -> None:
    flags = Parser("score A B [FLAGS]", SCORE)
    flags.add_argument("scored", metavar="A")
    flags.add_argument("reference", metavar="B")
    flags.add_argument("--json", action="store_true", help="print one JSON object")
    flags.add_settings(SCORE_SETTINGS)
    parsed = flags.parse(words)
    scored, reference, as_json = parsed.pop("scored"), parsed.pop("reference"), parsed.pop("json", False)
    config = config_from(parsed)

    from fedminimax.distributed.connect import connect
    from fedminimax.inference.image_comparison import compare

    communicator = connect(config.device)
    scores = compare(scored, reference, {name: getattr(config, name) for name in config.given}, communicator)
    if not communicator.is_leader:
        return
    if as_json:
        print(json.dumps({**scores.metrics, "class_shares": scores.class_shares, "scored_with": scores.method}))
        return
    for name, value in scores.metrics.items():
        print(f"{name:<16} {value:.5g}")
    if scores.class_shares:
        print(f"{'class shares':<16}", "  ".join(f"{name}: {a:.0%}" for name, (a, _) in scores.class_shares.items()))
    print(f"Scored with: {scores.method}")
