"""The final FID of default GANs on one-class clients, by algorithm or by what steadies them."""

import argparse
from typing import Any

from benchmarks.options import parse
from benchmarks.runs import logs, table
from fedminimax.config.catalog import ALGORITHMS

# DRFA has a task of its own, and the other names take the same steps as one that is left.
LEFT_OUT = (
    "DRFA",
    "CDMA_NC",
    "FedAvg",
    "FSGDA",
    "Fed_Norm_SGDA",
    "CODA_Plus",
    "SCAFFOLD",
    "FedSGDA_Plus",
    "Scaffold_S",
)
CASES: dict[str, dict[str, dict[str, Any]]] = {
    "algorithms": {name: {"algorithm": name} for name in ALGORITHMS.names if name not in LEFT_OUT},
    "remedies": {
        "none": {},
        "`--r1 0.1`": {"r1": 0.1},
        "`--r1 0.1 --r2 0.1`": {"r1": 0.1, "r2": 0.1},
        "`--loss relativistic`": {"loss": "relativistic"},
        "`--loss relativistic --r1 0.1 --r2 0.1`": {"loss": "relativistic", "r1": 0.1, "r2": 0.1},
        "`--spectral-norm`": {"spectral_norm": True},
        "`--diff-augment`": {"diff_augment": True},
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("by", choices=CASES)
    parser.add_argument("--dataset", default="digits")
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--jobs", type=int, default=2)
    options = parse(parser, seeds=[0], rounds=1, jobs=1)

    cases = list(CASES[options.by].items())[: 2 if options.quick else None]
    common = {"task": "gan", "algorithm": "Local_SGDA", "dataset": options.dataset, "eval_every": 10_000}
    common |= {"rounds": options.rounds} if options.rounds else {}
    common |= {"dataset": "digits", "score_samples": 20} if options.quick else {}
    runs = logs((common | case | {"seed": seed} for _, case in cases for seed in options.seeds), options.jobs)

    def line(name: str) -> list[str]:
        ends = [next(runs)[-1] for _ in options.seeds]
        fids, classes = ", ".join(f"{end['fid']:.1f}" for end in ends), min(end["classes_covered"] for end in ends)
        return [name, fids, f"{classes:g}", f"{max(end['seconds'] for end in ends):.0f}"]

    table(["", "FID", "Fewest classes", "Seconds of training"], (line(name) for name, _ in cases))


if __name__ == "__main__":
    main()
