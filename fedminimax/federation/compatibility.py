"""What combines with what. Components declare their features, and a run's features are checked here, and only here."""

import math
from collections.abc import Iterable

from fedminimax.compute.engine import Engine
from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust
from fedminimax.config.catalog import TRANSFORMS
from fedminimax.config.code_digests import is_own
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.settings import check_companions
from fedminimax.errors import InputError
from fedminimax.federation.aggregators.defence import ROBUST_RULE, Defence
from fedminimax.federation.aggregators.filters import FILTER, SERVERS_FIELD
from fedminimax.federation.aggregators.strata import BLIND_PARTITIONS
from fedminimax.federation.aggregators.summed import SECURE_AGGREGATION
from fedminimax.federation.capabilities import ON_OFFER, OUTSIDE_EPSILON, Capability, Feature, Switch
from fedminimax.federation.simulation.attacks import ATTACKERS, INFORMED_ATTACK, SEARCHING_ATTACK
from fedminimax.federation.simulation.delays import DELAYS

IGNORE_F = ("mean", "median", "geometric_median", "centered_clipping")
DEALS_BY_LABELS = ("label", "dirichlet", "shards")
MOST_SUBSETS = 200_000

# No setting turns these two on. The sites name the first, and a dry run of the algorithm finds the second.
REAL_SITES = Feature("real sites", rules_out=[Capability.SIMULATION])
SEVERAL_VECTORS = Feature("an algorithm with variates or several phases", rules_out=[Capability.ONE_UPDATE])
# Only a new study is checked for this one, so that a masked one which began with it goes on as it began.
HALF_REPLIES = Feature(
    "`--reply-precision bf16`",
    lambda reply_precision: reply_precision == "bf16",
    {
        Capability.SHORT_REPLIES: "a masked value takes 32 bits whatever its precision, so --reply-precision bf16 "
        "would save nothing. Leave it out, or give --secure-aggregation false."
    },
)


def _simulated_only(name: str, when: Switch, why: str) -> Feature:
    return Feature(f"`{name}`", when, {Capability.SIMULATION: f"{name} {why}."})


def _not_private(name: str, when: Switch, refusal: str) -> Feature:
    return Feature(name, when, {Capability.EXACT_DATA: refusal})


def _by_exact_rows(name: str, when: Switch, why: str) -> Feature:
    return Feature(name, when, {Capability.EXACT_STATISTICS: why + OUTSIDE_EPSILON})


