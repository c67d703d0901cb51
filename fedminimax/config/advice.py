"""What to change when training has failed."""

from fedminimax.config.aggregation import is_robust
from fedminimax.config.settings import Config
from fedminimax.config.values import AUTO
from fedminimax.errors import flag

# With these, a run has the rules that need no tuning.
SELF_TUNING = {"primal_lr": AUTO, "dual_lr": AUTO}
SELF_TUNING_AUC = {"score": "logit", "prevalence": "weighted"}


def advice(config: Config, dual_ran_away: bool = False) -> str:
    """A run's settings cannot change, so any of this takes a new run."""
    return f"In a new run, {_change(config, dual_ran_away)}.{_other_cause(config)}"


def _change(config: Config, dual_ran_away: bool) -> str:
    lower = [f"--server-lr (now {config.server_lr:g})"] if config.server_lr > 1 else []
    if config.task_kind not in ("", "saddle"):
        wanted = SELF_TUNING | (SELF_TUNING_AUC if config.task_kind == "auc" else {})
        flags = [f"{flag(name)} {value}" for name, value in wanted.items() if getattr(config, name) != value]
        if lower:
            flags.append("--server-lr 1")
        if flags:
            return f"give {' '.join(flags)}"
    name = "dual_lr" if dual_ran_away and config.dual_lr != AUTO else "primal_lr"
    if (rate := getattr(config, name)) != AUTO:
        lower.append(f"{flag(name)} (now {rate:g})")
    return f"lower {' or '.join(lower)}" if lower else "check the model and the scale of its inputs"


def _other_cause(config: Config) -> str:
    if config.byzantine and not (is_robust(config) or config.filter != "none"):
        defence = "--filter zeno++" if config.max_delay else "--aggregator median"
        return f" Nothing holds the attack off: give {defence}."
    if config.byzantine:
        return f" Or the attack gets through: try another {'--filter' if config.max_delay else '--aggregator'}."
    if config.dp != "none":
        return " Or the privacy noise is too much: raise --epsilon, or lower --rounds."
    if config.optimiser == "adam" and config.partition == "label":
        return " Or local Adam has failed on clients sorted by label: give --optimiser sgd."
    return ""
