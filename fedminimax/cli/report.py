"""`fedminimax report`."""

from collections.abc import Sequence
from pathlib import Path

from fedminimax.cli.flags import Parser
from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.errors import InputError

DESCRIPTION = """\
Compare runs: curves against rounds, bytes, gradients and seconds, tables, heat maps and
samples, as PNG, PDF, Markdown, CSV, LaTeX and one HTML page. Runs that differ only in their
seed make one line with a band. Each task and dataset gets pictures and a table of its own."""


def run(words: list[str]) -> None:
    flags = Parser("report RUN... [--out DIR]", DESCRIPTION)
    flags.add_argument("runs", nargs="+", metavar="RUN", help="the folder of a run or a sweep, or one that holds some")
    flags.add_argument("--out", default="report", metavar="DIR", help="for the report's files [report]")
    flags.add_argument("--metric", default="", metavar="NAME", help="to show, and to tune by [the task's first]")
    flags.add_argument("--target", metavar="VALUE", help="for the rounds and bytes to reach it [the median result]")
    parsed = flags.parse(words)
    folders, out = [Path(values.path(word)) for word in parsed["runs"]], read_flag("out", values.path, parsed["out"])
    target = read_flag("target", values.number(-1e30), parsed["target"]) if "target" in parsed else None
    report(folders, Path(out), parsed["metric"].strip(), target)


def report(folders: Sequence[Path], out: Path, metric: str = "", target: float | None = None) -> None:
    from fedminimax.experiments.reports.folder import PAGE, report_folder
    from fedminimax.experiments.reports.gathering import gather

    outputs, panels = report_folder(out), gather(folders, metric)
    if target is not None:
        metrics = dict.fromkeys(panel.metric for panel in panels)
        if len(metrics) > 1 and not metric:
            raise InputError(f"--target could be of {' or '.join(metrics)}. Say which with --metric.")
        for panel in (panel for panel in panels if metric in ("", panel.metric)):
            panel.target = target

    from fedminimax.experiments.reports.writing import write
    from fedminimax.runs.logging.progress import warn

    for section in write(panels, outputs):
        print(f"\n{section.table.text()}", flush=True)
        for warning in section.table.warnings:
            warn(warning)
    print(f"\nReport: {out / PAGE}")
