"""The seams of a reply: transforms, rules, client state and step rules that the package does not know."""

from dataclasses import dataclass

import pytest
import torch

from fedminimax import Config, InputError, Reply, train
from fedminimax.algorithms.local_sgda import LocalSgda
from fedminimax.config.catalog import AGGREGATORS, TRANSFORMS
from fedminimax.federation.local_optimiser import LocalOptimiser, adam, clip, heavy_ball, weight_decay
from scripts.reference import combinations_table
from tests.sites.signs import register
from tests.support import NETWORKS, assert_same_run, build, play, write_clients

# One step at the rate 0.02 from z = 0, so client i's update is −0.02 times the field's constant term.
SADDLE = {"task": "saddle", "algorithm": "Local_SGDA", "rounds": 1, "local_steps": 1}


def first_updates(parts):
    return -0.02 * parts.task.dataset.train.values[:, :, -1] * torch.tensor([1] * 5 + [-1] * 5)


@pytest.fixture
def signs(monkeypatch):
    register(TRANSFORMS, "ScaledSigns", monkeypatch.setattr)


@pytest.mark.usefixtures("signs")
@pytest.mark.parametrize("more", [{}, {"study": True}], ids=["streamed", "gathered"])
def test_the_server_averages_what_a_new_transform_decodes_and_clients_keep_its_state(more):
    parts = build(**SADDLE, **more)
    updates = first_updates(parts)
    decoded = updates.sign() * updates.abs().mean(1, keepdim=True)
    torch.testing.assert_close(play(parts).z, decoded.mean(0))
    kept = torch.stack([parts.worker.store.read(client) for client in range(len(updates))])
    torch.testing.assert_close(kept, torch.cat([updates - decoded, torch.ones(len(updates), 1)], dim=1))


@pytest.mark.usefixtures("signs")
@pytest.mark.parametrize("more", [{}, {"worker_momentum": 0.5}, {"aggregator": "median", "strata": False}], ids=str)
def test_a_reply_is_billed_as_it_was_encoded(more):
    parts = build(algorithm="FedAvg", dataset=write_clients((6, 9, 12, 2)), model=f"{NETWORKS}:small", rounds=3, **more)
    play(parts)
    assert parts.server.ledger.bytes_up == 3 * 4 * (parts.server.game.size + 4)


@pytest.mark.usefixtures("signs")
def test_a_new_transforms_feature_is_checked_and_listed():
    with pytest.raises(InputError, match="DRFA has each client report its own loss"):
        build(algorithm="DRFA")
    assert "| signs |  | `--algorithm DRFA` |" in combinations_table()


@pytest.fixture
def both_ways(monkeypatch):
    register(TRANSFORMS, "SignsBothWays", monkeypatch.setattr)


@pytest.mark.usefixtures("both_ways")
def test_a_transform_keeps_state_at_the_server_unless_the_round_is_undone():
    parts = build(**SADDLE)
    updates = first_updates(parts)
    mean = (updates.sign() * updates.abs().mean(1, keepdim=True)).mean(0)
    z = play(parts).z
    torch.testing.assert_close(z, mean.sign() * mean.abs().mean())
    torch.testing.assert_close(parts.server.channel.memory, {"error": mean - z})

    parts = build(algorithm="FedAvg", partition="iid", clients=4, rounds=1)
    state, before = play(parts), dict(parts.server.channel.memory)
    parts.server.auto_rate.wanted = 1e4
    parts.server.play(parts.algorithm, state)
    assert parts.server.auto_rate.undone == 1
    torch.testing.assert_close(parts.server.channel.memory, before, rtol=0, atol=0)


@pytest.mark.usefixtures("both_ways")
def test_a_run_with_state_at_both_ends_resumes_to_the_bit():
    config = Config(**SADDLE | {"rounds": 4}, eval_every=2, charts=False)
    train(config.replace(out="whole"))
    train(config.replace(out="parted", rounds=2))
    train(config.replace(out="parted"))
    assert_same_run("parted", "whole")


def test_a_new_rule_gets_the_single_replies(monkeypatch):
    register(AGGREGATORS, "midrange", monkeypatch.setattr)
    parts = build(**SADDLE, aggregator="midrange", tolerate=0)
    ordered = first_updates(parts).sort(0).values
    torch.testing.assert_close(play(parts).z, (ordered[0] + ordered[-1]) / 2)


@dataclass(frozen=True)
class Counting(LocalSgda):
    name: str = "visits"
    columns: int = 3

    client_state = ("visits",)

    def state_shape(self, name, game):
        return (2, 3)

    def train(self, clients, start):
        visits = clients.state["visits"] + torch.arange(6).view(2, 3)
        return Reply(update=0 * clients.copies_of(start)).keeping(**{self.name: visits[:, :, : self.columns]})


def counting(**arguments):
    return build(**SADDLE | {"algorithm": f"{__file__}:Counting", "rounds": 4}, algorithm_args=arguments)


def test_clients_keep_state_of_any_shape():
    play(parts := counting())
    assert parts.worker.store.read(1).tolist() == [0, 4, 8, 12, 16, 20]


@pytest.mark.parametrize(
    ("arguments", "message"), [({"name": "calls"}, "Add it to client_state"), ({"columns": 2}, "change state_shape")]
)
def test_state_that_was_not_declared_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        play(counting(**arguments))


@pytest.mark.parametrize(
    ("rules", "reference"),
    [
        ([heavy_ball(0.9, 0.2)], lambda z: torch.optim.SGD([z], 0.1, momentum=0.9, dampening=0.2)),
        ([adam(0.9, 0.999, 1e-8), weight_decay(0.95)], lambda z: torch.optim.AdamW([z], 0.1, weight_decay=0.5)),
    ],
)
def test_step_rules_compose_to_torchs_optimisers(rules, reference):
    optimiser = LocalOptimiser([clip(1), *rules], build(**SADDLE).server.game, (0.1, 0.1))
    z, expected = torch.ones(1, 10, dtype=torch.float64), torch.nn.Parameter(torch.ones(1, 10, dtype=torch.float64))
    theirs = reference(expected)
    for direction in torch.randn(4, 1, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(0)):
        optimiser.step(z, -direction, remember=False)
        z, expected.grad = optimiser.step(z, direction, remember=True), direction / direction.norm().clamp(min=1)
        theirs.step()
    torch.testing.assert_close(z, expected.detach())