# The features that are a matter of settings alone, with no component of the federation to declare them.
OF_SETTINGS = (
    Feature("`--dp example`", lambda dp: dp == "example", rules_out=[Capability.EXACT_DATA, Capability.CHOSEN_BATCHES]),
    Feature(
        "`--dp` without `--statistics-epsilon 0`",
        lambda dp, statistics_epsilon: dp != "none" and statistics_epsilon,
        rules_out=[Capability.EXACT_STATISTICS],
    ),
    Feature("`--optimiser adam`", lambda optimiser: optimiser != "sgd", rules_out=[Capability.PLAIN_STEPS]),
    Feature("`--precision` bf16, fp16", lambda precision: precision != "fp32", rules_out=[Capability.FULL_PRECISION]),
    Feature(
        "`--weighting` pooled, samples", lambda weighting: weighting != "equal", rules_out=[Capability.EQUAL_WEIGHTS]
    ),
    Feature(
        "a range of `--local-steps`",
        lambda local_steps: isinstance(local_steps, str),
        rules_out=[Capability.EQUAL_STEPS],
    ),
    Feature(
        "`--local-epochs`",
        "local_epochs",
        {
            Capability.CHOSEN_BATCHES: "the ε of --dp example holds if each batch is drawn independently of the "
            "others, so there are no epochs. Give --local-epochs 0."
        },
        rules_out=[Capability.EQUAL_STEPS],
    ),
    Feature(
        "`--max-delay` with unequal steps",
        lambda max_delay, local_steps, local_epochs: max_delay and (isinstance(local_steps, str) or local_epochs),
        rules_out=[Capability.MEAN_STEPS],
    ),
    Feature(
        "`--compress`",
        "compress",
        {
            Capability.SHORT_REPLIES: "a masked reply is as long as the model, so --compress would save nothing. "
            "Leave it out, or give --secure-aggregation false."
        },
    ),
    Feature(
        "`--study`",
        "study",
        {Capability.SINGLE_REPLIES: "--study logs single replies, which masks hide. Give --study false."},
    ),
    Feature(
        "`--quantize`",
        lambda quantize: quantize != "none",
        {
            Capability.EXACT_DATA: "--quantize learns ranges from the largest values in each layer. One row can move "
            "those without bound, so no noise of --dp hides it. Leave --quantize out.",
            Capability.FULL_PRECISION: "--quantize imitates the exact sums of integer kernels, which 16-bit floats "
            "would round. Give --precision fp32, or leave --quantize out.",
        },
    ),
    Feature(
        "`--task fair --fair-groups clients`",
        lambda task_kind, fair_groups: task_kind == "fair" and fair_groups == "clients",
        offers=[Capability.CLIENT_WEIGHTS],
    ),
    _not_private(
        "`--step-epsilon`",
        "step_epsilon",
        "--step-epsilon does not add up the ε of its steps, so it gives no guarantee, and --dp adds noise of its own. "
        "Give --step-epsilon 0.",
    ),
    _not_private(
        "`--baselines`",
        "baselines",
        "--baselines trains on the same rows again, and the ε of all those runs would add up. Give --baselines false.",
    ),
    _not_private(
        "`--folds` without `--fold`",
        lambda folds, fold: folds and not fold,
        "--folds trains on the same rows again, and the ε of all its runs would add up. Give --fold 1 for one fold.",
    ),
    _not_private(
        "`--partition shared`",
        lambda partition: partition == "shared",
        "--partition shared gives each row to every client, and the ε of all its copies would add up. "
        "Give --partition iid.",
    ),
    _by_exact_rows(
        "`--patience`",
        "patience",
        "--patience stops by the exact validation figures. One validation row can change which evaluation is best, and "
        "so the number of rounds, and no noise is added to that number",
    ),
    _by_exact_rows(
        f"`--partition` {', '.join(DEALS_BY_LABELS)} or file.py:name, of your own data",
        # The named datasets are public.
        lambda partition, dataset: (partition in DEALS_BY_LABELS or is_own(partition)) and kind_of(dataset) != "named",
        "the noise is sized for a change to one row, and --partition {partition} lets one row's label move other rows "
        "between clients",
    ),
    _by_exact_rows(
        "`--imratio`", "imratio", "--imratio keeps a number of rows that tells the exact count of negatives"
    ),
    Feature(
        "`--task constrained` under `--dp client`",
        lambda task_kind, dp: task_kind == "constrained" and dp == "client",
        {
            Capability.EXACT_STATISTICS: "--task constrained limits rates over rows, and one client may hold all the "
            "rows of a rate, so noise that hides a client would hide the rate. Give --dp example, or declare all but "
            "the training public with --statistics-epsilon 0."
        },
    ),
    _by_exact_rows(
        "`--choose-by`",
        lambda choose_by: choose_by != "task",
        "--choose-by picks a model by the exact validation scores. One validation row can change the pick, and no "
        "noise is added to it",
    ),
    _by_exact_rows(
        "`--time-column`",
        "time_column",
        "the noise is sized for a change to one row, and --time-column lets one row move others between the splits",
    ),
    Feature(
        "`--positive-share`",
        "positive_share",
        {
            Capability.CHOSEN_BATCHES: "--positive-share draws some rows more often, and under --dp example a row's "
            "ε grows with its chance of being drawn. Give --positive-share 0."
        },
    ),
    _simulated_only(
        "--task saddle",
        lambda task_kind: task_kind == "saddle",
        "makes up its own clients, and reads no data. Simulate it",
    ),
    _simulated_only(
        "--partition",
        lambda partition, given: "partition" in given and partition != "natural",
        "deals rows anew, and a site's rows stay where they are. Leave it out",
    ),
    _simulated_only(
        "--folds",
        "folds",
        "needs each site's statistics for every fold, and the difference of two such sets can give rows away. "
        "Cross-validate in simulation, and leave it out here",
    ),
    _simulated_only("--only-client", "only_client", "is what each site does by itself at the end. Leave it out"),
    _simulated_only(
        "--client-column",
        "client_column",
        "deals rows to simulated clients, and each site is one client. Leave it out, and give --drop-columns "
        "{client_column}",
    ),
    Feature(
        "`--task constrained` with `--personal` or `--fine-tune-steps`",
        lambda task_kind, personal, fine_tune_steps: task_kind == "constrained" and (personal or fine_tune_steps),
        {
            Capability.SIMULATION: "--task constrained limits rates over all sites' rows together. Those would not "
            "hold once each site changes its own model, even if each kept them at home. Leave --personal and "
            "--fine-tune-steps out."
        },
    ),
    Feature(
        "`--imratio` without `--positive`",
        lambda imratio, positive: imratio and not positive,
        {
            Capability.SIMULATION: "each site thins its rows to --imratio before the rarer label is known, since "
            "statistics from before and after would show the rows in between. Give --positive, as in --positive 1."
        },
    ),
    Feature(
        "`--dp client` without `--statistics-epsilon 0`",
        lambda dp, statistics_epsilon: dp == "client" and statistics_epsilon,
        {
            Capability.SIMULATION: "the encoding and the scores come from each site's own statistics, which --dp "
            "client cannot hide at real sites: noise that hides all of a site's rows is as large as its statistics. "
            "Declare them public with --statistics-epsilon 0, or use --dp example."
        },
    ),
)


