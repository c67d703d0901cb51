"""--positive-share under --dp client. How a client draws its batches is its own affair, since its reply is clipped."""

import pytest
import torch

from fedminimax.federation.noise import Noise
from tests.support import build, play

# Three synthetic clients, of whose rows a tenth are positive.
INPUTS = torch.randn(3, 200, 4, generator=torch.Generator().manual_seed(0))
CLIENTS = {str(client): (inputs, (torch.arange(200) < 20).long()) for client, inputs in enumerate(INPUTS)}
SETTINGS = {"task": "classify", "positive": "1", "rounds": 1, "local_steps": 4, "primal_lr": 0.1, "weighting": "equal"}
SETTINGS |= {
    "algorithm": "Local_SGDA",
    "clients_per_round": 3,
    "positive_share": 0.5,
    "batch_size": 10,
    "dataset": CLIENTS,
    "scale_inputs": False,
}
PRIVATE = SETTINGS | {"dp": "client", "epsilon": 3, "statistics_epsilon": 0}


@pytest.fixture(autouse=True)
def noiseless(monkeypatch):
    monkeypatch.setattr(Noise, "added", lambda self, rows, deviations: rows)


def test_without_noise_or_clipping_the_batches_are_those_of_a_run_without_privacy():
    private = play(build(**PRIVATE, clip=1e6)).z
    torch.testing.assert_close(private, play(build(**SETTINGS)).z)
    assert not torch.allclose(private, play(build(**SETTINGS | {"positive_share": 0})).z)


def test_whether_a_client_enriches_its_batches_shows_in_no_count_and_moves_the_mean_within_the_clip():
    # Under --study the cohort is public, so the gradients are counted.
    rare, common = (build(**PRIVATE, clip=0.01, study=True) for _ in range(2))
    common.task.dataset.train.labels[common.partition[0]] = 1
    assert 0 < (play(rare).z - play(common).z).norm() <= 2 * 0.01 / 3 * (1 + 1e-4)
    assert rare.server.ledger.totals() == common.server.ledger.totals()
    assert rare.server.ledger.gradients == 3 * 4 * 10
