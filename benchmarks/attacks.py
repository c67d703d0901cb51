"""Final test AUC on digits under attack: python -m benchmarks.attacks algorithms|iid|label"""

import argparse
import itertools

from benchmarks.options import parse
from benchmarks.runs import logs, table
from fedminimax.config.catalog import AGGREGATORS, ATTACKS

FEDERATION = {"clients": 20, "clients_per_round": 20, "tolerate": 4, "study": False, "eval_every": 1000}
# The ten or so holders of the positives are a stratum. The rates are automatic.
SORTED = {"partition": "label", "clients": 100, "clients_per_round": 20, "tolerate": 2}
RATES = {"CDMA_NC": 0.3, "CDMA_ONE": 0.1, "CODASCA": 0.3}


def trainer(algorithm: str) -> dict[str, object]:
    rates = dict.fromkeys(("primal_lr", "dual_lr"), RATES[algorithm])
    return {"algorithm": algorithm, "score": "sigmoid", "ema": 0, **rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["algorithms", "iid", "label"], help="the last two are partitions")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=2)
    options = parse(parser, rounds=1, jobs=1)

    if options.table == "algorithms":
        attacks, rules = ["sign_flip", "nan", "label_flip"], ["mean", "median", "trimmed_mean", "multi_krum"]
        pairs = itertools.product(RATES, rules)
        lines = {f"{name}, `{rule}`": trainer(name) | {"aggregator": rule} for name, rule in pairs}
    elif options.table == "iid":
        attacks = ATTACKS.names
        lines = {f"`{rule}`": {"aggregator": rule} for rule in AGGREGATORS.names if rule != "brute"}
    else:
        attacks = ["sign_flip", "little", "label_flip"]
        lines = {f"`{rule}`": {"aggregator": rule} for rule in ("mean", "median", "trimmed_mean", "multi_krum")}
    if options.quick:
        lines = dict([lines.popitem()])
    clients = SORTED if options.table == "label" else {"partition": "iid", **trainer("CDMA_ONE")}
    common = FEDERATION | clients | {"rounds": options.rounds}
    columns = [{}, *({"byzantine": common["tolerate"], "attack": attack} for attack in attacks)]
    results = logs((common | line | column for line in lines.values() for column in columns), options.jobs)
    rows = ([name, *(next(results)[-1]["auc"] for _ in columns)] for name in lines)
    table(["", "no attack", *(f"`{attack}`" for attack in attacks)], rows)


if __name__ == "__main__":
    main()
