"""Rows that are given from Python. All of them are synthetic."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fedminimax import Config, Evaluation, InputError, Losses, Task, load, train
from fedminimax.cli import main
from tests.datasets import Jittered, jittered_clients, rows
from tests.support import assert_same_run, build, gap, play, weights

SHORT = {"rounds": 2, "local_steps": 2, "clients_per_round": 2}
X, Y = rows()


class Listed(torch.utils.data.Dataset):
    def __init__(self, row, count=None):
        self.row, self.count = row, len(Y) if count is None else count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return self.row(number)


@pytest.mark.parametrize(
    "given",
    [
        (X, Y),
        [X.double().numpy(), Y.numpy()],
        (X.tolist(), Y.tolist()),
        {"x": X, "y": Y},
        TensorDataset(X, Y),
        Listed(lambda n: (X[n], Y[n])),
        Listed(lambda n: {"features": X[n].tolist(), "label": int(Y[n])}),
    ],
    ids=["tensors", "arrays", "lists", "dictionary", "TensorDataset", "Dataset", "rows as dictionaries"],
)
def test_every_form_trains_and_predicts_as_the_archive_does(given):
    np.savez("rows.npz", x=X, y=Y)
    train(Config(dataset="rows.npz", out="file", **SHORT))
    train(Config(dataset=given, out="given", **SHORT))
    assert_same_run("given", "file")
    assert load("given").predict(given).equals(load("file").predict("rows.npz"))


@pytest.mark.parametrize(
    "wrap", [lambda x, y: (x, y), TensorDataset, lambda x, y: Listed(lambda n: (x[n], y[n]), len(y))]
)
def test_one_for_each_client_and_for_each_split(wrap):
    names = np.repeat(["a", "b"], [60, 90])
    np.savez("rows.npz", x=X[:150], y=Y[:150], client=names, x_test=X[150:], y_test=Y[150:])
    train(Config(dataset="rows.npz", out="file", **SHORT))
    first, second, test = wrap(X[:60], Y[:60]), (X[60:150], Y[60:150]), wrap(X[150:], Y[150:])
    for out, clients in {"named": {"a": first, "b": second}, "listed": [first, second]}.items():
        assert train(Config(dataset={"train": clients, "test": test}, out=out, **SHORT)).config.clients == 2
        assert_same_run(out, "file")


def frame():
    ward = np.array(["eyes", "heart", None], dtype=object)[np.arange(len(Y)) % 3]
    return {"dose": X[:, 0].double().numpy(), "age": X[:, 1].double().numpy(), "ward": ward.tolist(), "ill": Y.numpy()}


@pytest.mark.parametrize("kind", [pl.DataFrame, pd.DataFrame, pl.LazyFrame])
def test_a_data_frame_is_read_as_its_file_would_be(kind):
    pl.DataFrame(frame()).write_parquet("rows.parquet")
    train(Config(dataset="rows.parquet", out="file", **SHORT))
    features = kind({name: column for name, column in frame().items() if name != "ill"})
    for out, given in {"whole": kind(frame()), "apart": (features, Y)}.items():
        train(Config(dataset=given, out=out, **SHORT))
        assert_same_run(out, "file")
    assert load("whole").predict(features)["score"].equals(load("file").predict("rows.parquet")["score"])


def test_frames_for_each_client_and_for_the_test():
    whole = pd.DataFrame(frame())
    parts = build(dataset={"train": {"east": whole[:70], "west": whole[70:150]}, "test": whole[150:]})
    assert (parts.partition.names.tolist(), len(parts.task.dataset.test)) == (["east", "west"], 50)


def test_a_dataset_is_loaded_as_needed_and_transformed_anew_in_each_step():
    given = Jittered(1000)
    parts = build(dataset=given, algorithm="FedAvg", clients=4, partition="iid", batch_size=5, **SHORT)
    given.loaded.clear()
    play(parts)
    assert len(given.loaded) == 2 * 2 * 2 * 5
    data, row = parts.task.dataset, torch.tensor([[3]])
    first, again, later = (data.train.drawn(row, (0, 0, "train 1"), [step]) for step in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, later)
    assert torch.equal(data.test.inputs(slice(0, 9))[4:], data.test.inputs(slice(4, 9)))


def test_random_transforms_resume_to_the_bit_and_leave_the_global_generators_alone():
    settings, state = {"local_steps": 2, "eval_every": 2}, torch.get_rng_state()
    train(Config(dataset=jittered_clients(), rounds=4, out="whole", **settings))
    for rounds in (2, 4):
        train(Config(dataset=jittered_clients(), rounds=rounds, out="resumed", **settings))
    assert_same_run("resumed", "whole")
    assert torch.equal(torch.get_rng_state(), state)


def test_other_rows_do_not_resume_a_run_and_a_command_says_where_the_rows_were(capsys):
    train(Config(dataset=(X, Y), rounds=1, out="run"))
    with pytest.raises(InputError, match="cannot resume"):
        train(Config(dataset=(X + 1, Y), rounds=2, out="run"))
    assert main(["--out", "run", "--rounds", "2"]) == 2
    assert "Give it again from Python" in capsys.readouterr().err


IDS = torch.randint(2**40, 2**40 + 12, (300, 6), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(6) < 2 + torch.arange(300)[:, None] % 5
HAS_TOKEN = ((IDS == 2**40) & MASK).any(1).long()
# The last token stands only where the mask hides it.
PADDED = IDS.clamp(max=2**40 + 10).where(MASK, 2**40 + 11)


class Bag(nn.Module):
    """Floats of 32 bits could not tell its tokens apart."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 2)

    def forward(self, ids, mask=None):
        assert ids.dtype == torch.int64
        vectors = self.embedding((ids - 2**40).clamp(0, 11))
        return self.head((vectors if mask is None else vectors * mask[..., None]).sum(1))


