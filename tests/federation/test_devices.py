"""What a GPU needs of a round, checked as far as can be without one, and on one if it is there."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fedminimax import Config, InputError, train
from fedminimax.compute import graphs
from fedminimax.data.images import cache
from fedminimax.distributed.communicator import SingleProcess
from fedminimax.federation.build_server import build_server, build_worker
from fedminimax.federation.noise import Noise
from fedminimax.federation.simulation.transport import Simulation
from fedminimax.utils.randomness import exact_kernels
from tests.support import (
    CHECKOUT,
    DISTINCT_ALGORITHMS,
    NETWORKS,
    assert_same_run,
    build,
    execute,
    gap,
    needs_gpus,
    play,
    play_without_waiting,
    write_clients,
)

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
    config, algorithm, engine, partition = parts.config, parts.algorithm, parts.engine, parts.partition
    worker, alone = build_worker(config, algorithm, engine, partition, parts.server.strata), SingleProcess(meta)
    transport = Simulation(worker, alone)
    return build_server(config, algorithm, engine, worker, parts.server.strata, transport, alone)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_round_stays_on_the_device_and_reads_nothing_back(settings):
    parts = build(**SHORT, **settings)
    assert play(parts, on_the_meta_device(parts)).z.is_meta


@needs_gpus(1)
@pytest.mark.parametrize("settings", [*SETTINGS, {"precision": "bf16"}, {"precision": "fp16"}], ids=str)
def test_a_round_never_waits_for_the_gpu(settings):
    parts = build(**SHORT, **settings, device="cuda")
    assert play_without_waiting(parts).z.isfinite().all()


@pytest.mark.parametrize(
    ("settings", "draws"),
    [
        ({}, []),
        ({"task": "gan", "loss": "wgan_gp", "latent_size": 7}, [("latent", (7,)), ("mix", (1, 1, 1))]),
        # The radius grows with the round, the factors go by the client, and so do dropout's masks.
        ({"task": "robust", "threat": "pgd", "radius": 0.1}, None),
        ({"task": "fair"}, None),
        ({"model": f"{NETWORKS}:normalised"}, None),
        ({"fuse": False}, None),
    ],
    ids=str,
)
def test_only_a_pass_that_follows_from_its_tensors_may_be_a_graph(settings, draws):
    assert build(**settings).engine.replayable_draws() == draws


@needs_gpus(1)
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "CDMA_ONE", "partition": "quantity"},
        {"algorithm": "CODASCA", "precision": "bf16"},
        {"task": "gan", "model": "dcgan", "width": 8, "conditional": True, "r1": 1, "diff_augment": True},
        {"task": "classify", "quantize": "int8"},
    ],
    ids=str,
)
def test_a_cuda_graph_gives_the_bits_of_the_pass_that_it_recorded(settings, monkeypatch):
    settings = settings | {"rounds": 3, "local_steps": 3, "primal_lr": 0.01, "device": "cuda", "cuda_graphs": True}
    settings |= {"clients_per_round": 3, "batch_size": 8}
    torch.cuda.init()
    with exact_kernels():
        replayed = play(parts := build(**settings)).z
        assert len(parts.engine.graphs)
        monkeypatch.setattr(graphs, "MOST_GRAPHS", 0)
        assert torch.equal(play(parts := build(**settings)).z, replayed)
        assert not len(parts.engine.graphs)


@needs_gpus(1)
def test_a_network_with_dropout_fuses_on_a_gpu():
    assert build(model="four-conv", dataset=write_clients(shape=(3, 32, 32)), device="cuda").engine.steps_together


@needs_gpus(1)
@pytest.mark.parametrize("fuse", [True, False])
def test_a_gpu_repeats_itself_where_its_usual_kernels_do_not(fuse):
    dataset = write_clients((40, 50, 60), shape=(3, 16, 16))
    settings = {"model": f"{NETWORKS}:upsampling", "dataset": dataset, "task": "classify", "fuse": fuse}
    settings |= {"rounds": 2, "local_steps": 2}
    for out in ("first", "second"):
        train(Config(**settings, device="cuda", out=out))
    assert_same_run("first", "second")


@needs_gpus(1)
def test_images_too_many_for_the_gpu_come_over_batch_by_batch(monkeypatch):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)):
        (folder := Path("images", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    settings = {"dataset": "images", "image_size": 16, "model": "lenet", "clients": 3, "rounds": 2, "device": "cuda"}
    settings |= {"local_steps": 2}
    train(Config(**settings, out="held"))
    monkeypatch.setattr(cache, "GPU_SHARE", 0)
    assert build(**settings).task.dataset.train.values.is_cpu
    train(Config(**settings, out="streamed"))
    assert_same_run("streamed", "held")


@pytest.mark.slow
def test_the_gpus_tests_and_benchmark_need_no_table_reader():
    modules = [
        path.relative_to(CHECKOUT) for path in CHECKOUT.glob("tests/**/test_*.py") if "needs_gpus(" in path.read_text()
    ]
    imports = ", ".join(["benchmarks.speed.contender", *(".".join(path.with_suffix("").parts) for path in modules)])
    lacking = "polars=None, chardet=None, torch_fidelity=None, dp_accounting=None"
    program = f"import sys; sys.modules.update({lacking}); import {imports}, fedminimax as f; "
    result = execute(
        sys.executable, "-c", f"{program} f.train(f.Config(rounds=1, out={str(Path.cwd() / 'run')!r}))", cwd=CHECKOUT
    )
    assert result.returncode == 0, result.stderr


def test_noise_is_the_same_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    noisy = Noise([4, 5], np.random.default_rng).added(torch.zeros(2, 20_000), [1, 2])
    expected = [
        scale * np.random.default_rng(seed).standard_normal(20_000, np.float32) for seed, scale in ((4, 1), (5, 2))
    ]
    np.testing.assert_array_equal(noisy, expected)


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
