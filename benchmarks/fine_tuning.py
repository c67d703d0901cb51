"""A pretrained ResNet-18 against the same network from scratch, on the table that `benchmarks.cifar_table` writes.

Each contender runs at each of its rates, and the one with the best validation AUC is reported on the test rows.
"""

import argparse
import contextlib
import io
import json
from pathlib import Path
from typing import Any

from sklearn.metrics import roc_auc_score

from benchmarks.options import parse
from fedminimax import Config, DivergedError, train
from fedminimax.inference.predicting import outputs_of
from fedminimax.tasks.scoring import logit
from fedminimax.training.build import read_data

RESNET = "timm/resnet18.a1_in1k"
DATA = {"image_column": "path", "label": "class", "client_column": "site", "split_column": "split"}
COMMON = {**DATA, "positive": "5-9", "imratio": 0.1, "image_size": 64, "rounds": 10, "eval_every": 10, "charts": False}
COMMON |= {"recipe": "published"}
TINY = {"rounds": 1, "local_steps": 1, "batch_size": 4, "image_size": 32, "imratio": 0.4, "clients_per_round": 2}
CODASCA = {"algorithm": "CODASCA", "loss": "auc_margin", "dual_lr": 1}
FEDAVG = {"algorithm": "FedAvg", "task": "classify"}
CONTENDERS: dict[str, tuple[dict[str, Any], list[float]]] = {
    "fine-tuned": ({**CODASCA, "init": RESNET}, [0.1, 0.2]),
    "scratch": ({**CODASCA, "model": RESNET}, [0.1, 0.5]),
    "fedavg": ({**FEDAVG, "init": RESNET}, [0.02, 0.05]),
    "frozen": ({**CODASCA, "init": RESNET, "freeze": "backbone"}, [0.1]),
}


def outcome(table: Path, out: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """None if it diverges."""
    config = Config(**COMMON | settings, dataset=table, out=out, overwrite=True, checkpoints=False, client_memory=1024)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = train(config)
    except DivergedError:
        return None
    validation = read_data(config).validation
    scores = logit(outputs_of(result.model, validation.values))
    report = json.loads((out / "report.json").read_text())["test"]
    return {**result.metrics[-1], **report, "val_auc": roc_auc_score(validation.labels >= 5, scores)}


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("table", type=Path)
    flags.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    flags.add_argument("--rates", nargs="+", type=float, help="instead of each contender's own")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--out", type=Path, default=Path("runs/fine-tuning"))
    given = parse(flags, only=["scratch"], rates=[0.1])
    for name in given.only:
        settings, rates = CONTENDERS[name]
        found = {}
        for rate in given.rates or rates:
            own = settings | {"primal_lr": rate, "seed": given.seed} | (TINY if given.quick else {})
            if figures := outcome(given.table, given.out / f"{name}-{rate:g}-{given.seed}", own):
                found[rate] = figures
            print(
                f"  {name} at {rate:g}:",
                f"validation AUC {figures['val_auc']:.3f}" if figures else "diverged",
                flush=True,
            )
        if found:
            rate, best = max(found.items(), key=lambda pair: pair[1]["val_auc"])
            interval = " to ".join(f"{end:.3f}" for end in best["auc_interval"] or ())
            cost = f"{best['bytes_up']:,} bytes up, {best['seconds']:.0f} s"
            print(f"{name}: rate {rate:g}, test AUC {best['auc']:.3f} ({interval}), {cost}")


if __name__ == "__main__":
    main()
