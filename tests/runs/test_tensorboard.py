"""What TensorBoard shows first, read back from the event files by TensorBoard's own backend."""

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups

from fedminimax import Config, train
from tests.support import CHECKOUT

OWN_TASK = f"{CHECKOUT}/examples/task.py:HardestClasses"
OWN_ALGORITHM = f"{CHECKOUT}/examples/algorithm.py:ServerMomentum"


@pytest.mark.parametrize(
    ("task", "metric"),
    [("auc", "auc"), ("robust", "robust_accuracy"), ("saddle", "distance"), (OWN_TASK, "worst_accuracy")],
    ids=["auc", "robust", "saddle", "own"],
)
def test_the_first_chart_is_the_tasks_metric_also_after_resuming(task, metric):
    train(Config(task=task, rounds=1, eval_every=1, out="run"))
    result = train(Config(task=task, rounds=2, eval_every=1, out="run"))
    events = EventAccumulator("run").Reload()
    first = min(events.Tags()["scalars"] + events.Tags()["images"])
    assert first == f"0_metric/{metric}"
    assert [event.value for event in events.Scalars(first)] == pytest.approx([row[metric] for row in result.metrics])


def test_hparams_starts_with_what_varies_and_gives_each_argument_a_column():
    config = Config(task=OWN_TASK, algorithm=OWN_ALGORITHM, rounds=0, validation_share=0.1)
    for name, beta, most, hidden in (("a", 0.5, 2, "8,4"), ("b", 0.9, 4, "16,4")):
        arguments = {"algorithm_args": f"beta={beta}", "task_args": f"most={most}", "model_args": f"hidden={hidden}"}
        train(config.replace(**arguments, out=f"runs/{name}"))
    runs = EventMultiplexer().AddRunsFromDirectory("runs").Reload()
    backend = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(runs, "runs")))

    experiment = get_experiment.Handler(RequestContext(), backend, "", api_pb2.GetExperimentRequest()).run()
    varying = ["algorithm_args.beta", "model_args.hidden", "task_args.most"]
    assert [column.name for column in experiment.hparam_infos[:3]] == varying
    assert [column.name for column in experiment.hparam_infos if column.differs] == varying
    first_metrics = {metric.name.tag for metric in experiment.metric_infos[:2]}
    assert first_metrics == {"0_metric/worst_accuracy", "0_metric/val_worst_accuracy"}

    request = api_pb2.ListSessionGroupsRequest(slice_size=2, allowed_statuses=api_pb2.Status.values())
    rows = list_session_groups.Handler(RequestContext(), backend, "", request).run().session_groups
    assert {row.name: row.hparams["algorithm_args.beta"].number_value for row in rows} == {"a": 0.5, "b": 0.9}
    assert [row.hparams["model_args.hidden"].string_value for row in rows] == ["8,4", "16,4"]
