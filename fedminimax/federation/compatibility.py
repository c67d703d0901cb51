"""What combines with what. Components declare their features, and a run's features are checked here, and only here."""

import math
from collections.abc import Iterable

from fedminimax.compute.engine import Engine
from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust
from fedminimax.config.catalog import ALGORITHMS, TRANSFORMS
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.step_counts import steps_differ
from fedminimax.errors import InputError, flag
from fedminimax.federation.aggregators.defence import ROBUST_RULE, Defence
from fedminimax.federation.aggregators.filters import FILTER
from fedminimax.federation.capabilities import ON_OFFER, Capability, Feature
from fedminimax.federation.simulation.attacks import ATTACKERS, INFORMED_ATTACK, SEARCHING_ATTACK
from fedminimax.federation.simulation.delays import DELAYS

IGNORE_F = ("mean", "median", "geometric_median", "centered_clipping")
MOST_SUBSETS = 200_000

# No setting turns these two on. The sites name the first, and a dry run of the algorithm finds the second.
REAL_SITES = Feature("real sites", rules_out=[Capability.SIMULATION])
SEVERAL_VECTORS = Feature("an algorithm with variates or several phases", rules_out=[Capability.ONE_UPDATE])


def _simulated_only(setting: str, why: str) -> Feature:
    needs = {Capability.SIMULATION: f"{flag(setting)} {why}."}
    return Feature(f"`{flag(setting)}`", lambda config: getattr(config, setting), needs)


# The features that are a matter of settings alone, with no component of the federation to declare them.
OF_SETTINGS = (
    Feature("`--dp example`", lambda config: config.dp == "example", rules_out=[Capability.EXACT_DATA]),
    Feature(
        "`--study`",
        lambda config: config.study,
        {Capability.SINGLE_REPLIES: "--study logs single replies, which are hidden. Give --study false."},
    ),
    Feature(
        "`--quantize`",
        lambda config: config.quantize != "none",
        {
            Capability.EXACT_DATA: "--quantize learns ranges from the data, which --dp cannot make private. "
            "Leave one out."
        },
    ),
    Feature("`--local-epochs` or a range of `--local-steps`", steps_differ, rules_out=[Capability.EQUAL_STEPS]),
    Feature(
        "`--weighting` pooled, samples",
        lambda config: config.weighting != "equal",
        rules_out=[Capability.EQUAL_WEIGHTS],
    ),
    Feature(
        "`--task fair --fair-groups clients`",
        lambda config: config.task == "fair" and config.fair_groups == "clients",
        offers=[Capability.CLIENT_WEIGHTS],
    ),
    Feature(
        "`--task saddle`",
        lambda config: config.task == "saddle",
        {Capability.SIMULATION: "--task saddle makes up its own clients, and reads no data. Simulate it."},
    ),
    Feature(
        "`--partition`",
        lambda config: "partition" in config.given and config.partition != "natural",
        {Capability.SIMULATION: "--partition deals rows anew, and a site's rows stay where they are. Leave it out."},
    ),
    _simulated_only("folds", "needs a study for each fold. Cross-validate in simulation, and leave it out here"),
    _simulated_only("only_client", "is what each site does by itself at the end. Leave it out"),
    _simulated_only(
        "client_column", "deals rows to simulated clients, and each site is one client. Give it as --drop-columns"
    ),
    Feature(
        "`--imratio` without `--positive`",
        lambda config: config.imratio and not config.positive,
        {
            Capability.SIMULATION: "each site thins its own rows to --imratio, and cannot know the rarer label. Give "
            "--positive."
        },
    ),
    Feature(
        "`--dp client` without `--statistics-epsilon 0`",
        lambda config: config.dp == "client" and covers_statistics(config),
        {
            Capability.SIMULATION: "the encoding and the scores come from each site's own statistics, which --dp "
            "client cannot hide at real sites. Declare them public with --statistics-epsilon 0, or use --dp example."
        },
    ),
    Feature(
        "a LIBSVM file under `--dp`, without `--statistics-epsilon 0`",
        lambda config: covers_statistics(config) and kind_of(config.dataset) == "libsvm",
        {
            Capability.SIMULATION: "a site would tell exactly which features its LIBSVM file has, which --dp does not "
            "cover. Give each site's rows as a table."
        },
    ),
)


def check(config: Config, *more: Feature) -> None:
    """Refuse a run in which a feature lacks what it needs. `more` are features that no setting turns on."""
    features = [*more, *_features_of(config)]
    for feature in features:
        for capability, refusal in feature.needs.items():
            if not _have(features, capability):
                raise InputError(refusal.format_map(vars(config)))
    if config.step_epsilon and not config.clip:
        raise InputError("--step-epsilon scales its noise by --clip, which is 0. Give a --clip such as 0.01.")
    if config.max_delay and config.clients_per_round != 1:
        raise InputError("with --max-delay, updates arrive one by one. Leave --clients-per-round out.")


def has(config: Config, capability: Capability) -> bool:
    return _have(_features_of(config), capability)


def needs(config: Config, capability: Capability) -> bool:
    return any(capability in feature.needs for feature in _features_of(config))


