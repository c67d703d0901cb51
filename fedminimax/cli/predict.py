"""`fedminimax predict`."""

from pathlib import Path

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.config.settings import NEW_ROW_SETTINGS
from fedminimax.utils.text import counted

DESCRIPTION = """\
Score new rows with a trained classifier. The output has a row for each row of FILE, in order:
its own columns, then `score` and, where the run allows, `probability` and `prediction`.
With several labels, each has its own: `score_LABEL` and so on."""


def run(words: list[str]) -> None:
    flags = Parser("predict RUN FILE [--out scores.csv]", DESCRIPTION)
    flags.add_argument("run", metavar="RUN", help="the run's folder, or a model file in it")
    flags.add_argument("file", metavar="FILE", help="a table, a LIBSVM file, a CAN log, an .npz or a folder of images")
    flags.add_argument("--out", default="scores.csv", metavar="PATH", help="the CSV file to write [scores.csv]")
    flags.add_settings([*NEW_ROW_SETTINGS, "device"])
    parsed = flags.parse(words)
    run, file = (Path(values.path(parsed.pop(name))) for name in ("run", "file"))
    out = Path(read_flag("out", values.path, parsed.pop("out")))
    config = config_from(parsed)

    from fedminimax.distributed.devices import local_device
    from fedminimax.inference.predicting import meaning, predictions
    from fedminimax.inference.writing import check_predictions, check_target, training_data, write_csv
    from fedminimax.runs.logging.progress import warn
    from fedminimax.runs.storage.saved import open_model

    model = open_model(run, local_device(config.device))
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
