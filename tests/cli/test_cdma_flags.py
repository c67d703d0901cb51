import tomllib
from pathlib import Path

import pytest
import torch

from fedminimax import Config
from fedminimax.cli import main, train
from tests.support import SHARED, metrics, needs_shared


def read(line):
    return train.read(train.parser().parse(line.split()))


def settings(config, names):
    return {name: getattr(config, name) for name in names}


def test_every_flag_keeps_its_meaning():
    config = read(
        "--algorithm_to_run=CDMA_ADA --dataset_name=FashionMNIST --data_dir=d --output_dir=o/ --use_gpu=False "
        "--num_partitions=300 --num_nodes=16 --num_rounds=7 --num_local_iterations=20 --primal_step_size=0.01 "
        "--dual_step_size=0.001 --step_size_exp=0.2 --primal_alpha=0.99 --dual_alpha=0.98 --alpha_exp=.3 "
        "--resample_flag=yes --print_freq=3 --train_batch_size=60 --test_batch_size=100 --random_seed_id=5 "
        "--sort_by=label --similarity=0.25 --max_machine_drop_ratio=0.5 --model_reg_coef=0.01 "
        "--algorithm_reg_coef=0.1 --T0=4000 --latent_vector_len=50 --hidden_layer_size=32 --image_size=28 "
        "--master_addr=127.0.0.1 --local_rank=0 --num_threads=501 --pretrained=True"
    )
    assert config == Config(
        **{"task": "gan", "algorithm": "CDMA_ADA", "dataset": "fashion-mnist", "data_dir": "d", "out": "o"},
        **{"device": "cpu", "clients": 300, "clients_per_round": 16, "rounds": 7, "local_steps": 20, "seed": 5},
        **{"primal_lr": 0.01, "dual_lr": 0.001, "step_exp": 0.2, "alpha": 0.99, "dual_alpha": 0.98, "alpha_exp": 0.3},
        **{"resample": True, "eval_every": 3, "batch_size": 60, "partition": "label", "similarity": 0.25},
        **{
            "drop_ratio": 0.5,
            "perturbation_penalty": 0.01,
            "prox": 0.1,
            "stage_steps": 4000,
            "latent_size": 50,
            "width": 32,
        },
        **{"image_size": 28, "recipe": "cdma-code"},
    )


CASES = {
    "--algorithm_to_run CDMA_ADA": {
        **{"task": "gan", "dataset": "mnist", "model": "cdma-gan", "width": 0, "primal_lr": 0.1, "dual_lr": 0.1},
        **{"step_exp": 0.3333, "alpha": 0.5, "dual_alpha": 0.5, "batch_size": 32, "seed": 1234, "partition": "iid"},
    },
    "--algorithm_to_run CODASCA --task auc --dataset_name Cifar10": {"task": "auc", "model": "cifar-net"},
    "--algorithm_to_run CDMA_NC --dataset_name CelebA": {"model": "dcgan", "label": "identity"},
    "--num_rounds 3": {"task": "auc", "dataset": "digits", "rounds": 3, "seed": 0},
    "--sort_by dirichlet --similarity 5": {"partition": "dirichlet", "concentration": 5},
    "--algorithm_to_run CODA_Plus --local_step_size .01 --global_step_size .01": {"server_lr": 1},
    "--sort_by None": {"partition": "iid"},
    "--algorithm_to_run CODASCA --local_step_size .2 --global_step_size 1.1 --primal_step_size 9": {
        **{"primal_lr": 0.2, "dual_lr": 0.2, "server_lr": 1.1}
    },
    "--algorithm_to_run CDMA_ONE --local_step_size .2 --primal_step_size 9": {"primal_lr": 9},
    "--algorithm_to_run Catalyst_Scaffold_S --local_step_size .25 --global_step_size .5": {"server_lr": 2},
}


@pytest.mark.parametrize("line", CASES)
def test_defaults_and_translations(line):
    assert settings(read(line), CASES[line]) == CASES[line]


@pytest.mark.slow
@needs_shared
def test_a_line_for_main_gan_trains_the_papers_gan(capsys, monkeypatch):
    monkeypatch.setattr("fedminimax.metrics.feature_classifier.MOST_STEPS", 5)  # No score is looked at.
    words = f"--algorithm_to_run=CODASCA --data_dir={SHARED}/mnist --output_dir=out/ --use_gpu=True --num_nodes=2"
    words += " --num_rounds=1 --num_local_iterations=2 --local_step_size=0.01 --score-samples=100"
    assert main(words.split()) == 0
    assert ("sees no GPU" in capsys.readouterr().err) != torch.cuda.is_available()
    assert tomllib.loads(Path("out/config.toml").read_text())["model"] == "cdma-gan"
    assert metrics("out")[-1]["gradients"] == 2 * 2 * 32
