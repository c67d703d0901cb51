"""Every setting, declared once. Flags, TOML keys, `--help` and the Python API all come from `Config`."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from fedminimax.config import data_needs as needs
from fedminimax.config import recipes, starting, stored, time_patterns, values
from fedminimax.config.aggregation import USUAL_FACTORS, defence_defaults, why_equal_weights
from fedminimax.config.catalog import (
    AGGREGATORS,
    ALGORITHMS,
    ALL_MODELS,
    ATTACKS,
    FEATURE_NETWORKS,
    PARTITIONS,
    PRE_AGGREGATORS,
    TASKS,
)
from fedminimax.config.conditions import (
    at_sites,
    both,
    data_is,
    either,
    equals,
    has_conventions,
    lists,
    may_scale_inputs,
    on,
    own,
)
from fedminimax.config.constraints import KINDS_OF_CONSTRAINT
from fedminimax.config.declaration import NOT_GIVEN, Group, Setting, read_flag
from fedminimax.config.privacy import check_privacy, fits_columns, usual_statistics_epsilon
from fedminimax.config.recodings import recodings
from fedminimax.config.roles import Role
from fedminimax.config.step_counts import count_or_range
from fedminimax.config.values import (
    AUTO,
    boolean,
    name_in,
    number,
    one_of,
    or_auto,
    part_in,
    positive_number,
    several,
    share,
    whole,
)
from fedminimax.errors import InputError

GAN_LOSSES = ("non_saturating", "relativistic", "hinge", "wgan_gp")
LOSSES = ("auc_square", "auc_margin", "partial_auc", "cross_entropy", "squared_error", "huber", *GAN_LOSSES)
CONSTRAINTS = tuple(KINDS_OF_CONSTRAINT)
RECIPES = ("tuned", "published", "cdma-paper", "cdma-code", "guerraoui", "codasca-cifar")
MAY_USE_INCEPTION = equals("feature_network", "auto", "inception")
HAS_IMAGE_FILES = data_is("images", "table", otherwise="the data is not read from image files")
ADAM, SGD = equals("optimiser", "adam"), equals("optimiser", "sgd")
ATTACKED, PRIVATE = on("byzantine"), equals("dp", "example", "client")
HAS_FACTOR = both(ATTACKED, either(equals("attack", *USUAL_FACTORS), own("attack")))
SEARCHES, BUCKETS = both(HAS_FACTOR, equals("attack_factor", "search")), lists("pre_aggregator", "bucketing")
DEFENDS = either(equals("aggregator", *AGGREGATORS.names[1:]), own("aggregator"), on("pre_aggregator"))
TOLERATES, FILTERS_UPDATES = either(DEFENDS, equals("filter", "kardam")), equals("filter", "zeno++", "kardam")
CENTERED, ZENO = equals("aggregator", "centered_clipping"), equals("filter", "zeno++")
SERVER_HAS_ROWS, NOISY = equals("filter", "zeno++", "server_only"), either(PRIVATE, on("step_epsilon"))
HAS_MOMENTUM = on("momentum", "server_momentum", "worker_momentum")
WEIGHTINGS = ("pooled", "equal", "samples")
WEIGHS = why_equal_weights
# A recipe's --clients-per-round for algorithms that ask everyone. The data settles how many that is.
EVERY_CLIENT = 2**31 - 1
FILTERS = ("none", "zeno++", "kardam", "server_only")
DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}

what = Group("What to train")
tuning = Group("Fine-tuning", "task", roles=Role.LEARNING)
gan = Group("GANs")
data = Group("Data")
table = Group("Tables", "task", needs.TABLE, roles=Role.LEARNING | Role.SUMMARISED)
judging = Group("Validation and comparison")
federation = Group("Clients")
steps = Group("Steps")
sending = Group("What clients send, and what they keep")
method = Group("Settings of some algorithms")
local = Group("Local optimiser, for every algorithm")
hostile = Group("Hostile clients")
privacy = Group("Differential privacy")
late = Group("Asynchronous training")
run = Group("Run")
job = Group("Where and for how long; a resumed run may change these", fixed=False)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run. Those left out come from the recipes for its task, dataset and algorithm.

    Each setting is a keyword and an attribute, named as its flag is, with `_` for `-`. `task`, `algorithm`, `dataset`
    and `model` may also be the class or function itself, as may an `aggregator`, `attack`, `partition`, `compress` and
    each of `metrics`. `dataset` also takes the rows themselves, and `model` a module, which is copied. A stored run can
    name only what can be imported.

    Methods:
        from_file(path, **overrides): Reads a TOML file, such as a run's `config.toml`.
        replace(**changes): Changes some settings, and works the defaults out anew.

    >>> config = Config(algorithm="codasca", clients=4)
    >>> config.algorithm, config.clients_per_round
    ('CODASCA', 4)
    >>> config.replace(clients=40).clients_per_round
    8
    """

    task: str = what(
        "auc",
        part_in(TASKS),
        "the game to play: a name, or file.py:Class",
        roles=Role.CODE | Role.TRAINS | Role.SUMMARISED | Role.NEVER_TUNED,
        built_in=TASKS,
    )
    task_args: Mapping[str, Any] = what(
        {}, values.keywords, "your own task's arguments, as in margin=2", roles=Role.STORED_IF_SET
    )
    base_task: str = what(
        "",
        values.optional(name_in(TASKS)),
        "whose defaults your task takes (default: its parent's)",
        when=own("task"),
        roles=Role.STORED_IF_SET,
    )
    algorithm: str = what(
        "CDMA_ONE",
        part_in(ALGORITHMS),
        "the federated algorithm: a name, or file.py:Class",
        roles=Role.CODE | Role.TRAINS,
        built_in=ALGORITHMS,
    )
    algorithm_args: Mapping[str, Any] = what(
        {}, values.keywords, "your own algorithm's settings, as in beta=0.9", roles=Role.STORED_IF_SET
    )
    base_algorithm: str = what(
        "",
        values.optional(name_in(ALGORITHMS)),
        "likewise, for your algorithm",
        when=own("algorithm"),
        roles=Role.STORED_IF_SET,
    )
    model: str | Callable[..., Any] = what(
        "mlp",
        values.model,
        "a name, timm/NAME, file.py:name or module:name",
        "task",
        roles=Role.CODE | Role.TRAINS | Role.LEARNING | Role.NETWORK | Role.LENT,
        built_in=ALL_MODELS,
    )
    model_args: Mapping[str, Any] = what(
        {}, values.keywords, "the model's arguments, as in hidden=64,32", "task", roles=Role.LEARNING | Role.LENT
    )
    model_output: str = what(
        "auto",
        one_of("auto", "logits"),
        "auto undoes a final sigmoid or softmax; logits never",
        "task",
        when=own("model"),
        roles=Role.LEARNING | Role.NETWORK,
    )
    scale_inputs: bool = what(
        True,
        boolean,
        "a built-in network that starts untrained scales arrays and images by the training rows",
        "task",
        when=may_scale_inputs,
        roles=Role.LEARNING | Role.NO_FLAG,
    )
    loss: str = what(LOSSES[0], one_of(*LOSSES), f"one of the task's: {', '.join(LOSSES)}", "task", roles=Role.NETWORK)
    margin: float = what(1, positive_number, "auc_margin: the margin m", "task", when=equals("loss", "auc_margin"))
    score: str = what("logit", one_of("logit", "sigmoid"), "auc: the loss is of the logit, or of its sigmoid", "task")
    prevalence: str = what(
        "weighted",
        one_of("weighted", "pooled"),
        "auc: p weighs clients as the mean does, or is pooled",
        "task",
        roles=Role.NO_FLAG,
    )
    score_start: float = what(0, share, "auc: where a and b, the mean scores of the two sides, start", "task")
    threat: str = what(
        "shared", one_of("shared", "pgd"), "robust: shared by all rows, or pgd for each", "task", roles=Role.YARDSTICK
    )
    radius: float = what(
        0, number(), "robust: the most that a pixel of [0, 1] is moved; 0 is no bound", "task", roles=Role.YARDSTICK
    )
    pgd_steps: int = what(5, whole(1, 1000), "pgd: the training attack's steps", "task", when=equals("threat", "pgd"))
    perturbation_penalty: float = what(
        0.001,
        number(0, 0.5),
        "shared: λ, the cost of perturbing the input",
        "task",
        when=equals("threat", "shared"),
        roles=Role.YARDSTICK,
    )
    constraint: str = what(
        CONSTRAINTS[0], one_of(*CONSTRAINTS), f"constrained: {', '.join(CONSTRAINTS)}", "task", roles=Role.YARDSTICK
    )
    protected: str = what(
        "",
        values.optional_text,
        "constrained: the groups' columns, which are no inputs",
        "task",
        when=needs.TABLE,
        roles=Role.COLUMNS | Role.SUMMARISED | Role.YARDSTICK,
    )
    slack: float = what(
        0.02,
        number(0, 1),
        "constrained: how far a group's rate may be from that of all",
        "task",
        roles=Role.NEVER_TUNED,
    )
    fair_groups: str = what(
        "classes",
        values.groups,
        "fair: classes, clients, or a table's column",
        "task",
        roles=Role.COLUMNS | Role.SUMMARISED | Role.YARDSTICK,
    )
    quantize: str = what(
        "none", one_of("none", "int8"), "int8 trains for export with 8-bit weights", "task", roles=Role.NETWORK
    )
    ema: float = what(0, number(0, 0.99999), "evaluate and save a moving average of the model with this decay a round")

    init: str = tuning(
        "",
        starting.starting_point,
        "start from a run, a .safetensors file, or timm/NAME on the hub",
        roles=Role.WEIGHTS,
        built_in=("",),
    )
    keep_split: bool = tuning(
        True, boolean, "test on no row that the run of --init has learnt from", when=on("init"), roles=Role.SUMMARISED
    )
    freeze: Sequence[str] = tuning(
        (), several(values.text), "backbone, or the layers to leave as they are", roles=Role.UNORDERED
    )
    batch_norm: str = tuning(
        "train",
        one_of("train", "frozen", "group"),
        "train, frozen statistics, or group norm",
        roles=Role.NETWORK | Role.LENT,
    )

    width: int = gan(
        0,
        whole(0, 4096),
        "channels of the outermost hidden layers; 0 keeps the model's own",
        "task",
        roles=Role.NETWORK | Role.LENT,
    )
    latent_size: int = gan(
        100, whole(1, 65_536), "how many noise values the generator takes", "task", roles=Role.NETWORK | Role.LENT
    )
    conditional: bool = gan(
        False, boolean, "give the generator and the discriminator the class", "task", roles=Role.NETWORK | Role.LENT
    )
    r1: float = gan(
        0, number(), "γ in γ/2·‖∇D(real)‖², a penalty for the discriminator; 0 is off", "task", roles=Role.NETWORK
    )
    r2: float = gan(0, number(), "the same on generated images", "task", roles=Role.NETWORK)
    spectral_norm: bool = gan(
        False, boolean, "divide the discriminator's weights by their spectral norms", "task", roles=Role.NETWORK
    )
    diff_augment: bool = gan(False, boolean, "the discriminator sees all images recoloured, shifted and cut", "task")
    feature_network: str = gan(
        "auto",
        values.feature_network,
        "classifier, random, inception, dinov2, timm/NAME",
        "task",
        roles=Role.YARDSTICK,
        built_in=FEATURE_NETWORKS,
    )
    inception_weights: str = gan(
        "",
        values.optional_file,
        "Inception's weights, instead of a download",
        "task",
        when=MAY_USE_INCEPTION,
        roles=Role.WEIGHTS | Role.LOCAL | Role.SITES_OWN,
    )
    score_samples: int = gan(
        5000,
        whole(10, 200_000),
        "generated rows or images to score, and at most as many real images",
        "task",
        roles=Role.YARDSTICK,
    )

    dataset: str = data(
        "digits",
        values.dataset,
        "a name, a file, a folder, or file.py:name",
        "task",
        roles=Role.CODE | Role.ROWS | Role.LEARNING | Role.LOCAL | Role.NEVER_TUNED,
    )
    data_dir: str = data(
        "data", values.path, "where named datasets are kept", "task", fixed=False, roles=Role.LEARNING | Role.SITES_OWN
    )
    cache_dir: str = data(
        None,
        values.path,
        "decoded images and features (default: ~/.cache/fedminimax)",
        fixed=False,
        roles=Role.NEVER_STORED | Role.SITES_OWN,
    )
    image_size: int = data(
        0,
        whole(0, 1024),
        "scale and centre-crop images to this side; 0 keeps theirs",
        "task",
        when=needs.IMAGES,
        roles=Role.LEARNING | Role.LENT | Role.SUMMARISED,
    )
    pixel_range: Sequence[float] = data(
        (),
        values.interval,
        "black and white in 16-bit images and DICOM, as in 0,4095",
        "task",
        when=needs.IMAGE_FILES,
        roles=Role.IMAGES | Role.LEARNING | Role.LENT | Role.SUMMARISED | Role.SITES_OWN,
    )
    whole_files: bool = data(
        True,
        boolean,
        "refuse files with further pages, bands or sheets",
        "task",
        when=HAS_IMAGE_FILES,
        fixed=False,
        roles=Role.READING | Role.LEARNING,
    )
    label: str = data(
        "",
        values.optional_text,
        "a column, or several: A,B,C (default: last)",
        "task",
        when=needs.LABEL_COLUMNS,
        roles=Role.COLUMNS | Role.LEARNING | Role.SUMMARISED | Role.YARDSTICK,
    )
    augment: bool = data(False, boolean, "shift and mirror training images at random", "task", roles=Role.LEARNING)
    positive: Sequence[str | int] = data(
        (),
        several(values.text),
        "labels, or 50-99 (default: 1 or yes)",
        "task",
        roles=Role.WORDS | Role.SUMMARISED | Role.YARDSTICK,
    )
    imratio: float = data(
        0, number(0, 0.999), "thin the training positives to this share; 0 is off", "task", roles=Role.SUMMARISED
    )
    window: int = data(
        32,
        whole(1, 1024),
        "CAN logs: consecutive frames in a sample",
        "task",
        when=needs.CAN_LOG,
        roles=Role.LEARNING | Role.SUMMARISED,
    )

    test_data: str = table(
        "",
        values.optional_file,
        "a table of test rows, instead of holding a fifth out",
        when=needs.TEST_FILE,
        roles=Role.ROWS | Role.LOCAL | Role.SITES_OWN | Role.YARDSTICK,
    )
    drop_columns: Sequence[str] = table(
        (), several(values.text), "columns that the model must not see", roles=Role.COLUMNS
    )
    client_column: str = table(
        "", values.optional_text, "each of its values is a client", roles=Role.COLUMNS | Role.NEVER_TUNED
    )
    group_column: str = table(
        "",
        values.optional_text,
        "rows that share its value stay in one split, fold and client",
        roles=Role.COLUMNS | Role.YARDSTICK,
    )
    split_column: str = table(
        "", values.optional_text, "says train, validation or test for each row", roles=Role.COLUMNS | Role.YARDSTICK
    )
    time_column: str = table(
        "",
        values.optional_text,
        "dates or numbers: the latest rows validate and test",
        roles=Role.COLUMNS | Role.YARDSTICK,
    )
    time_format: str = table(
        "auto",
        time_patterns.time_format,
        "the time column's strptime pattern, or number",
        when=needs.TIMES,
        roles=Role.SITES_OWN | Role.NEVER_TUNED,
    )
    image_column: str = table(
        "",
        values.optional_text,
        "holds the path of each row's image, which the model sees",
        when=needs.IMAGE_LIST,
        roles=Role.COLUMNS | Role.IMAGES,
    )
    image_root: str = table(
        "",
        values.optional_file,
        "where those paths start (default: the table's folder)",
        when=needs.LISTED_IMAGES,
        roles=Role.ROWS | Role.IMAGES | Role.LOCAL | Role.SITES_OWN,
    )
    categorical: Sequence[str] = table(
        (),
        several(values.text),
        "columns to read as categories, whatever they hold",
        when=needs.INPUT_COLUMNS,
        roles=Role.COLUMNS,
    )
    numeric: Sequence[str] = table(
        (),
        several(values.text),
        "columns to read as numbers; words in them are missing",
        when=needs.INPUT_COLUMNS,
        roles=Role.COLUMNS,
    )
    missing: Sequence[str] = table(
        (), several(values.text), "more values that mean missing, as in -999,chol=0", roles=Role.WORDS | Role.READING
    )
    recode: Sequence[str] = table(
        (),
        recodings,
        "this file's spellings as the others have them, as in sex:M=Male,F=Female",
        roles=Role.READING | Role.LOCAL | Role.STORED_IF_SET | Role.UNORDERED,
    )
    header: str = table(
        "auto", values.header, "yes, none, or the line that holds the column names", when=needs.GRID, roles=Role.READING
    )
    delimiter: str = table(
        "auto",
        values.name_or_mark(**DELIMITERS),
        f"one of: {', '.join(DELIMITERS)}",
        when=needs.TEXT_TABLE,
        roles=Role.READING,
    )
    decimal: str = table(
        "auto",
        values.name_or_mark(point=".", comma=","),
        "point or comma, where 1.234 may be either",
        roles=Role.READING,
    )
    date_order: str = table(
        "auto", one_of("auto", "dmy", "mdy"), "dmy or mdy, where 01/02/2024 may be either", roles=Role.READING
    )
    centuries: str = table(
        "nearest",
        one_of("nearest", "posix"),
        "posix reads a year of two digits as 1969 to 2068, as in a run that an earlier release began",
        roles=Role.NO_FLAG,
    )
    cell_rules: int = table(
        2,
        whole(1, 2),
        "1 reads no units, times of day or ARFF, and no date's level, as in a run that an earlier release began",
        roles=Role.NO_FLAG,
    )
    text_encoding: str = table(
        "", values.text_encoding, "of files that are not Unicode (default: cp1252)", when=needs.TEXT, roles=Role.READING
    )
    strict: bool = table(
        True,
        boolean,
        "refuse a label with both 1 and yes, and a patient in two splits",
        fixed=False,
        roles=Role.EXTENSIBLE,
    )
    fewest_rows: int = table(
        5, whole(2), "no statistic of a column that is saved or sent rests on fewer rows", when=needs.SUMMARIES
    )
    scaling: str = table(
        "robust", values.scaling, "robust, or standard: by mean and deviation alone", when=needs.FITTED_INPUTS
    )
    sheet: str = table(
        "",
        values.optional_text,
        "a workbook's sheet, by name or number (default: that with a table)",
        when=needs.WORKBOOK,
        roles=Role.WORDS | Role.READING,
    )
    train_rows: int = table(
        0, whole(0), "LIBSVM: the first so many rows train, and the rest test", when=needs.LIBSVM, roles=Role.YARDSTICK
    )
    standardise: bool = table(True, boolean, "LIBSVM: false keeps the features as they are", when=needs.LIBSVM)

    validation_share: float = judging(
        0,
        number(0, 0.9),
        "the share of the training rows held out to validate",
        "task",
        roles=Role.LEARNING | Role.SUMMARISED | Role.NEVER_TUNED,
    )
    max_fpr: float = judging(
        0,
        number(0, 0.999),
        "choose the model and its threshold by recall at this false-positive rate",
        "task",
        roles=Role.YARDSTICK,
    )
    choose_by: str = judging("task", one_of("task", "average_precision"), "task's metric, or average_precision", "task")
    patience: int = judging(
        0, whole(0), "stop after this many evaluations with no new best; 0 is off", fixed=False, roles=Role.DECIDES
    )
    folds: int | str = judging(
        0,
        values.folds,
        "cross-validate in this many folds; clients leaves each out",
        "task",
        roles=Role.LEARNING | Role.NEVER_TUNED,
    )
    fold: int = judging(
        0,
        whole(0, 1000),
        "run only this fold, counted from 1",
        "task",
        roles=Role.LEARNING | Role.STORED_IF_SET | Role.LOCAL | Role.NEVER_TUNED,
    )
    baselines: bool = judging(
        False, boolean, "also train on pooled data and on each client alone", "task", fixed=False, roles=Role.LEARNING
    )
    metrics: Sequence[str] = judging(
        (),
        values.functions,
        "more of them, each file.py:name, which is a Mean or a function of (outputs, targets)",
        "task",
        roles=Role.CODE | Role.LEARNING | Role.STORED_IF_SET,
    )
    only_client: str = judging(
        "", values.optional_text, "train on this client's rows alone", "task", roles=Role.LEARNING
    )

    clients: int = federation(20, whole(1, 10_000_000), "how many clients share the data")
    clients_per_round: int = federation(8, whole(1), "how many candidates each round draws")
    drop_ratio: float = federation(0, share, "in each phase, up to this share of the candidates does not answer")
    resample: bool = federation(False, boolean, "draw fresh candidates for each phase of a round")
    weighting: str = federation(
        "pooled", one_of(*WEIGHTINGS), "pooled: every row alike; equal; or samples", when=WEIGHS
    )
    near_sizes: str = federation(
        "by_rows",
        one_of("by_rows", "equal"),
        "equal weighs sites within 5% of each other alike, as in a run that an earlier release began",
        when=both(both(WEIGHS, equals("weighting", "pooled")), equals("partition", "natural")),
        roles=Role.NO_FLAG,
    )
    partition: str = federation(
        "label",
        part_in(PARTITIONS),
        "how rows are dealt: a name, or file.py:name",
        "task",
        roles=Role.CODE | Role.LEARNING,
    )
    similarity: float = federation(0, share, "label: the share of rows scattered at random", "partition")
    concentration: float = federation(0.5, number(1e-6), "dirichlet, quantity: lower is less even", "partition")
    classes_per_client: int = federation(2, whole(1), "shards: the classes that each client holds", "partition")
    partition_seed: int = federation(
        None,
        whole(0, 2**32 - 1),
        "seed of the partition (default: --seed)",
        "task",
        roles=Role.LEARNING | Role.NEVER_TUNED,
    )

    rounds: int = steps(200, whole(0), "communication rounds", fixed=False, roles=Role.DECIDES | Role.EXTENSIBLE)
    local_steps: int | str = steps(12, count_or_range, "steps that a client takes each round; 2:20 draws them")
    local_epochs: int = steps(0, whole(0, 10_000), "passes over a client's rows each round, instead of --local-steps")
    positive_share: float = steps(
        0, number(0, 0.9), "the least share of positives in a batch, which are then weighed down; 0 is off"
    )
    batch_size: int = steps(10, whole(1), "samples a step; a smaller client uses all its samples")
    primal_lr: float | str = steps(AUTO, or_auto(positive_number), "the primal player's local rate, or auto")
    dual_lr: float | str = steps(AUTO, or_auto(number()), "the dual player's, or auto; 0 holds it still", "task")
    server_lr: float = steps(1, positive_number, "the server's multiplier on the mean update")
    dual_server_lr: float = steps(0, number(), "the dual player's own such multiplier; 0 takes --server-lr")
    server_momentum: float = steps(0, share, "heavy-ball momentum on the aggregated updates")
    worker_momentum: float = steps(0, share, "each client keeps heavy-ball momentum on its updates, and sends that")

    compress: str = sending(
        "",
        values.compressor,
        "topk:0.05, randk:0.05, bits:4, lowrank:2 or file.py:Class",
        roles=Role.CODE | Role.TRAINS | Role.STORED_IF_SET,
        built_in=("",),
    )
    compress_args: Mapping[str, Any] = sending(
        {}, values.keywords, "your compressor's arguments", when=own("compress"), roles=Role.STORED_IF_SET
    )
    error_feedback: bool = sending(True, boolean, "clients send later what compression left out", when=on("compress"))
    secure_aggregation: bool = sending(
        False,
        boolean,
        "for serve: hide all but sums (default: from 3 sites on, unless a rule is robust)",
        when=at_sites,
    )
    personal: Sequence[str] = sending(
        (),
        several(values.text),
        "head, or the layers that stay with each client",
        roles=Role.UNORDERED | Role.STORED_IF_SET,
    )
    fine_tune_steps: int = sending(
        0,
        whole(0, 100_000),
        "each client's own steps after training, on its personal layers or on all",
        fixed=False,
        roles=Role.STORED_IF_SET | Role.EXTENSIBLE,
    )

    prox: float = method(0, number(), "strength of the pull towards the anchor", "algorithm")
    stage_steps: int = method(4000, whole(1), "local steps between moves of the anchor", "algorithm")
    stage_anchor: str = method("start", one_of("start", "mean"), "its start, or the last stage's mean", "algorithm")
    clip_value: float = method(0, number(), "bounds each element of the primal gradient; 0 is off", "algorithm")
    snapshot_rounds: int = method(1, whole(1), "rounds between snapshots of the primal player", "algorithm")
    step_exp: float = method(0, number(0, 10), "CDMA_ADA: rates fall as 1/(t+1)^this", "algorithm")
    alpha: float = method(0.9, number(), "weight of the newest field in a running estimate", "algorithm")
    dual_alpha: float = method(None, number(), "the dual player's alpha (default: --alpha)", "algorithm")
    alpha_exp: float = method(None, number(0, 20), "CDMA_ADA: alpha's exponent (default: 2 × --step-exp)", "algorithm")
    tracking_rate: float = method(0.5, positive_number, "Momentum_Local_SGDA, FESS_GDA: their β", "algorithm")
    server_beta1: float = method(0.9, number(0, 0.99999), "FedAdam: decay of the mean update", "algorithm")
    server_beta2: float = method(0.99, number(0, 0.99999), "FedAdam: decay of its mean square", "algorithm")
    server_tau: float = method(1e-3, positive_number, "FedAdam: τ; smaller is more adaptive", "algorithm")

    optimiser: str = local("sgd", one_of("sgd", "adam"), "sgd or adam; either forgets between rounds")
    beta1: float = local(0.9, number(0, 0.99999), "adam: decay of the mean direction", when=ADAM)
    beta2: float = local(0.999, number(0, 0.99999), "adam: decay of the mean square", when=ADAM)
    adam_epsilon: float = local(1e-8, positive_number, "adam: ε; a larger one is less adaptive", when=ADAM)
    momentum: float = local(0, share, "sgd: heavy-ball momentum", when=SGD)
    dampening: float = local(0, share, "the share of each new direction that momentum leaves out", when=HAS_MOMENTUM)
    clip: float = local(0, number(), "the largest norm of a step's direction, or under --dp of what it protects")
    l1: float = local(0, number(), "adds l1·‖w‖₁ to the loss, for the network's weights w", "task", roles=Role.LEARNING)
    l2: float = local(0, number(), "adds l2/2·‖w‖² to the loss", "task", roles=Role.LEARNING)
    weight_decay: float = local(
        0, number(), "shrinks w by rate × this each step, outside momentum", "task", roles=Role.LEARNING
    )
    warmup_rounds: int = local(0, whole(0), "rates rise linearly over this many rounds")
    decay_at: Sequence[int] = local(
        (), several(whole(0)), "rates shrink after these rounds, as in 100,150", roles=Role.UNORDERED
    )
    decay_factor: float = local(
        0.1, number(0, 1, exclusive=True), "the multiplier at each of --decay-at", when=on("decay_at")
    )
    decay_time: float = local(0, number(), "rates fall as 1/(1 + round/this); 0 is off")

    byzantine: int = hostile(0, whole(0), "how many of the clients attack")
    attack: str = hostile(
        "sign_flip",
        part_in(ATTACKS),
        "one of `list attacks`, or file.py:name",
        when=ATTACKED,
        roles=Role.CODE | Role.TRAINS,
    )
    attack_factor: float | str = hostile(0, values.factor, "a number, or search; 0 is the usual one", when=HAS_FACTOR)
    search_probes: int = hostile(16, whole(1, 1000), "how many factors a search tries each round", when=SEARCHES)
    aggregator: str = hostile(
        "mean",
        part_in(AGGREGATORS),
        "one of `list aggregators`, or file.py:name",
        roles=Role.CODE | Role.TRAINS,
        built_in=AGGREGATORS,
    )
    pre_aggregator: Sequence[str] = hostile((), several(name_in(PRE_AGGREGATORS)), "any of nnm, bucketing and arc")
    tolerate: int = hostile(None, whole(0), "f, the hostile to withstand (default: --byzantine, or 1)", when=TOLERATES)
    strata: bool = hostile(
        True, boolean, "apply the rule within groups of like clients, where they differ", when=DEFENDS
    )
    bucket_size: int = hostile(2, whole(1), "bucketing: replies in a bucket", when=BUCKETS)
    clip_radius: float = hostile(0, number(), "centered_clipping: τ; 0 takes the median distance", when=CENTERED)
    study: bool = hostile(None, boolean, "log each round's geometry (default: with an attack, a rule or step noise)")

    dp: str = privacy("none", one_of("none", "example", "client"), "example or client: what to protect")
    epsilon: float = privacy(
        0,
        number(0, 1e4),
        "ε, the budget of the whole run",
        when=PRIVATE,
        fixed=False,
        roles=Role.DECIDES | Role.EXTENSIBLE,
    )
    delta: float = privacy(
        1e-6, number(0, 0.5, exclusive=True), "δ; keep it below 1/rows, or 1/clients", when=NOISY, roles=Role.SUMMARISED
    )
    statistics_epsilon: float = privacy(
        None,
        number(0, 1e4),
        "its part for the statistics (default: a third; half with limits); 0 protects only the weights",
        when=PRIVATE,
        roles=Role.SUMMARISED,
    )
    privacy_seed: str = privacy("", values.optional_text, "makes the noise repeatable, so not private", when=PRIVATE)
    step_epsilon: float = privacy(0, number(0, 1e4), "Guerraoui et al.'s noise at each step; gives no guarantee")

    max_delay: int = late(0, whole(0, 10_000), "one update a round, from one of the last so many models; 0 is off")
    filter: str = late("none", one_of(*FILTERS), f"which updates the server takes: {', '.join(FILTERS)}")
    filter_rule: str = late(
        "code", one_of("code", "paper"), "as in its authors' code, or their paper", when=FILTERS_UPDATES
    )
    zeno_rho: float = late(None, number(), "zeno++: ρ, the cost of length (default: by --filter-rule)", when=ZENO)
    zeno_slack: float = late(None, number(), "zeno++: ε, the slack (default: by --filter-rule)", when=ZENO)
    server_batch_size: int = late(128, whole(2), "validation rows in the server's own field", when=SERVER_HAS_ROWS)
    refresh_every: int = late(10, whole(1), "rounds between the server's own fields", when=SERVER_HAS_ROWS)

    recipe: str = run("tuned", one_of(*RECIPES), f"whose defaults: {', '.join(RECIPES)}")
    conventions: int = run(
        3,
        whole(1, 3),
        "1 or 2 reads data and modules as for a run that an earlier release began",
        when=has_conventions,
        roles=Role.NO_FLAG,
    )
    seed: int = run(0, whole(0, 2**32 - 1), "seed of the model, cohorts and batches")
    precision: str = run("fp32", one_of("fp32", "bf16", "fp16"), "fp32, or autocast networks to bf16 or fp16")
    reply_precision: str = run("fp32", one_of("fp32", "bf16"), "bf16 halves the replies and the all-reduce")
    eval_every: int = run(10, whole(1), "rounds between evaluations")

    out: str | os.PathLike[str] | None = job(
        None, values.path, "the run folder (default: a new one under runs/)", roles=Role.NEVER_STORED
    )
    overwrite: bool = job(
        False, boolean, "replace the run that --out holds, instead of resuming it", roles=Role.NEVER_STORED
    )
    checkpoints: bool = job(True, boolean, "false saves none, so the run cannot be resumed")
    checkpoint_every: int = job(0, whole(0), "rounds between checkpoints; 0 goes by time alone")
    checkpoint_time: float = job(600, values.duration, "time between checkpoints, as in 90s or 10m; 0 is off")
    time_limit: float = job(0, values.duration, "save and stop after this long, as in 8h or 1-12:00:00; 0 is off")
    timeout: float = job(600, values.duration, "how long a rank waits for the others before it gives up")
    charts: bool = job(True, boolean, "false draws none, which saves a short run a second or two")
    quiet: bool = job(False, boolean, "print nothing but warnings and errors", roles=Role.NEVER_STORED)
    device: str = job("auto", one_of("auto", "cpu", "cuda"), "auto, cpu or cuda", roles=Role.SITES_OWN)
    fuse: bool = job(True, boolean, "step clients together, and keep a frozen backbone's outputs, where possible")
    cuda_graphs: bool = job(False, boolean, "on a GPU, replay each pass as a CUDA graph, where possible")
    client_memory: int = job(128, whole(0), "MiB of client state held in memory over all ranks; the rest spills")

    given: frozenset[str] = field(init=False, repr=False, compare=False)
    """The names of the settings that the user chose."""
    _files: Mapping[str, str] = field(init=False, repr=False, compare=False)
    """The file that each setting was read from, if any."""

    def __post_init__(self) -> None:
        passed = {name: getattr(self, name) for name in SETTINGS}
        given = _read({name: value for name, value in passed.items() if value is not NOT_GIVEN and value is not None})
        defaults = {name: setting.default for name, setting in SETTINGS.items() if setting.default is not None}
        lent = starting.lent_settings(given, SETTINGS)
        tuned = recipes.settings_for(defaults, lent | given)
        tuned |= lent
        resolved = _read(defaults | tuned) | given
        resolved["model_args"] = tuned.get("model_args", {}) | resolved["model_args"]
        vars(self).update(_derived_defaults(resolved) | resolved, given=frozenset(given), _files={})
        if "local_steps" in given and "local_epochs" not in given:
            vars(self).update(local_epochs=0)
        self._fit_cohort()
        self._check_combinations()

    @property
    def task_kind(self) -> str:
        """The built-in task that this one is or extends. Empty for a user's task that extends none."""
        return self.task if self.task in TASKS else self.base_task

    @property
    def fits_encoding(self) -> bool:
        """Whether the encoding of the inputs is fitted to the rows, as a table's is."""
        return fits_columns(vars(self))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], /, **overrides: Any) -> Self:
        """The settings of a TOML file, such as a run's `config.toml`. `overrides` win over the file."""
        from_file = stored.read(Path(path), SETTINGS)
        try:
            from_file = _read({name: value for name, value in from_file.items() if name not in overrides})
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        config = cls(**from_file, **overrides)
        vars(config).update(_files=dict.fromkeys(from_file, str(path)))
        return config

    def replace(self, **changes: Any) -> Self:
        """The given settings with `changes`. Unlike `dataclasses.replace`, this works the defaults out anew."""
        config = type(self)(**{name: getattr(self, name) for name in self.given} | changes)
        vars(config).update(_files={name: file for name, file in self._files.items() if name not in changes})
        return config

    def settled(self, **found: Any) -> Self:
        """These settings with values that only the data could settle. They are checked, and do not count as given."""
        result = copy.copy(self)
        vars(result).update(_read(found))
        result._check_combinations()
        return result

    def _check_combinations(self) -> None:
        if self.time_column and (self.split_column or self.test_data or self.folds):
            raise InputError("--time-column splits the rows. Leave --split-column, --test-data and --folds out.")
        if self.folds == 1:
            raise InputError("--folds 1 leaves nothing to train on. Give 2 or more.")
        if "fold" in self.given and not self.fold:
            raise InputError("--fold counts from 1. Leave it out to run all the folds.")
        if self.local_epochs and isinstance(self.local_steps, str):
            raise InputError("--local-epochs and a range of --local-steps both set each client's steps. Give one.")
        if self.baselines and self.only_client:
            raise InputError("--only-client is one of the runs that --baselines makes. Leave one of the two out.")

    def _fit_cohort(self) -> None:
        if self.max_delay and "clients_per_round" not in self.given:
            vars(self).update(clients_per_round=1)
        if self.clients_per_round <= self.clients or self.clients_per_round == EVERY_CLIENT:
            return
        if "clients_per_round" not in self.given:
            vars(self).update(clients_per_round=self.clients)
        elif "clients" not in self.given:
            vars(self).update(clients=self.clients_per_round)
        else:
            raise InputError(
                f"--clients-per-round {self.clients_per_round} is more than the {self.clients} clients. "
                "Lower it, or raise --clients."
            )


