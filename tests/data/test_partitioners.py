import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedminimax import Config, InputError
from fedminimax.data import Dataset, Samples
from fedminimax.training.build import deal_data

TEN_CLASSES = np.arange(6000) % 10


def split(labels, owners=None, **settings):
    samples = Samples(torch.zeros(len(labels), 1), torch.tensor(labels), owners)
    return deal_data(Config(**settings), Dataset(samples, samples, tuple("0123456789")))[1]


def class_counts(labels=TEN_CLASSES, **settings):
    partition = split(labels, **settings)
    return partition.class_counts(range(len(partition)), labels, 10)


@given(
    st.data(),
    st.lists(st.integers(0, 9), min_size=1, max_size=80),
    st.sampled_from(["iid", "label", "dirichlet", "quantity"]),
    st.floats(0, 1),
    st.sampled_from([1e-6, 0.01, 1, 1e6]),
)
def test_every_row_goes_to_one_client_and_none_is_empty(data, labels, name, similarity, concentration):
    clients = data.draw(st.integers(1, len(labels)))
    partition = split(labels, partition=name, clients=clients, similarity=similarity, concentration=concentration)
    assert len(partition) == clients
    assert partition.sizes.min() >= 1
    assert name == "quantity" or np.ptp(partition.sizes) <= 1
    assert sorted(row for client in range(clients) for row in partition[client]) == list(range(len(labels)))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=10), st.integers(1, 25), st.integers(1, 5))
def test_shards_give_exactly_that_many_classes_or_cannot_exist(class_sizes, clients, classes_each):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    settings = {"partition": "shards", "clients": clients, "classes_per_client": classes_each}
    if len(class_sizes) <= clients * classes_each <= np.minimum(class_sizes, clients).sum():
        counts = class_counts(labels, **settings)
        assert ((counts > 0).sum(1) == classes_each).all()
        assert counts.sum(0)[: len(class_sizes)].tolist() == class_sizes
    else:
        with pytest.raises(InputError):
            split(labels, **settings)


def test_shards_of_balanced_classes_are_equal():
    assert set(class_counts(partition="shards", clients=50).flatten()) == {0, 60}


@pytest.mark.parametrize("similarity", [0, 0.3, 1])
def test_similarity_is_the_share_that_is_scattered(similarity):
    rows = 200_000
    counts = class_counts(np.arange(rows) % 10, clients=10, similarity=similarity)
    # A sorted row lies at its class's client or the next. A scattered one lies further off in 72 cases of 100.
    far = np.triu(counts, 2).sum() + np.tril(counts, -2).sum()
    scattered = similarity * rows
    assert far == pytest.approx(0.72 * scattered, abs=5 * np.sqrt(scattered * 0.72 * 0.28))
    assert similarity or counts.trace() == rows


@pytest.mark.parametrize("concentration", [0.01, 0.5, 100])
def test_dirichlet_proportions_have_the_dirichlets_second_moment(concentration):
    labels = np.arange(100_000) % 10
    shares = class_counts(labels, partition="dirichlet", clients=1000, concentration=concentration)[:500] / 100
    moment = (concentration + 1) / (10 * concentration + 1)
    assert (shares**2).sum(1).mean() == pytest.approx(moment + (1 - moment) / 100, rel=0.06)


def test_a_hundred_clients_at_concentration_a_hundredth_are_all_full():
    assert (class_counts(partition="dirichlet", clients=100, concentration=0.01).sum(1) == 60).all()


def test_quantity_sizes_have_the_dirichlets_spread():
    sizes = split(np.zeros(400_000, dtype=int), partition="quantity", clients=2000, concentration=4).sizes
    assert sizes.std() / sizes.mean() == pytest.approx(4**-0.5, rel=0.1)


def test_named_clients_are_the_partition_unless_another_is_asked_for():
    owners = np.array(["Oslo", "Bern", "Oslo", "Rome"])
    partition = split([0, 1, 0, 1], owners)
    assert {partition.name(c): partition[c].tolist() for c in range(3)} == {"Bern": [1], "Oslo": [0, 2], "Rome": [3]}
    assert split([0, 1, 0, 1], owners, partition="iid", clients=2).sizes.tolist() == [2, 2]
    with pytest.raises(InputError, match="names 3 clients"):
        split([0, 1, 0, 1], owners, clients=2)


def test_shared_clients_all_hold_everything():
    partition = split([0, 1, 0], partition="shared", clients=11)
    assert [partition[client].tolist() for client in range(11)] == [[0, 1, 2]] * 11


def test_the_partition_follows_the_seed_unless_it_has_its_own():
    def rows(**seeds):
        return split(TEN_CLASSES, partition="iid", **seeds).rows.tolist()

    assert rows(seed=1) != rows(seed=2) == rows(seed=1, partition_seed=2)
