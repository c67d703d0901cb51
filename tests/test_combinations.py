"""Every algorithm × task × threat either runs, or is refused with its reason."""

import numpy as np
import pytest
import torch

from fedminimax import Config, InputError
from fedminimax.config.catalog import ALGORITHMS, TASKS
from fedminimax.distributed.communicator import SingleProcess
from fedminimax.training.build import assemble, read_data
from tests.support import NETWORKS, play

CLIENTS, EPSILON = 4, 4
# No client or row is sampled, so the accountant has little to compute.
TOGETHER = {"rounds": 2, "clients_per_round": CLIENTS}
LATE = {"rounds": 3, "max_delay": 2, "byzantine": 1}
THREATS = {
    "none": TOGETHER,
    "little against the median": TOGETHER | {"byzantine": 1, "attack": "little", "aggregator": "median"},
    "label_flip": TOGETHER | {"byzantine": 1, "attack": "label_flip"},
    "private examples": TOGETHER | {"dp": "example", "epsilon": EPSILON},
    "private clients": TOGETHER | {"dp": "client", "epsilon": EPSILON},
    "late": LATE,
    "zeno++": LATE | {"filter": "zeno++"},
    "kardam": LATE | {"filter": "kardam"},
}
SEVERAL_VECTORS = {
    *("CDMA_ONE", "CDMA_ADA", "CODASCA", "SCAFFOLD", "Scaffold_S", "Catalyst_Scaffold_S"),
    *("FedGDA_GT", "SAGDA", "Momentum_Local_SGDA", "FedSGDA_M", "FedMM"),
}


def reason_to_refuse(algorithm, task, threat):
    """Words from the message, or nothing for a combination that must run. The first rule that applies speaks."""
    late, is_drfa = "max_delay" in THREATS[threat], algorithm == "DRFA"
    rules = [
        (task == "constrained" and threat == "private clients", "would hide the rate"),
        (is_drfa and task != "fair", "only --task fair"),
        (is_drfa and threat == "zeno++", "in no client's group"),
        (is_drfa and threat.startswith("private"), "--dp cannot plan"),
        (is_drfa and threat == "little against the median", "a robust rule would discard"),
        (is_drfa and late, "has several phases"),
        (threat == "label_flip" and task in ("gan", "saddle", "regress"), "does not learn from labels"),
        (late and algorithm in SEVERAL_VECTORS, "variates or several phases"),
        (threat == "zeno++" and algorithm == "FedGAN", "Give --optimiser sgd"),
        (threat == "zeno++" and task == "saddle", "no rows for the server"),
    ]
    return next((reason for applies, reason in rules if applies), "")


def tiny(task):
    settings = {"task": task, "clients": CLIENTS, "local_steps": 2, "batch_size": 20, "device": "cpu"}
    if task == "saddle":
        return settings
    rows = np.arange(15 * CLIENTS)
    pixels = np.random.default_rng(0).integers(256, size=(len(rows), 1, 4, 4), dtype=np.uint8)
    np.savez("tiny.npz", x=pixels, y=rows % 3, client=rows // 15, x_test=pixels, y_test=rows % 3)
    settings |= {"dataset": "tiny.npz", "validation_share": 0.2}
    settings |= {"constraint": "false_positive_rate", "positive": "1"} if task == "constrained" else {}
    settings |= {"statistics_epsilon": 0} if task == "regress" else {}  # Noise would hide the spread of so few targets.
    return settings | ({"model": f"{NETWORKS}:plain_gan", "latent_size": 2} if task == "gan" else {"model": "linear"})


def fault_in(parts):
    """What is wrong with the run, or nothing."""
    config, server, game = parts.config, parts.server, parts.server.game
    start = game.project(game.read()[0])
    move = play(parts).z - start
    players = [game.x(move), *[game.y(move)] * bool(parts.task.dual)]
    faults = {
        "the weights are not finite": not move.isfinite().all(),
        # A filter may turn every update down.
        "a player stands still": config.filter == "none" and not all(player.any() for player in players),
    }
    if server.budget:
        faults["it does not spend just its budget"] = not 0.997 * EPSILON < server.figures()["epsilon"] <= EPSILON
        faults["its clients report without noise"] = bool(server.ledger.take_means())
        faults["its count of gradients betrays the cohort"] = server.budget.secret_cohorts and server.ledger.gradients
    return ", ".join(fault for fault, found in faults.items() if found)


@pytest.mark.slow
@pytest.mark.parametrize("threat", THREATS)
@pytest.mark.parametrize("task", TASKS.names)
def test_every_algorithm_runs_or_is_refused_with_its_reason(task, threat):
    settings, alone = tiny(task) | THREATS[threat], SingleProcess(torch.device("cpu"))
    dataset, surprises = read_data(Config(**settings)), {}
    for algorithm in ALGORITHMS.names:
        reason = reason_to_refuse(algorithm, task, threat)
        try:
            parts = assemble(Config(**settings, algorithm=algorithm), alone, dataset)
        except InputError as refusal:
            surprises[algorithm] = "" if reason and reason in str(refusal) else f"refused: {refusal}"
        else:
            surprises[algorithm] = f"not refused with {reason!r}" if reason else fault_in(parts)
    assert {algorithm: surprise for algorithm, surprise in surprises.items() if surprise} == {}
