"""Compressors against their definitions, their bytes against closed forms, and error feedback on the saddle."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedminimax import Compressor, Config, InputError, train
from fedminimax.federation.compressors import Bits, LowRank, RandK, TopK
from tests.support import CHECKOUT, DISTINCT_ALGORITHMS, assert_same_run, build, gap, metrics_along_the_way, play

SHORT = {"rounds": 3, "local_steps": 2, "primal_lr": 0.05}
# The weights of the default network on digits, with a, b and α.
SIZE = 64 * 64 + 64 + 64 * 2 + 2 + 3


def through(compressor, vector, shapes=None, seed=0):
    shapes = shapes or [vector.shape]
    return compressor.decode(
        compressor.encode(vector, shapes, np.random.default_rng(seed)), shapes, np.random.default_rng(seed)
    )


def normal(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("size", [10, 65_536, 65_537])
def test_top_k_keeps_the_largest_at_their_places(size):
    vector = normal(size)
    vector[-1] = 9
    expected = vector * (vector.abs() >= vector.abs().sort().values[-math.ceil(0.3 * size)])
    assert torch.equal(through(TopK(0.3, is_unbiased=True), vector), expected)


@pytest.mark.parametrize("kind", [RandK(0.25, True), Bits(1, True), Bits(3, True)], ids=str)
def test_without_error_feedback_the_mean_is_right(kind):
    vector = normal(12)
    mean = torch.stack([through(kind, vector, seed=seed) for seed in range(3000)]).mean(0)
    assert gap(mean, vector) < 0.1


@given(st.integers(1, 700), st.integers(1, 8), st.integers(0, 9), st.booleans())
def test_with_it_a_message_is_never_further_from_the_vector_than_zero_is(size, bits, seed, is_sparse):
    vector = normal(size, seed) ** (9 if is_sparse else 1)
    for kind in (Bits(bits, False), TopK(0.1, False), RandK(0.1, False)):
        assert gap(through(kind, vector), vector) <= 1
    assert gap(through(Bits(8, False), vector), vector) < 0.07


@pytest.mark.parametrize("power", [1, 3])
def test_one_bit_loses_what_it_does_of_a_normal_vector_however_peaked_this_one_is(power):
    vector = normal(25_600) ** power
    assert gap(through(Bits(1, False), vector), vector) ** 2 == pytest.approx(1 - 2 / math.pi, abs=0.04)


def test_a_low_rank_matrix_and_a_bias_arrive_whole():
    vector = torch.cat([(normal((20, 2)) @ normal((2, 18), 1)).flatten(), normal(20)])
    assert gap(through(LowRank(2, False), vector, [(20, 2, 3, 3), (20,)]), vector) < 1e-12


@pytest.mark.parametrize("kind", [TopK(0.1, False), RandK(0.1, False), Bits(2, False), LowRank(1, False)], ids=str)
def test_zeros_stay_zeros_and_what_ran_away_says_so(kind):
    vector = torch.zeros(100)
    assert not through(kind, vector, [(10, 10)]).any()
    vector[37] = math.nan
    assert not through(kind, vector, [(10, 10)]).isfinite().all()


@pytest.mark.parametrize(
    ("compress", "size"),
    [
        ("topk:0.05", 4 * math.ceil(0.05 * SIZE)),
        ("randk:0.05", 4 * math.ceil(0.05 * SIZE)),
        ("bits:3", (3 * 256 // 8 + 4) * math.ceil(SIZE / 256)),
        ("lowrank:2", 4 * (SIZE - 64 * 64 + 2 * 128)),
        (f"{CHECKOUT}/examples/compressor.py:TopSigns", 4 + 4 * math.ceil(0.02 * SIZE)),
    ],
)
def test_the_bytes_are_those_of_the_message_for_each_vector(compress, size):
    parts = build(**SHORT, algorithm="CODASCA", compress=compress)
    play(parts)
    assert parts.server.ledger.bytes_up == 3 * 8 * 2 * size


@pytest.mark.parametrize("algorithm", [*DISTINCT_ALGORITHMS, "DRFA"])
def test_every_vector_of_every_algorithm_is_compressed_and_keeping_all_changes_nothing(algorithm):
    settings = {**SHORT, "algorithm": algorithm, "clients": 4, "clients_per_round": 4, "drop_ratio": 0}
    dense, whole, small = (build(**settings, compress=each) for each in ("", "randk:1", "bits:2"))
    assert gap(play(whole).z, play(dense).z) < 1e-5
    assert play(small).z.isfinite().all()
    assert small.server.ledger.bytes_up < dense.server.ledger.bytes_up / 14


def reaches_the_saddle(**settings):
    return any(
        row["distance"] < 1e-8 for row in metrics_along_the_way(every=20, task="saddle", rounds=1500, **settings)
    )


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["CODASCA", "CDMA_ONE"])
@pytest.mark.parametrize("compress", ["topk:0.2", "randk:0.3", "bits:1"])
def test_with_error_feedback_the_saddle_is_reached(algorithm, compress):
    assert reaches_the_saddle(algorithm=algorithm, compress=compress)


def test_without_it_top_k_misses():
    *_, last = metrics_along_the_way(300, task="saddle", rounds=300, compress="topk:0.2", error_feedback=False)
    assert last["distance"] > 1e-2


@pytest.mark.parametrize(
    "more",
    [
        {"algorithm": "CODASCA"},
        {"algorithm": "CDMA_ONE", "clients": 4, "clients_per_round": 4, "drop_ratio": 0.5},
        {"dp": "client", "epsilon": 3, "privacy_seed": "test", "statistics_epsilon": 0},
        {"aggregator": "median", "partition": "iid", "byzantine": 3, "worker_momentum": 0.5, "personal": "head"},
    ],
    ids=["variates", "tracked fields", "private", "attacked and personal"],
)
def test_a_run_resumes_to_the_bit(more, monkeypatch):
    settings = {"rounds": 4, "local_steps": 2, "eval_every": 2, "compress": "randk:0.2", **more}
    train(Config(**settings, out="whole"))
    with pytest.raises(ZeroDivisionError):
        train(Config(**settings, out="resumed"), [lambda event: 1 / (event.round - 2)])
    train(Config(out="resumed"))
    assert_same_run("resumed", "whole")


class Threshold(Compressor):
    def encode(self, vector, shapes, rng):
        return {"values": vector[vector > 0]}

    def decode(self, message, shapes, rng):
        return message["values"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compress": "topk"}, "Write as in topk:0.05"),
        ({"compress": "topk:5"}, "at most 1"),
        ({"compress": "bits:0.5"}, "whole number from 1 to 8"),
        ({"compress": "top-k2:0.1"}, "Did you mean"),
        ({"compress": Threshold}, "Pad them to one size"),
        ({"compress": dict}, "subclass of fedminimax.Compressor"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train(Config(rounds=1, **settings))
