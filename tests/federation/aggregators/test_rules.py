import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from benchmarks.byzfl_peer import byzfl, pairs
from fedminimax import Config
from fedminimax.config.catalog import AGGREGATORS
from fedminimax.distributed.communicator import SingleProcess
from fedminimax.federation.aggregators import rules
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.federation.aggregators.robust import RobustAggregator
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.channel import Channel
from fedminimax.federation.messages import Cohort, Rates, Replies, Request
from fedminimax.federation.simulation import attacks

ROBUST = [name for name in AGGREGATORS.names if name not in ("mean", "brute")]
WILD = [float("nan"), float("inf"), -float("inf"), 1e30, -1e30, 3e38, -3e38, 0.0, 2.0, 1e-40]


def updates(count, size=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, size, generator=generator) * (0.2 + torch.rand(count, 1, generator=generator))


def aggregated(rows, **defence):
    config = Config(clients=len(rows), clients_per_round=len(rows), **defence)
    clients = np.arange(len(rows))
    aggregator = RobustAggregator(Defence.of(config), Strata.single(len(rows), len(rows)), rows[0], {})
    transport = SimpleNamespace(deliver=lambda *_: [Replies(clients.tolist(), {"update": rows}, {}, {}, 0)])
    channel = Channel(transport, [], rows[0], SingleProcess(rows.device))
    request = Request("train", 0, "train 1", {}, {}, Rates(1, 1))
    return aggregator.collect(channel, request, Cohort(clients, np.ones(len(rows)))).vectors["update"]


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setitem(rules.VALUES_PER_PIECE, "cpu", 150)


@pytest.mark.parametrize("name", [name for name in pairs(1, 1) if name not in ("multi_krum", "mda")])
@pytest.mark.parametrize(("count", "f"), [(11, 4), (12, 2), (5, 1)])
def test_rules_agree_with_byzfl(name, count, f):
    ours, theirs = pairs(f, weiszfeld_iterations=300)[name]
    rows = updates(count, seed=count)
    if name in ("median", "meamed") and count % 2 == 0:
        rows = rows[1:]  # With tensors it takes the lower of a middle pair.
    torch.testing.assert_close(ours(rows), theirs(rows.clone()), atol=1e-5, rtol=0)


def test_rules_whose_details_differ_from_byzfls_equal_their_definitions():
    rows, theirs = updates(10).double(), byzfl("aggregators")
    distances = torch.cdist(rows, rows).square().numpy()
    torch.testing.assert_close(rules.median(rows, 3), torch.from_numpy(theirs.Median()(rows.numpy())))

    scores = [sum(sorted(np.delete(own, index))[: 10 - 3 - 2]) for index, own in enumerate(distances)]
    assert torch.equal(rules.krum(rows, 3), rows[np.argmin(scores)])
    torch.testing.assert_close(rules.multi_krum(rows, 3), rows[np.argsort(scores)[:7]].mean(0))

    within = {subset: distances[np.ix_(subset, subset)] for subset in itertools.combinations(range(10), 7)}
    tightest = min(within, key=lambda subset: (within[subset].max(), within[subset].sum()))
    torch.testing.assert_close(rules.mda(rows, 3), rows[list(tightest)].mean(0))

    rows[:3] += 5  # With clear outliers there is no tie, and the neighbour more or less does not matter.
    for ours, rule in (pairs(3, 1)[name] for name in ("multi_krum", "mda")):
        torch.testing.assert_close(ours(rows).float(), rule(rows.float()))


def test_the_geometric_median_minimises_the_sum_of_distances():
    rows = updates(9, size=4).double()
    best = minimize(lambda point: np.linalg.norm(rows.numpy() - point, axis=1).sum(), np.zeros(4), tol=1e-10).x
    assert rules.geometric_median(rows, 2).tolist() == pytest.approx(best, abs=1e-4)


def test_centered_clipping_carries_its_centre_on_as_byzfls_does():
    theirs, centre = byzfl("aggregators").CenteredClipping(tau=1.5), None
    for seed in range(3):
        centre = rules.centered_clipping(rows := updates(7, seed=seed) + 1, 2, centre, radius=1.5)
        torch.testing.assert_close(centre, theirs(rows))


