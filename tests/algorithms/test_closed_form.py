"""On a quadratic game with full gradients, corrected methods reach the saddle and the others keep their drift."""

import numpy as np
import pytest

from tests.support import build, final_metrics, metrics_along_the_way, play, without_repeats

CORRECTED = ["CDMA_ONE", "CDMA_ADA", "CODASCA", "SCAFFOLD", "Scaffold_S", "Catalyst_Scaffold_S", "FedGDA_GT", "SAGDA"]
UNCORRECTED = ["CDMA_NC", "Local_SGDA", "Local_SGDA_Plus", "CODA_Plus", "FedAvg", "FedProx", "FSGDA", "FedSGDA_Plus"]
UNCORRECTED += ["Momentum_Local_SGDA", "FedSGDA_M", "FESS_GDA"]
EXACT, DRIFTED = 1e-12, 1e-2


def distance(algorithm, **settings):
    return final_metrics(task="saddle", algorithm=algorithm, **settings)["distance"]


def reaches_the_saddle(algorithm, **settings):
    rows = metrics_along_the_way(every=20, task="saddle", algorithm=algorithm, **settings)
    return any(row["distance"] < EXACT for row in rows)


@pytest.mark.parametrize("algorithm", CORRECTED)
def test_corrected_methods_reach_the_saddle(algorithm):
    assert reaches_the_saddle(algorithm, rounds=200)


def test_fedmm_reaches_the_saddle():
    assert reaches_the_saddle("FedMM", rounds=600)


@pytest.mark.parametrize("algorithm", ["CODASCA", "CDMA_ONE"])
def test_corrections_stay_exact_under_momentum_and_clipping(algorithm):
    assert reaches_the_saddle(algorithm, rounds=200, momentum=0.5, clip=1)


@pytest.mark.slow
def test_a_moving_anchor_does_not_bias_catalyst():
    assert reaches_the_saddle("Catalyst_Scaffold_S", rounds=300, prox=0.5, stage_steps=20)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", without_repeats(UNCORRECTED, task="saddle"))
def test_uncorrected_methods_drift_unless_they_take_one_step(algorithm):
    assert distance(algorithm, rounds=100) > DRIFTED
    assert reaches_the_saddle(algorithm, local_steps=1, primal_lr=0.1, dual_lr=0.1)


def test_afl_is_descent_ascent_on_the_mean_game():
    parts = build(task="saddle", algorithm="AFL", clients=30, rounds=25)
    step = np.eye(11)
    step[:10] -= 0.02 * np.repeat([1, -1], 5)[:, None] * parts.task.dataset.train.values.numpy().mean(0)
    np.testing.assert_allclose(play(parts).z, np.linalg.matrix_power(step, 25)[:10, 10], atol=1e-14)


def test_fedadam_drifts_unless_it_takes_one_step():
    calm = {"server_lr": 0.1, "server_tau": 0.1, "server_beta1": 0.5, "primal_lr": 0.1, "dual_lr": 0.1}
    assert distance("FedAdam", rounds=100, **calm) > DRIFTED
    assert reaches_the_saddle("FedAdam", local_steps=1, **calm)


def test_fedadams_first_move_is_adams_without_bias_correction():
    update = play(build(task="saddle", algorithm="Local_SGDA", rounds=1)).z.numpy()
    expected = 0.01 * 0.1 * update / (np.sqrt(0.99e-6 + 0.01 * update**2) + 1e-3)
    moved = play(build(task="saddle", algorithm="FedAdam", rounds=1, server_lr=0.01)).z
    np.testing.assert_allclose(moved, expected, rtol=1e-12)


def test_the_extra_step_keeps_a_bias_of_the_order_of_its_rate():
    coarse, fine = (distance("Extra_Step_Local_SGD", local_steps=1, primal_lr=lr, dual_lr=lr) for lr in (0.04, 0.02))
    assert coarse / fine == pytest.approx(2, rel=0.15)
    assert distance("Extra_Step_Local_SGD", rounds=100) > DRIFTED


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["CODASCA", "SCAFFOLD", "CDMA_ONE", "Scaffold_S", "CDMA_NC"])
def test_under_partial_participation_only_stored_variates_reach_it(algorithm):
    settings = {"clients_per_round": 3, "rounds": 400}
    if algorithm in ("CODASCA", "SCAFFOLD"):
        assert reaches_the_saddle(algorithm, **settings)
    else:
        assert distance(algorithm, **settings) > DRIFTED


@pytest.mark.parametrize("algorithm", ["Local_SGDA", "FSGDA", "FESS_GDA"])
def test_server_rates_and_smoothing_keep_the_fixed_point_of_local_sgdas_affine_round(algorithm):
    rates = {} if algorithm == "Local_SGDA" else {"server_lr": 1.5, "dual_server_lr": 0.8}
    parts = build(task="saddle", algorithm=algorithm, rounds=200, **rates)
    rows = parts.task.dataset.train.values.numpy()
    one_step = np.tile(np.eye(11), (8, 1, 1))
    one_step[:, :10] -= 0.02 * np.repeat([1, -1], 5)[:, None] * rows
    one_round = np.linalg.matrix_power(one_step, 10).mean(0)
    expected = np.linalg.solve(np.eye(10) - one_round[:10, :10], one_round[:10, 10])
    np.testing.assert_allclose(play(parts).z, expected, atol=1e-12)


def test_distance_is_relative_to_the_start():
    assert distance("CDMA_ONE", rounds=0) == 1
