"""A run described in a few lines, before it starts."""

from pathlib import Path

from fedminimax.compute.engine import Engine
from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust, versions_kept
from fedminimax.config.input_scaling import fits_scale
from fedminimax.data import Partition
from fedminimax.federation.aggregators.strata import Strata, StrataSpec, stratify
from fedminimax.models.ensemble import blend_of
from fedminimax.tasks import Task
from fedminimax.utils.text import counted

MOST_STRATA_NAMED = 3


def describe_clients(config: Config, partition: Partition) -> str:
    fewest, most = partition.sizes.min(), partition.sizes.max()
    sizes = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    return (
        f"{len(partition):,} clients with {sizes} {'rows' if most > 1 else 'row'} each ({config.partition} partition)"
    )


def _describe_strata(strata: Strata) -> str:
    if len(strata) == 1:
        return "one, of all the clients"
    sizes = [len(members) for members in strata.members]
    if len(strata) > MOST_STRATA_NAMED:
        return f"{len(strata):,} by label, of {min(sizes):,} to {max(sizes):,} clients; the rule works within each"
    each = zip(strata.names, strata.quotas, sizes, strict=True)
    return "; ".join(f"{name}: {quota:,} a round of {size:,} clients" for name, quota, size in each)


def _describe_replies(config: Config) -> dict[str, str]:
    lines = {}
    if config.compress:
        lines["replies"] = f"{Path(config.compress).name}, {'with' if config.error_feedback else 'no'} error feedback"
    if config.personal or config.fine_tune_steps:
        layers = f"each client keeps its own {', '.join(config.personal)}" if config.personal else "no layer"
        lines["personal"] = f"{layers}; {counted(config.fine_tune_steps, 'step')} of fine-tuning at the end"
    return lines


def _describe_threats(config: Config, strata: Strata) -> dict[str, str]:
    lines = {}
    if config.byzantine:
        lines["attack"] = f"{config.attack} by {config.byzantine:,} of the clients"
    if is_robust(config):
        lines["defence"] = f"{', then '.join([*config.pre_aggregator, config.aggregator])}; tolerates {config.tolerate}"
        if config.strata:
            lines["strata"] = _describe_strata(strata)
    if config.max_delay:
        versions = versions_kept(config)
        lines["delay"] = f"an update is from one of the last {versions:,} models; filter: {config.filter}"
    if config.filter == "kardam":
        lines["delay"] += f"; tolerates {config.tolerate}"
    if config.dp != "none":
        lines["privacy"] = f"each {config.dp}, at ε = {config.epsilon:g} and δ = {config.delta:g}; clip {config.clip:g}"
    return lines


def _describe_scale(task: Task) -> dict[str, str]:
    builder, config = task.network_builder, task.config
    if builder.classifiers and builder.scales:
        how = "as that of --init did" if config.init else "by the training rows"
        return {"inputs": f"the network scales them {how}"}
    if builder.classifiers and config.dp != "none" and fits_scale(vars(config) | {"dp": "none"}):
        return {"inputs": "not scaled, since a scale that is taken from the rows is not private"}
    return {}


def _describe_ensemble(task: Task) -> list[str]:
    blend = blend_of(task.model)
    if not blend:
        return []
    validating = "; the training rows validate too, out of fold" if task.validates_out_of_fold else ""
    return [f"an ensemble of {blend.members} members in {counted(blend.folds, 'fold')}{validating}"]


def describe_run(engine: Engine, partition: Partition, ranks: int, noise: str = "") -> str:
    task = engine.game.task
    config, data = task.config, task.dataset
    dropping = f", of whom up to {config.drop_ratio:.0%} drop out" if config.drop_ratio else ""
    primal, dual = (rate if isinstance(rate, str) else f"{rate:g}" for rate in (config.primal_lr, config.dual_lr))
    rates = f"rates {primal} and {dual}" if task.dual else f"rate {primal}"
    validating = f", {len(data.validation):,} validation" if data.validation else ""
    steps = f"{config.local_steps} steps".replace(":", " to ")
    work = counted(config.local_epochs, "local epoch") if config.local_epochs else steps
    strata = stratify(task, partition, StrataSpec.of(config))
    cohort = sum(strata.quotas)
    stepping = (
        "together" if engine.steps_together else "one by one" + (engine.why_apart and f", since {engine.why_apart}")
    )
    form = ", ".join(part.name for part in data.train.parts) or f"shape {data.train.shape}"
    notes = [*_describe_ensemble(task), *task.network_builder.tuning.notes]
    lines = {
        "task": "; ".join(filter(None, (Path(config.task).name, task.summary))),
        "data": f"{Path(config.dataset).name}; {len(data.train):,} training{validating} and "
        f"{len(data.test):,} test rows of {form}",
        **_describe_scale(task),
        **({"model": "; ".join(notes)} if notes else {}),
        "clients": f"{describe_clients(config, partition)}; {cohort:,} a round{dropping}",
        "steps": f"{Path(config.algorithm).name}; {config.rounds:,} rounds of {work}, "
        f"batch {config.batch_size}, {rates}",
        **_describe_replies(config),
        **_describe_threats(config, strata),
        **({"noise": noise} if noise else {}),
        "compute": f"{engine.game.size:,} parameters; {counted(ranks, 'rank')} on {task.device.type}; "
        f"clients step {stepping}",
    }
    if "dataset" not in task.settings:
        del lines["data"]
    return "\n".join([*data.description.splitlines(), *(f"{title:<8} {line}" for title, line in lines.items())])