def test_buckets_are_means_of_disjoint_groups():
    means = rules.bucketing(torch.eye(7), 3, np.random.default_rng(0))
    assert (means > 0).sum(0).tolist() == [1] * 7
    assert (means > 0).sum(1).tolist() == [3, 3, 1]
    assert means.sum(1).tolist() == pytest.approx([1, 1, 1])


@settings(max_examples=150)
@given(st.sampled_from(ROBUST), st.sampled_from(["", "nnm", "arc"]), st.integers(1, 3), st.integers(0, 999), st.data())
def test_order_does_not_matter(name, before, f, seed, data):
    # Mixing makes rows equal. They tie in a rule that picks some of them, and rounding or the order then decides.
    assume(before != "nnm" or name not in ("meamed", "krum", "multi_krum", "mda"))
    rows = updates(2 * f + 4 + seed % 3, seed=seed).double()
    config = Config(aggregator=name, pre_aggregator=before)
    shuffled = rows[data.draw(st.permutations(range(len(rows))))]
    torch.testing.assert_close(
        Defence.of(config).aggregate(shuffled, f, None, ()), Defence.of(config).aggregate(rows, f, None, ())
    )


@settings(max_examples=300)
@given(st.sampled_from(ROBUST), st.sampled_from(["", "nnm", "arc", "bucketing"]), st.integers(1, 3), st.data())
def test_f_arbitrary_updates_move_a_robust_rule_a_bounded_distance(name, before, f, data):
    count = (2 * f + (3 if "krum" in name else 1)) * (2 if before == "bucketing" else 1) + data.draw(st.integers(0, 2))
    rows = updates(count, size=6, seed=data.draw(st.integers(0, 999)))
    honest = rows[f:].clone()
    for index in range(f):
        values = st.sampled_from(WILD) | st.floats(width=32)
        rows[index] = torch.tensor(data.draw(values | st.lists(values, min_size=6, max_size=6)))
    rows = rows[data.draw(st.permutations(range(count)))]
    result = aggregated(rows, aggregator=name, pre_aggregator=before, tolerate=f)
    # The loosest of the published bounds is the geometric median's: 2(n − f)/(n − 2f) times the honest radius.
    radius = torch.cat([honest - honest.mean(0), honest]).norm(dim=1).max()
    assert (result - honest.mean(0)).norm() <= 2 * (count - f) / (count - 2 * f) * radius * 6**0.5


def test_the_mean_has_no_such_bound_but_drops_what_is_not_finite():
    rows = updates(5)
    rows[0, 3], rows[1, 0] = 1e30, torch.nan
    torch.testing.assert_close(aggregated(rows), rows[[0, 2, 3, 4]].mean(0))


def test_attacks_agree_with_byzfl():
    honest, theirs = updates(8), byzfl("attacks")
    scene = attacks.Scene(honest, own=updates(2, seed=1), rng=np.random.default_rng(0))
    torch.testing.assert_close(attacks.little(scene)(1.5), theirs.ALittleIsEnough(-1.5)(honest))
    torch.testing.assert_close(attacks.empire(scene)(3), theirs.InnerProductManipulation(2.0)(honest))
    torch.testing.assert_close(attacks.mimic(scene)(0), theirs.Mimic()(honest))
    assert torch.equal(attacks.sign_flip(scene)(10), -10 * scene.own)
    assert attacks.gaussian(scene)(200).std().item() == pytest.approx(200, rel=0.25)
    spike = attacks.coordinate(scene)(1) - honest.mean(0)
    assert (spike.count_nonzero(), spike.max()) == (1, pytest.approx(honest.var(0).sum().sqrt()))


@pytest.mark.parametrize("edge", [0.2, 1.7, 11])
def test_the_search_finds_the_largest_factor_that_gets_through(edge):
    tried = []
    found = attacks.most_harmful(lambda factor: tried.append(factor) or factor * (factor < edge), 1.5, probes=16)
    assert len(tried) == 16
    assert 0.93 * edge < found < edge