def check_model(config: Config, engine: Engine) -> None:
    """What only the task and its model can tell."""
    if config.byzantine and config.attack == "label_flip" and not engine.game.task.learns_labels:
        raise InputError(f"--task {config.task} does not learn from labels, so none can be flipped. Change --attack.")
    if has(config, Capability.EXACT_DATA):
        return
    if engine.game.batch_norms:
        raise InputError("--dp cannot make BatchNorm's statistics private. Give --batch-norm group, or frozen.")
    if buffers := list(engine.learning_buffers()):
        raise InputError(
            f"the buffer {buffers[0]} learns from the rows, which --dp cannot make private. "
            "Use a layer without such state."
        )
    if engine.changing_frozen:
        raise InputError(
            f"a pass rewrites the frozen weight {engine.changing_frozen[0]}, which --dp cannot make private. "
            "Train it, or drop its max_norm."
        )


def check_counts(config: Config, clients: int, cohort: int) -> None:
    """Once a resumed run has filled in its settings, and the data has settled the number of clients."""
    defence, f = Defence.of(config), config.tolerate
    if config.epsilon and config.dp == "none":
        raise InputError("--epsilon alone protects nothing. Add --dp example or --dp client, or give --epsilon 0.")
    if config.byzantine >= clients:
        raise InputError(f"--byzantine {config.byzantine} leaves none of the {clients} clients honest. Lower it.")
    if config.filter == "kardam" and clients <= 3 * f:
        raise InputError(
            f"kardam needs more than {3 * f} clients to tolerate {f}, and there are {clients}. "
            f"Give --tolerate {(clients - 1) // 3} or less, or use --filter zeno++."
        )
    fewest = defence.after_drop_outs(cohort)
    if defence.is_robust and (problem := defence.shortage(fewest, f)):
        possible = next((less for less in reversed(range(min(f, fewest))) if not defence.shortage(fewest, less)), None)
        fixes = ["raise --clients-per-round"] if cohort < clients else []
        if fewest < cohort:
            fixes.append("lower --drop-ratio")
        fixes.append("choose another rule" if possible is None else f"give --tolerate {possible} or less")
        dropping, fix = " after drop-outs" if fewest < cohort else "", ", or ".join(fixes).capitalize()
        raise InputError(f"{problem}, and a round may have {fewest} replies{dropping}. {fix}.")
    rows = defence.rows_left(cohort)
    if config.aggregator in ("mda", "brute") and math.comb(rows, f) > MOST_SUBSETS:
        raise InputError(
            f"mda would compare more than {MOST_SUBSETS:,} subsets to leave {f} of {rows} replies out. "
            "Lower --clients-per-round or --tolerate, or use multi_krum."
        )


def caveats(config: Config) -> list[str]:
    """Combinations that run, but may not do what was meant."""
    lines = []
    if config.step_epsilon:
        lines.append("--step-epsilon reproduces an experiment, and gives no privacy guarantee. For one, use --dp.")
    if not (is_robust(config) or config.filter == "kardam"):
        return lines
    present = config.byzantine if config.max_delay else min(config.byzantine, config.clients_per_round)
    if config.aggregator == "mean" and config.pre_aggregator:
        lines.append("a pre-aggregator is meant to feed a robust rule, and --aggregator is mean.")
    elif present > config.tolerate:
        lines.append(f"there may be {present} hostile clients, more than --tolerate {config.tolerate}.")
    elif not config.tolerate and config.aggregator not in IGNORE_F:
        lines.append(
            f"with --tolerate 0, {config.aggregator} expects no hostile client. Say how many it must withstand."
        )
    return lines


def combinations_table() -> str:
    """What combines with what, as a Markdown table."""
    features = [REAL_SITES, *_declared(), SEVERAL_VECTORS]
    for name in ALGORITHMS.names:
        if needed := ALGORITHMS.load(name).needs:
            features.append(Feature(f"`--algorithm {name}`", needs=needed))
    lines = ["| Feature | Works only with | Does not combine with |", "|---|---|---|"]
    for feature in features:
        required = [other.name for other in features if set(other.offers) & set(feature.needs)]
        refused = [other.name for other in features if _clash(feature, other) or _clash(other, feature)]
        lines.append(f"| {feature.name} | {'; '.join(required)} | {'; '.join(refused)} |")
    return "\n".join(lines)


def _declared() -> list[Feature]:
    of_transforms = [TRANSFORMS.load(name).feature for name in TRANSFORMS.names]
    return [ROBUST_RULE, ATTACKERS, INFORMED_ATTACK, SEARCHING_ATTACK, DELAYS, FILTER, *of_transforms, *OF_SETTINGS]


def _features_of(config: Config) -> list[Feature]:
    return [feature for feature in _declared() if feature.is_on(config)]


def _have(features: Iterable[Feature], capability: Capability) -> bool:
    if capability in ON_OFFER:
        return any(capability in feature.offers for feature in features)
    return not any(capability in feature.rules_out for feature in features)


def _clash(one: Feature, other: Feature) -> bool:
    return any(capability in other.rules_out for capability in one.needs)