def trained_bag(dataset):
    """The run, and which tokens' embeddings it has moved. Only a token that reaches the model has a gradient."""
    bag = Bag()
    result = train(Config(dataset=dataset, model=bag, rounds=3, partition="iid", algorithm="FedAvg", out="run"))
    return result, (result.model.embedding.weight != bag.embedding.weight).any(1).tolist()


def test_integers_stay_integers():
    result, moved = trained_bag((IDS, (IDS == 2**40).any(1)))
    assert moved == [True] * 12
    expected = result.model(IDS).diff(dim=1)[:, 0].detach()
    assert gap(torch.tensor(load("run", model=Bag()).predict(IDS)["score"].to_numpy()), expected) < 1e-5


@pytest.mark.parametrize(
    "given",
    [
        ({"mask": MASK, "ids": PADDED}, HAS_TOKEN),
        Listed(lambda n: {"mask": MASK[n], "ids": PADDED[n], "labels": HAS_TOKEN[n]}, 300),
    ],
    ids=["tensors", "Dataset"],
)
def test_several_inputs_reach_the_model_by_their_names(given):
    result, moved = trained_bag(given)
    assert moved == [True] * 11 + [False]
    model, expected = load("run", model=Bag()), result.model(ids=IDS, mask=MASK).diff(dim=1)[:, 0].detach()
    assert gap(torch.tensor(model.predict({"ids": IDS, "mask": MASK})["score"].to_numpy()), expected) < 1e-5
    with pytest.raises(InputError, match="takes mask as bool"):
        model.predict(IDS)


def test_whole_numbers_of_an_archive_reach_a_model_that_needs_tokens():
    def tokens(input_shape, outputs):
        return nn.Sequential(nn.Embedding(12, 4), nn.Flatten(), nn.Linear(24, outputs))

    np.savez("ids.npz", x=IDS - 2**40, y=HAS_TOKEN)
    train(Config(dataset="ids.npz", model=tokens, **SHORT, out="run"))
    assert len(load("run", model=tokens).predict("ids.npz")) == 300
    np.savez("ids.npz", x=IDS - 2**40 + 0.5, y=HAS_TOKEN)
    with pytest.raises(InputError, match="expect floats"):
        train(Config(dataset="ids.npz", model=tokens))