def check(config: Config, *more: Feature) -> None:
    """Refuse a run in which a feature lacks what it needs. `more` are features that no setting turns on."""
    check_companions(config)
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
    """Refuse what only the task and its model can show to be wrong."""
    task = engine.game.task
    if config.byzantine and config.attack == "label_flip" and not task.learns_labels:
        raise InputError(f"--task {config.task} does not learn from labels, so none can be flipped. Change --attack.")
    if (config.personal or config.fine_tune_steps) and (task.is_adversarial or "dataset" not in task.settings):
        raise InputError(
            f"--task {config.task} is not judged on held-out rows, so no client can be judged on its own. "
            "Leave --personal and --fine-tune-steps out."
        )
    if has(config, Capability.EXACT_DATA):
        return
    # By the settings alone, since even a refusal that depended on the labels would tell of them.
    if config.strata and is_robust(config) and config.partition not in BLIND_PARTITIONS and task.told_apart():
        raise InputError(
            "a robust rule needs strata where few clients hold a label, and under --dp they would give the labels "
            "away. Give --aggregator mean with no --pre-aggregator, or --strata false if most clients hold every label."
        )
    if engine.game.batch_norms:
        raise InputError(
            "one row can move BatchNorm's statistics without bound, so no noise of --dp hides it. "
            "Give --batch-norm group, or frozen."
        )
    if buffers := list(engine.learning_buffers()):
        raise InputError(
            f"the buffer {buffers[0]} learns from the rows outside the gradients, which alone --dp clips. "
            "Use a layer without such state."
        )
    if engine.changing_frozen:
        raise InputError(
            f"a pass rewrites the frozen weight {engine.changing_frozen[0]} outside the gradients, which alone --dp "
            "clips. Train it, or drop its max_norm."
        )


def check_counts(config: Config, clients: int, cohort: int) -> None:
    """Refuse too few clients or replies. The settings of a resumed run and the number of clients must be known."""
    defence, f = Defence.of(config), config.tolerate
    if config.epsilon and config.dp == "none":
        raise InputError("--epsilon alone protects nothing. Add --dp example or --dp client, or give --epsilon 0.")
    if config.byzantine >= clients:
        raise InputError(f"--byzantine {config.byzantine} leaves none of the {clients} clients honest. Lower it.")
    if config.filter == "kardam" and clients <= 3 * f:
        raise InputError(
            f"kardam needs more than {3 * f} clients to tolerate {f}, and there are {clients}. "
            f"Give --tolerate {(clients - 1) // 3}, or use --filter zeno++."
        )
    fewest = defence.after_drop_outs(cohort)
    if defence.is_robust and (problem := defence.shortage(fewest, f)):
        dropping = " after drop-outs" if fewest < cohort else ""
        fixes = ", or ".join(defence.ways_to_enough_replies(clients, cohort))
        raise InputError(f"{problem}, and a round may have {fewest} replies{dropping}. Give {fixes}.")
    rows = defence.rows_left(cohort)
    if config.aggregator in ("mda", "brute") and math.comb(rows, f) > MOST_SUBSETS:
        raise InputError(
            f"mda would compare more than {MOST_SUBSETS:,} subsets to leave {f} of {rows} replies out. "
            "Lower --clients-per-round or --tolerate, or use multi_krum."
        )


def caveats(config: Config) -> list[str]:
    """Return warnings of combinations that run, but may not do what was meant."""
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


def declared_features() -> list[Feature]:
    of_transforms = [TRANSFORMS.load(name).feature for name in TRANSFORMS.names]
    attacks = [ATTACKERS, INFORMED_ATTACK, SEARCHING_ATTACK]
    return [SECURE_AGGREGATION, ROBUST_RULE, *attacks, DELAYS, FILTER, SERVERS_FIELD, *of_transforms, *OF_SETTINGS]


def _features_of(config: Config) -> list[Feature]:
    return [feature for feature in declared_features() if feature.is_on(config)]


def _have(features: Iterable[Feature], capability: Capability) -> bool:
    if capability in ON_OFFER:
        return any(capability in feature.offers for feature in features)
    return not any(capability in feature.rules_out for feature in features)
