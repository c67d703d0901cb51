"""`fedminimax evaluate`."""

from pathlib import Path

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.config.settings import NEW_ROW_SETTINGS

DESCRIPTION = """\
Judge a trained classifier on labelled rows, overall and by subgroup: AUC, sensitivity at a given
specificity and PPV, each with an interval that resamples --group-column, and a calibration plot.
--label, --positive, --group-column and --image-column are the run's unless you give them."""


def run(words: list[str]) -> None:
    flags = Parser("evaluate RUN DATA [--by COLUMN] [--against RUN] [--out DIR]", DESCRIPTION)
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
    run, data, out = (Path(read_flag(name, values.path, parsed.pop(name))) for name in ("run", "data", "out"))
    by, rows, against = (parsed.pop(name) for name in ("by", "rows", "against"))
    specificity = read_flag("specificity", values.share, parsed.pop("specificity"))
    resamples = read_flag("resamples", values.whole(100, 100_000), parsed.pop("resamples"))
    config = config_from(parsed)

    from fedminimax.distributed.devices import local_device
    from fedminimax.inference import evaluation_report
    from fedminimax.inference.evaluating import Question, evaluate
    from fedminimax.inference.writing import training_data
    from fedminimax.runs.logging.progress import warn
    from fedminimax.runs.storage.saved import open_model

    device = local_device(config.device)
    model, other = open_model(run, device), open_model(Path(values.path(against)), device) if against else None
    outputs = evaluation_report.checked_folder(out, [data, *training_data(model)])
    evaluation = evaluate(model, data, config, Question(by, rows, specificity, resamples, other))
    for warning in evaluation["warnings"]:
        warn(warning)
    print(evaluation_report.describe(evaluation))
    evaluation_report.write(evaluation, outputs)
    print(f"Wrote {', '.join(evaluation_report.FILES)} to {out}")
