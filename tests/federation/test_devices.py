"""What a GPU needs of a round, checked as far as can be without one, and on one if it is there."""

import pytest
import torch

from fedminimax import Config, InputError, train
from fedminimax.communication import SingleProcess
from fedminimax.federation import Server
from fedminimax.federation.pool import Pool
from fedminimax.federation.simulation import Simulation
from fedminimax.federation.worker import Worker
from tests.support import DISTINCT_ALGORITHMS, build, gap, needs_gpus, play

SHORT = {"rounds": 2, "local_steps": 2, "clients_per_round": 3}
# The automatic rate reads a round's load when it ends.
SHORT |= {"primal_lr": 0.05, "score": "logit"}
SETTINGS = [
    *({"algorithm": name, "prox": 0.1} for name in DISTINCT_ALGORITHMS),
    {"task": "gan", "algorithm": "CODASCA", "conditional": True},
    {"task": "gan", "loss": "wgan_gp"},
    {"task": "robust", "augment": True, "clip": 1, "momentum": 0.5, "weight_decay": 0.1, "fuse": False},
    {"task": "fair", "fair_groups": "clients"},
    {"task": "classify", "quantize": "int8", "reply_precision": "bf16"},
]


def on_the_meta_device(parts):
    """It has no values: whatever reads one on the host fails there, as does a tensor that was left on the processor."""
    task, game, meta = parts.task, parts.engine.game, torch.device("meta")
    for tensor in (*(slot.parameter for slot in game.slots), *task.model.buffers()):
        moved = tensor.detach().to(meta)
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(moved) if tensor.requires_grad else moved)
    tables = {name: value.to(meta) for name, value in vars(task).items() if type(value) is torch.Tensor}
    vars(task).update(tables, device=meta, dataset=task.dataset.to(meta))
    worker, alone = Worker(parts.config, parts.algorithm, parts.engine, parts.partition), SingleProcess(meta)
    pool = Pool(parts.config, game, parts.partition.sizes, alone)
    return Server(parts.config, game, Simulation(worker, alone), pool, budget=None)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_round_stays_on_the_device_and_reads_nothing_back(settings):
    parts = build(**SHORT, **settings)
    assert play(parts, on_the_meta_device(parts)).z.is_meta


@needs_gpus(1)
@pytest.mark.parametrize("settings", [*SETTINGS, {"precision": "bf16"}, {"precision": "fp16"}], ids=str)
def test_a_round_never_waits_for_the_gpu(settings):
    parts = build(**SHORT, **settings, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        z = play(parts).z
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert z.isfinite().all()


def move(**settings):
    parts = build(**SHORT, partition="iid", **settings)
    start = parts.server.game.read()[0]
    return play(parts).z - start, parts.server.ledger.bytes_up


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("task", ["classify", "gan"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.15), ("fp16", 0.05)])
def test_half_precision_is_near_full_precision_but_not_it(precision, tolerance, task, fuse):
    assert 1e-5 < gap(move(task=task, fuse=fuse, precision=precision)[0], move(task=task)[0]) < tolerance


def test_16_bit_replies_are_half_the_bytes_and_within_their_rounding():
    (half, half_bytes), (full, full_bytes) = (move(algorithm="CODASCA", reply_precision=p) for p in ("bf16", "fp32"))
    assert 2 * half_bytes == full_bytes
    assert 1e-5 < gap(half, full) < 2**-7


def test_half_precision_and_int8_do_not_combine():
    with pytest.raises(InputError, match="--precision fp32"):
        train(Config(precision="bf16", quantize="int8"))
