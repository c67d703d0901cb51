"""Refusing a study that no data could make work, before any site is kept waiting.

The study is built once on a trial schema, so it meets the very checks that the real one will. What depends on the data
is left out of that trial: the labels, trained weights, and code that may fit one shape of sample only.
"""

import math
from collections.abc import Sequence

from fedminimax.algorithms import Algorithm
from fedminimax.config import Config
from fedminimax.config.catalog import ALGORITHMS, ALL_MODELS, GANS, GENERATED_BY, TASKS
from fedminimax.config.user_code import check_call, load, load_class
from fedminimax.data.specs import DataSpec
from fedminimax.distributed.connect import connect
from fedminimax.distributed.rank import Launch
from fedminimax.errors import InputError
from fedminimax.federation.capabilities import Capability
from fedminimax.federation.compatibility import HALF_REPLIES
from fedminimax.models.building import ModelSpec, check_model
from fedminimax.models.fine_tuning import read_init
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.agreement import dataset_of, partition_of, pooling_of
from fedminimax.tasks import Task
from fedminimax.training.build import assemble_dealt, build_algorithm
from fedminimax.training.trial_settings import TRIAL_KIND, for_any_data, trial_shape

ROWS_OF_A_CLASS = {"train": 500, "validation": 50, "test": 50}


def preflight(config: Config, sites: Sequence[str]) -> None:
    if config.secure_aggregation and HALF_REPLIES.is_on(config):
        raise InputError(HALF_REPLIES.needs[Capability.SHORT_REPLIES])
    if config.task in TASKS:
        check_model(ModelSpec.of(config))
    else:  # It may call its model in any way.
        check_call("task", load_class(TASKS, config.task, Task), config.task_args, config, None)
        build_algorithm(load_class(ALGORITHMS, config.algorithm, Algorithm), config)
        if ":" in str(config.model):
            load(str(config.model))
    agreement = _made_up(sites, trial_shape(config))
    _build(for_any_data(config), agreement)
    if config.init:
        read_init(config.init)
    if config.out:
        RunFolder(FolderSpec.of(config), Launch()).close()


def check_with_layout(config: Config, draft: pb.Agreement, sites: Sequence[str]) -> None:
    """Refuse what the sites' columns or samples rule out. A site tells its summary once, so this comes before."""
    columns = pooling_of(draft, DataSpec.of(config)).trial_columns()
    if columns is None:
        return
    agreement = _made_up(sites, trial_shape(config))
    agreement.plan.features.extend(pb.Feature(**column) for column in columns)
    agreement.kind = draft.kind
    agreement.survey.CopyFrom(draft.survey)
    # Otherwise the data chooses the model, or the trial would have another in its place.
    is_settled = "model" in config.given or (config.model in GANS and len(draft.survey.layout.shape) == 3)
    if is_settled and str(config.model) in ALL_MODELS and config.model not in GENERATED_BY and config.task in TASKS:
        own = {name: getattr(config, name) for name in ("freeze", "personal", "batch_norm")}
        _build(for_any_data(config).replace(**own), agreement)


def _build(config: Config, agreement: pb.Agreement) -> None:
    trial = terms.settings_of(agreement, config)
    spec = DataSpec.of(trial)
    if spec.columns.needs.label == "number":
        for _ in range(math.prod(agreement.survey.layout.target_shape)):
            agreement.plan.targets.add(deviation=1)
    assemble_dealt(trial, connect(config.device), dataset_of(agreement, spec), partition_of(agreement))


def _made_up(sites: Sequence[str], shape: tuple[int, ...]) -> pb.Agreement:
    def labels(times: int) -> list[pb.Label]:
        return [pb.Label(name=name, **{part: times * rows for part, rows in ROWS_OF_A_CLASS.items()}) for name in "01"]

    plan = pb.Plan(sites=sites, classes=labels(len(sites)))
    founders = dict.fromkeys(sites, pb.Summary(labels=labels(1)))
    survey = pb.Survey(layout=pb.Layout(shape=shape, is_pixels=True))
    return pb.Agreement(kind=TRIAL_KIND, survey=survey, plan=plan, founders=founders)
