"""The compressors on Fashion-MNIST, in the CDMA paper's setting: python -m benchmarks.compression"""

import argparse

from benchmarks.options import parse
from benchmarks.runs import logs, table

COMPRESSORS = ["bits:1", "topk:0.045", "lowrank:3", "randk:0.045"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", default="CDMA_ONE")
    parser.add_argument("--seed", type=int, default=21)
    parser.add_argument("--jobs", type=int, default=2)
    options = parse(parser, jobs=1)

    common = {"dataset": "fashion-mnist", "algorithm": options.algorithm, "seed": options.seed, "eval_every": 10_000}
    if options.quick:
        common |= {"dataset": "digits", "rounds": 2}
    lines = [("", True), *((name, True) for name in COMPRESSORS), ("randk:0.045", False)]
    results = logs((common | {"compress": name, "error_feedback": kept} for name, kept in lines), options.jobs)
    ends = [log[-1] for log in results]
    rows = (
        [
            f"`{name}`" if name else "none",
            "yes" if name and kept else "no",
            end["auc"],
            end["bytes_up"] / ends[0]["bytes_up"],
        ]
        for (name, kept), end in zip(lines, ends, strict=True)
    )
    table(["`--compress`", "Error feedback", "Test AUC", "Share of the uplink bytes"], rows)


if __name__ == "__main__":
    main()