SETTINGS: dict[str, Setting] = {f.name: f.metadata["setting"] for f in fields(Config) if f.metadata}


def with_role(roles: Role) -> tuple[str, ...]:
    """Return the names of the settings that have any of these roles."""
    return tuple(name for name, setting in SETTINGS.items() if setting.roles & roles)


READING_SETTINGS = with_role(Role.READING)
IMAGE_SETTINGS = with_role(Role.IMAGES)
NEW_ROW_SETTINGS = (*READING_SETTINGS, *IMAGE_SETTINGS)


def unmet_needs(config: Any) -> dict[str, needs.Need]:
    declared = {name: setting.when for name, setting in SETTINGS.items()}
    return {name: need for name, need in declared.items() if isinstance(need, needs.Need) and need(config)}


def unhonoured(config: Any) -> dict[str, needs.Need]:
    """Return the settings that would change what a run computes, if only its data had what they need."""
    return {name: need for name, need in unmet_needs(config).items() if SETTINGS[name].fixed}


def asks_for(config: Config, name: str) -> bool:
    """A default asks for nothing, as in a stored config.toml."""
    return name in config.given and getattr(config, name) != SETTINGS[name].default


def check_companions(config: Config) -> None:
    """Refuse a setting that lacks another which it needs.

    `Config` does not check this, since a command that carries a run on may leave out what the run has stored.
    """
    if isinstance(config.folds, int) and config.fold > config.folds:
        raise InputError(f"--fold {config.fold} needs --folds of at least {max(2, config.fold)}. Give or raise it.")
    if config.dp != "none":
        check_privacy(config)


def check_honoured(config: Config) -> None:
    """Refuse a given setting that the data cannot honour."""
    for name, need in unhonoured(config).items():
        if asks_for(config, name):
            fault = need.fault(name, Path(config.dataset).name)
            file = config._files.get(name)
            raise InputError(
                f"{fault} Remove the line that sets {name} from {file}." if file else f"{fault} {need.fix}"
            )


def _read(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: read_flag(name, SETTINGS[name].reader, value) for name, value in settings.items()}


def _derived_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "partition_seed": settings["seed"],
        "dual_alpha": settings["alpha"],
        "alpha_exp": 2 * settings["step_exp"],
        "cache_dir": values.path(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fedminimax")),
        **defence_defaults(settings),
        "statistics_epsilon": usual_statistics_epsilon(settings),
        "out": None,
    }
