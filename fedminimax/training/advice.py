"""What to change when training has failed."""

from fedminimax.config.aggregation import is_robust, why_equal_weights
from fedminimax.config.code_digests import is_own
from fedminimax.config.settings import Config
from fedminimax.config.values import AUTO
from fedminimax.errors import InputError, flag
from fedminimax.federation import compatibility
from fedminimax.federation.aggregators.strata import StrataSpec, stratify
from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.training.build import Components

# With these, a run has the rules that need no tuning.
SELF_TUNING = {"primal_lr": AUTO, "dual_lr": AUTO}
TOO_SHORT = "The automatic rate was still rising, so the run was too short for it. Try more --rounds."


def advice(components: Components, dual_ran_away: bool = False) -> str:
    """A run's settings cannot change, so any of this takes a new run."""
    return f"In a new run, {_change(components.config, dual_ran_away)}.{_other_cause(components)}"


def is_comparable(config: Config) -> bool:
    """Whether the shared model should be as good as a linear one. Noise costs some of that, as do personal layers."""
    return config.dp == "none" and not config.personal


def with_remedy(finding: str, components: Components) -> str:
    """Return how a model falls short, followed by what to try, unless the finding has such a sentence of its own."""
    if ". " in finding:
        return f"{finding}."
    config, auto_rate = components.config, components.server.auto_rate
    if auto_rate and auto_rate.is_rising:
        remedy = TOO_SHORT
    elif config.primal_lr != AUTO and config.task_kind != "saddle":
        remedy = "Try more --rounds, or --primal-lr auto in a new run."
    elif is_own(config.model) and not config.init:
        remedy = "Try more --rounds, or check your model and the scale of its inputs."
    else:
        remedy = "Try more --rounds, or another --model or --algorithm in a new run."
    return f"{finding}. {remedy}{_other_cause(components)}"


def _change(config: Config, dual_ran_away: bool) -> str:
    lower = [f"--server-lr (now {config.server_lr:g})"] if config.server_lr > 1 else []
    if config.task_kind not in ("", "saddle"):
        wanted = SELF_TUNING | (_steady_auc(config) if config.task_kind == "auc" else {})
        flags = [f"{flag(name)} {value}" for name, value in wanted.items() if getattr(config, name) != value]
        if lower:
            flags.append("--server-lr 1")
        if flags:
            return f"give {' '.join(flags)}"
    name = "dual_lr" if dual_ran_away and config.dual_lr != AUTO else "primal_lr"
    if (rate := getattr(config, name)) != AUTO:
        lower.append(f"{flag(name)} (now {rate:g})")
    return f"lower {' or '.join(lower)}" if lower else "check the model and the scale of its inputs"


def _steady_auc(config: Config) -> dict[str, str]:
    """Return the settings of the steadiest AUC loss. The papers' pooled p fits only where every row weighs the same."""
    if config.prevalence == "pooled" and not why_equal_weights(config):
        return {"score": "logit", "weighting": "pooled"}
    return {"score": "logit"}


def _other_cause(components: Components) -> str:
    config = components.config
    if config.byzantine and not (is_robust(config) or config.filter != "none"):
        return _defence(components)
    if config.byzantine:
        return f" Or the attack gets through: try another {'--filter' if config.max_delay else '--aggregator'}."
    if config.dp != "none":
        return " Or the privacy noise is too much: raise --epsilon, or lower --rounds."
    if config.optimiser == "adam" and config.partition == "label":
        return " Or local Adam has failed on clients sorted by label: give --optimiser sgd."
    return ""


def _defence(components: Components) -> str:
    """Name a defence that this run can have. If it can have none as it stands, say what else must change."""
    config = components.config
    if not config.max_delay:
        name, choices = "aggregator", ["median"]
    elif "validation_share" in components.task.settings and not compatibility.has(config, Capability.CLIENT_WEIGHTS):
        name, choices = "filter", ["zeno++", "kardam"]
    else:  # Zeno++ needs rows that the server can hold.
        name, choices = "filter", ["kardam"]
    for choice in choices:
        refusal = _refusal(config.settled(**{name: choice}), components)
        if not refusal:
            return f" Nothing holds the attack off: give {flag(name)} {choice}."
    return f" Nothing holds the attack off. {flag(name)} {choice} needs a further change, since {refusal}"


def _refusal(defended: Config, components: Components) -> str:
    """Return the message with which these settings would be refused for the same data and model, if they would."""
    try:
        compatibility.check(defended, Feature(defended.algorithm, needs=components.algorithm.needs))
        compatibility.check_model(defended, components.engine)
        strata = stratify(components.task, components.partition, StrataSpec.of(defended))
        compatibility.check_counts(defended, len(components.partition), max(strata.quotas))
    except InputError as error:
        return str(error)
    return ""
