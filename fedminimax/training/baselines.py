"""What federation is worth: the same training on all the data in one place, and on each client's data alone."""

import math
import statistics
from dataclasses import replace
from typing import Any

from fedminimax.config import Config
from fedminimax.config.aggregation import PEACEFUL
from fedminimax.config.catalog import TABULAR
from fedminimax.config.data_kinds import kind_of
from fedminimax.errors import DivergedError, OneClassError
from fedminimax.runs.logging.headline import compared_metric, compared_title, why_no_comparison
from fedminimax.runs.logging.summary import shown
from fedminimax.training import references
from fedminimax.training.build import read_data
from fedminimax.training.launch import Job, Outcome
from fedminimax.training.parent import Parent, as_parent
from fedminimax.utils.meter import warn

MOST_CLIENTS_ALONE = 20
# A baseline has one client, which sends nothing and shares nothing.
PLAIN: dict[str, Any] = {"compress": "", "personal": (), "fine_tune_steps": 0}
DEALING = ("clients", "partition", "validation_share")
STEPPING = ("algorithm", "local_steps", "batch_size", "rounds", "eval_every")


def run_with_baselines(job: Job, config: Config, title: str = "") -> Outcome:
    federated = job.run(config, title)
    config, partition = federated.result.config, federated.partition
    if not (federated.wants_baselines and federated.finished):
        return federated
    if reason := why_no_comparison(federated.report):
        if job.communicator.is_leader:
            warn(reason)
        return federated
    # Every part must take the same label for positive, whichever is rarest among its own rows.
    common: dict[str, Any] = {"positive": config.positive or None, "baselines": False}
    if config.max_delay:  # Without the delay, its recipe would no longer apply.
        common |= {name: getattr(config, name) for name in DEALING + STEPPING}
    common |= PEACEFUL | PLAIN
    cohort, clients = config.clients_per_round, partition.spread(MOST_CLIENTS_ALONE).tolist()
    # Pooled, a step sees as many rows as all of a round's clients do together.
    pooling = {"partition": "iid", "clients": 1, "clients_per_round": 1, "batch_size": config.batch_size * cohort}
    changes = {"pooled": pooling} | {f"alone-{client}": {"only_client": partition.name(client)} for client in clients}
    config = config.replace(out=federated.result.folder, overwrite=False)
    with as_parent(job, config, quiet=bool(title)) as parent:
        parent.say(f"Training baselines: on pooled data, and on {len(clients)} of {len(partition):,} clients alone.")
        outcomes = []
        for name, settings in changes.items():
            outcomes.append(_baseline(job, parent, parent.part(config, name, **common | settings), name))
            if parent.out_of_time:
                return replace(federated, finished=False)
        pooled, *alone = outcomes
        # Only the clients that the data names have test rows of their own.
        by_client = partition.names is not None and bool(_of_clients(federated))
        rows: list[list[str | float]] = [
            [name, *(_figure(outcome, name if by_client else None) for outcome in (federated, own, pooled))]
            for name, own in zip(map(partition.name, clients), alone, strict=True)
        ]
        alone_on_all = [figure for figure in map(_figure, alone) if not math.isnan(figure)]
        overall = {"alone": statistics.fmean(alone_on_all or [math.nan]), "pooled": _figure(pooled)}
        where = "each client's own test rows, and then on all of them" if by_client else "all the test rows"
        which = "" if len(alone_on_all) == len(alone) else f", over the {len(alone_on_all)} that gave a figure"
        compared = compared_title(federated.headline, federated.report)
        parent.say(f"{compared} on {where}. The last line has the mean of the models trained alone{which}.")
        rows.append(["(all)", _figure(federated), *overall.values()])
        parent.publish("baselines.csv", ["client", "federated", "alone", "pooled"], rows)
        predicts = "likeness" not in federated.report
        if kind_of(config.dataset) in TABULAR and not config.image_column and predicts and parent.folder:
            _publish_references(parent, config.replace(positive=common["positive"]), federated)
        if federated.shortfall and parent.folder and not title:  # The baselines' lines have buried it.
            warn(federated.shortfall)
    return replace(
        federated, headline=federated.headline | {f"{k}_{_metric(federated)}": v for k, v in overall.items()}
    )


def _publish_references(parent: Parent, config: Config, federated: Outcome) -> None:
    """Compare with scikit-learn's models, by those of their figures that the task has too."""
    theirs = references.references(read_data(config), config.positive, config.seed)
    figures = [name for name in theirs.figures if name in federated.headline]
    if figures:
        parent.say("Beside scikit-learn's models, on the pooled rows:")
        ours = ["federated", *(federated.headline[name] for name in figures)]
        parent.publish(references.FILE, ["model", *figures], [ours, *theirs.rows(figures)])


def _baseline(job: Job, parent: Parent, config: Config, name: str) -> Outcome | None:
    """Return None if that model cannot be trained, which is itself a finding."""
    title = f"{shown(config.only_client)} alone" if config.only_client else name
    try:
        outcome = job.run(config, title, is_baseline=True)
    except (OneClassError, DivergedError) as error:
        parent.say(f"{title}: {'its labels are all alike' if isinstance(error, OneClassError) else 'diverged'}")
        return None
    parent.out_of_time = not outcome.finished
    return outcome


def _metric(outcome: Outcome) -> str:
    return compared_metric(outcome.headline, outcome.report)


def _of_clients(outcome: Outcome) -> dict[str, float | None]:
    """Return the metric on each client's own test rows, where the report has it."""
    report, metric = outcome.report, _metric(outcome)
    if "groups" in report:
        groups = report["groups"] if outcome.result.config.fair_groups == "clients" else {}
        return {name: own["accuracy"] for name, own in groups.items() if own["rows"]}
    clients = report.get("clients") or report.get("figures", {}).get("clients", {})
    return {name: own[metric] for name, own in clients.items() if metric in own}


def _figure(outcome: Outcome | None, client: str | None = None) -> float:
    if outcome and client is not None:
        figure = _of_clients(outcome).get(client)
        return math.nan if figure is None else figure
    return outcome.headline[_metric(outcome)] if outcome else math.nan
