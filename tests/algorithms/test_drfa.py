import numpy as np
import pytest
import torch

from fedminimax import InputError
from fedminimax.federation import sampling
from fedminimax.utils.randomness import stream
from tests.support import build, gap, play, write_clients
from tests.tasks.test_fair import LOGISTIC, logistic_gradient, logistic_losses, nearest_on_simplex, rows_of


def naive(config, rows, z):
    """The paper's loop, in NumPy. It shares only the draws with the package."""
    x, positive, owners = rows
    w, y, clients, repeats = z[:4], z[4:], np.arange(config.clients), 0

    def batches(client, t, phase, steps):
        own = np.flatnonzero(owners == client)
        return sampling.batch_rows(own, steps, min(config.batch_size, len(own)), config.seed, (t, phase, client))

    for t in range(config.rounds):
        slowing, moment = 1 + t / config.decay_time, stream(config.seed, "algorithm", t, "step").random()
        drawn, ends, midways = sampling.cohort(config, t, "train 1", chances=y), [], []
        steps = sampling.step_counts(config, t, clients, None)
        for client in drawn:
            path = [w]
            for batch in batches(client, t, "train 1", steps[client]):
                slope = logistic_gradient(path[-1], x[batch], positive[batch])
                path.append(path[-1] - config.primal_lr / slowing * slope)
            ends.append(path[-1])
            midways.append(path[1 + int(moment * steps[client])])
        asked, v = sampling.cohort(config, t, "report 1"), np.zeros(config.clients)
        for client in asked:
            (batch,) = batches(client, t, "report 1", 1)
            loss = logistic_losses(np.mean(midways, axis=0), x[batch], positive[batch]).mean()
            v[client] = config.clients / len(asked) * loss
        w = np.mean(ends, axis=0)
        y = nearest_on_simplex(y + steps[np.unique(drawn)].mean() * config.dual_lr / slowing * v)
        repeats += len(drawn) - len(set(drawn))
    assert repeats
    return np.concatenate([w, y])


@pytest.mark.parametrize("more", [{}, {"study": True, "drop_ratio": 0.5}, {"local_steps": "1:5"}], ids=str)
def test_agrees_with_a_naive_loop(more):
    settings = {"rounds": 8, "local_steps": 3, "batch_size": 4, "clients_per_round": 4, "decay_time": 5} | more
    settings |= {"scale_inputs": False}
    parts = build(**LOGISTIC, **settings, algorithm="DRFA", dataset=write_clients(), primal_lr=0.3, dual_lr=0.04)
    expected = naive(parts.config, rows_of("clients.npz"), parts.server.game.read()[0].double().numpy())
    assert gap(play(parts).z, torch.from_numpy(expected)) < 1e-5


def test_clients_are_drawn_in_proportion_to_their_chances():
    config, chances = build(algorithm="DRFA", clients=4, clients_per_round=4).config, np.array([0.7, 0, 0.1, 0.2])
    draws = np.concatenate([sampling.cohort(config, round, "train 1", chances=chances) for round in range(500)])
    np.testing.assert_allclose(np.bincount(draws) / len(draws), chances, atol=0.03)


def test_a_client_that_is_drawn_many_times_answers_once():
    parts = build(algorithm="DRFA", clients=4, clients_per_round=4, local_steps=2)
    start = parts.server.game.read()[0]
    answer = parts.server.ask(parts.algorithm.train, torch.tensor([0.0, 0, 1, 0]), start=start, moment=0.0)
    assert (answer.accepted, parts.server.ledger.bytes_down, parts.server.ledger.gradients) == (1, start.nbytes, 2 * 10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "auc"}, "only --task fair"),
        ({"fair_groups": "classes"}, "with --fair-groups clients"),
        ({"weighting": "samples"}, "Give --weighting equal"),
        ({"dp": "example", "epsilon": 3}, "--dp cannot plan"),
        ({"aggregator": "median"}, "a robust rule would discard"),
        ({"max_delay": 3}, "several phases"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build(algorithm="DRFA", **settings)
