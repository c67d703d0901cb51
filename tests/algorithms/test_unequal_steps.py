"""--local-steps as a range, and what Fed_Norm_SGDA makes of unequal steps."""

import tomllib
from dataclasses import replace
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import torch

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.distributed.connect import connect
from fedminimax.federation.aggregators.filters import Filter
from fedminimax.federation.sampling import step_counts
from fedminimax.training.build import assemble, read_data
from tests.privacy.test_privacy import reference_epsilon
from tests.support import assert_same_run, build, gap, play, write_clients


@pytest.mark.parametrize(("typed", "read"), [("2:20", "2:20"), (" 2 : 20", "2:20"), ("5:5", 5), ("7", 7), (7.0, 7)])
def test_a_single_count_stays_a_number(typed, read):
    assert repr(Config(local_steps=typed).local_steps) == repr(read)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"local_steps": typed}, "such as 2:20") for typed in ("0:4", "2:", "1:2:3", "2-20", 2.5, [2, 20])),
        ({"local_steps": "20:2"}, "Give 2:20"),
        ({"local_epochs": 1}, "Give one"),
        ({"algorithm": "Scaffold_S"}, "one step count for all clients"),
        ({"algorithm": "Fed_Norm_SGDA", "max_delay": 2}, "there is only one"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build(**{"local_steps": "2:20"} | settings)


def test_counts_are_uniform_and_go_by_seed_round_and_client_alone():
    config, everyone = Config(local_steps="2:5"), np.arange(4000)
    counts = step_counts(config, 3, everyone, everyone)
    np.testing.assert_allclose(np.bincount(counts) / 4000, [0, 0, 0.25, 0.25, 0.25, 0.25], atol=0.03)
    assert step_counts(config, 3, everyone[7:40:3], everyone).tolist() == counts[7:40:3].tolist()
    for other in (
        step_counts(config, 4, everyone, everyone),
        step_counts(config.replace(seed=1), 3, everyone, everyone),
    ):
        assert np.mean(other == counts) == pytest.approx(0.25, abs=0.03)


def test_a_range_is_stored_and_resumed(capsys):
    assert main(["--num_local_iterations", "1:4", "--algorithm", "SCAFFOLD", "--rounds", "2", "--out", "run"]) == 0
    assert "of 1 to 4 steps" in capsys.readouterr().out
    assert tomllib.loads(Path("run/config.toml").read_text())["local_steps"] == "1:4"
    train(Config(rounds=4, out="run"))
    train(Config.from_file("run/config.toml", out="unbroken"))
    assert_same_run("run", "unbroken")


def test_privacy_charges_every_client_for_the_most_steps():
    settings = {"dataset": write_clients((40, 40)), "model": "linear", "batch_size": 8, "rounds": 4, "delta": 1e-5}
    parts = build(**settings, algorithm="Local_SGDA", local_steps="1:9", dp="example", epsilon=4, statistics_epsilon=0)
    play(parts)
    budget = parts.server.budget
    step = dp_accounting.PoissonSampledDpEvent(8 / 40, dp_accounting.GaussianDpEvent(budget.multiplier(0)))
    assert budget.spent() == pytest.approx(reference_epsilon([(step, 4 * 9)]), rel=0.01)
    assert parts.server.ledger.gradients < 2 * 4 * 9 * 8


def test_the_mean_steps_do_not_give_a_secret_cohort_away():
    parts = build(algorithm="Local_SGDA", local_steps="1:9", dp="client", epsilon=4, clients_per_round=3, rounds=1)
    answer = parts.server.ask(parts.algorithm.train, start=parts.server.game.read()[0])
    assert answer.steps == pytest.approx(step_counts(parts.config, 0, np.arange(50), parts.partition.sizes).mean())


def test_a_filter_divides_a_late_update_by_its_own_steps(monkeypatch):
    seen, judge = [], Filter.judge
    monkeypatch.setattr(Filter, "judge", lambda self, it: seen.append((it, self._gradient(it))) or judge(self, it))
    parts = build(task="saddle", max_delay=2, local_steps="1:9", primal_lr=1e-6, dual_lr=1e-6, rounds=5)
    play(parts)
    assert len({arrival.steps for arrival, _ in seen}) > 1
    for arrival, gradient in seen:
        slope = parts.task.dataset.train.values[arrival.client, :, -1]
        assert gap(gradient, slope * parts.server.game.per_player(1, -1)) < 1e-3


def test_plain_averaging_solves_a_game_weighed_by_steps_and_normalising_the_true_one():
    steps = np.array([1, 2, 5])
    # Client i holds its game as steps[i] rows, so that an epoch is that many steps.
    config = Config(task="saddle", clients=3, local_epochs=1, batch_size=1, rounds=60, device="cpu")
    config = config.replace(primal_lr=1e-5, dual_lr=1e-5, server_lr=1e4, weighting="equal")
    dataset = read_data(config)
    games, repeated = dataset.train.values, replace(dataset, train=dataset.train.select(np.repeat(range(3), steps)))

    def saddle(weights):
        game = torch.tensordot(torch.tensor(weights).double(), games, dims=1)
        return torch.linalg.solve(game[:, :-1], -game[:, -1])

    for algorithm, weights in (("Local_SGDA", steps), ("Fed_Norm_SGDA", [1, 1, 1])):
        assert (
            gap(play(assemble(config.replace(algorithm=algorithm), connect("cpu"), repeated)).z, saddle(weights)) < 1e-3
        )
    assert gap(saddle(steps), saddle([1, 1, 1])) > 0.2


@pytest.mark.parametrize("more", [{}, {"dp": "client", "epsilon": 8, "privacy_seed": 1}, {"byzantine": 5}], ids=str)
def test_with_equal_steps_there_is_nothing_to_normalise(more):
    ends = [
        play(build(algorithm=name, rounds=2, primal_lr=0.1, dual_lr=0.1, **more)).z
        for name in ("Local_SGDA", "Fed_Norm_SGDA")
    ]
    assert torch.equal(*ends)
