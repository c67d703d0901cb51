"""The filters on digits, with 20 workers and a delay of 10: python -m benchmarks.asynchrony"""

import argparse

from benchmarks.options import parse
from benchmarks.runs import logs, table

LINES = [(0, "none"), (0, "server_only"), (2, "none"), (2, "kardam"), (2, "zeno++"), (12, "none"), (12, "zeno++")]
BY_PAPER = [(2, "kardam"), (12, "zeno++")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    options = parse(parser, jobs=1)

    common = {"max_delay": 10, "validation_share": 0.05, "eval_every": 10_000}
    if options.quick:
        common["rounds"] = 15
    lines = [common | {"byzantine": hostile, "filter": name} for hostile, name in LINES]
    lines += [common | {"byzantine": hostile, "filter": name, "filter_rule": "paper"} for hostile, name in BY_PAPER]
    results = logs((line | {"task": task} for line in lines for task in ("classify", "auc")), options.jobs)

    def cells(hostile: int, name: str) -> list[object]:
        classify, auc = next(results)[-1], next(results)[-1]
        figures = (classify[column] for column in ("accuracy", "top5_accuracy", "false_positives", "false_negatives"))
        return [hostile, f"`{name}`", *figures, auc["auc"]]

    header = ["Hostile", "Filter", "Top-1", "Top-5", "False positives", "False negatives", "`--task auc`"]
    by_paper = [(hostile, f"{name} --filter-rule paper") for hostile, name in BY_PAPER]
    table(header, (cells(*line) for line in [*LINES, *by_paper]))


if __name__ == "__main__":
    main()