@pytest.mark.parametrize("task", ["classify", "auc"])
def test_a_weight_of_two_counts_as_the_row_twice(task):
    common = {"task": task, "algorithm": "FedGDA_GT", "clients": 1, "partition": "iid", "primal_lr": 0.1, "rounds": 2}
    counts = 1 + torch.arange(len(Y)) % 3 * Y
    repeated = {"x": X.repeat_interleave(counts, 0), "y": Y.repeat_interleave(counts)}
    for out, given in {"weighted": {"x": X, "y": Y, "weight": 10 * counts}, "repeated": repeated}.items():
        train(Config(dataset=given | {"x_test": X, "y_test": Y}, scale_inputs=False, out=out, **common))
    assert gap(weights("weighted"), weights("repeated")) < 1e-5


class Looking(Task):
    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.model, self.seen = nn.Linear(4, 1), []
        self.primal, self.dual = {"network": self.model}, {}

    def losses(self, point, batch):
        self.seen.append(batch)
        return Losses(point.run("network", batch.inputs).squeeze(-1).square())

    def evaluate(self, samples):
        return Evaluation({"mean": samples.targets.double().mean().item()})


@pytest.mark.parametrize("fuse", [True, False])
def test_a_task_gets_each_rows_real_target_and_fields(fuse):
    parts = build(task=Looking, dataset={"x": X, "y": X[:, 0], "domain": (X[:, 1] > 0).long()}, fuse=fuse, **SHORT)
    play(parts)
    for batch in parts.task.seen:
        assert torch.equal(batch.targets.float(), batch.inputs[..., 0])
        assert torch.equal(batch.fields["domain"], (batch.inputs[..., 1] > 0).long())


def test_rows_without_a_label_train_and_are_never_held_out():
    given = {"source": (X[:100], Y[:100]), "target": TensorDataset(X[100:] + 100)}
    parts = build(task=Looking, dataset=given, validation_share=0.2, **SHORT)
    data = parts.task.dataset
    assert (data.classes, int((data.train.labels == -1).sum())) == (("0", "1"), 100)
    assert min(data.test.labels.min(), data.validation.labels.min()) == 0
    play(parts)
    assert all(torch.equal(batch.labels == -1, batch.inputs[..., 0] > 50) for batch in parts.task.seen)
    assert len(build(task=Looking, dataset=X).task.dataset.train) == 160


def test_a_gan_takes_a_dataset_of_images_alone():
    images = torch.randint(256, (60, 1, 8, 8), dtype=torch.uint8)
    parts = build(task="gan", model="small-gan", dataset=Listed(lambda n: images[n], 60), **SHORT)
    assert play(parts).z.isfinite().all()


class Stream(IterableDataset):
    def __iter__(self):
        yield X[0], 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((X, X[:, 0]), "--task regress"),
        ((X, Y[:9]), "x has 200 rows and y has 9"),
        (X, "no row has a label"),
        ({"a": (X, Y), "b": (X,)}, "not every row has a label"),
        ({"a": (X, Y), "b": (X[:, :2], Y)}, "at another"),
        ((X, Y, Y), "Give a dictionary"),
        ({"x": X, "y": Y, "weight": -Y}, "none negative"),
        ({"train": (X, Y), "dev": (X, Y)}, "is no split"),
        (({"a": X, "b": X}, Y), "takes one input"),
        (Stream(), "__getitem__ and __len__"),
        (DataLoader(TensorDataset(X, Y)), "is a DataLoader"),
        (Listed(lambda n: (X[n, : 1 + n % 4], Y[n])), "pad"),
        (Listed(lambda n: (X[n], torch.randint(2, ()))), "draws y at random"),
        (Listed(lambda n: (X[n] + np.random.default_rng().normal(), Y[n])), "global generators"),
        (Listed(lambda n: {"text": "hello", "label": n % 2}), "tokens"),
        (Listed(lambda n: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_with_its_cause(given, message):
    with pytest.raises(InputError, match=message):
        train(Config(dataset=given, rounds=1))
