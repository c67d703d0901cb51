"""The flags of the CDMA paper's code (Xie, Zhang, Shen, Liu, Qian), as aliases of our settings."""

import argparse
from collections.abc import Callable
from typing import Any

from fedminimax.config import Config, values
from fedminimax.config.declaration import read_flag
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import InputError, flag

RENAMED = {
    "algorithm_to_run": "algorithm",
    "dataset_name": "dataset",
    "output_dir": "out",
    "num_partitions": "clients",
    "num_nodes": "clients_per_round",
    "num_rounds": "rounds",
    "num_local_iterations": "local_steps",
    "primal_step_size": "primal_lr",
    "dual_step_size": "dual_lr",
    "step_size_exp": "step_exp",
    "primal_alpha": "alpha",
    "resample_flag": "resample",
    "print_freq": "eval_every",
    "train_batch_size": "batch_size",
    "random_seed_id": "seed",
    "max_machine_drop_ratio": "drop_ratio",
    "global_step_size": "server_lr",
    "algorithm_reg_coef": "prox",
    "t0": "stage_steps",
    "latent_vector_len": "latent_size",
    "hidden_layer_size": "width",
    "model_reg_coef": "perturbation_penalty",
}
TRANSLATED = ("use_gpu", "sort_by", "local_step_size")
WITHOUT_EFFECT = ("master_addr", "local_rank", "num_threads", "pretrained", "test_batch_size")
# Some algorithms take --local_step_size there, and the others a rate for each player.
WITH_GLOBAL_RATE = ("CODASCA", "Catalyst_Scaffold_S", "Scaffold_S", "SCAFFOLD")
WITH_ONE_RATE = (*WITH_GLOBAL_RATE, "Extra_Step_Local_SGD", "CODA_Plus")


def add_to(parser: argparse.ArgumentParser) -> None:
    names = (*RENAMED, *TRANSLATED, *WITHOUT_EFFECT)
    listed = " ".join(f"--{name}" for name in names)
    group = parser.add_argument_group("The CDMA paper's code", f"Its flags keep their meaning: {listed}")
    for name in names:
        group.add_argument(flag(name), help=argparse.SUPPRESS)


def wants_gpu(parsed: dict[str, Any]) -> bool:
    return "use_gpu" in parsed and read_flag("use_gpu", values.boolean, parsed["use_gpu"])


def unused(parsed: dict[str, Any]) -> list[str]:
    """The given rates that the algorithm does not read there."""
    name = "algorithm_to_run" if "algorithm_to_run" in parsed else "algorithm"
    algorithm = read_flag(name, SETTINGS["algorithm"].reader, parsed.get(name, SETTINGS["algorithm"].default))
    one_rate, two_rates = {"local_step_size"} & set(parsed), {"primal_step_size", "dual_step_size"} & set(parsed)
    names = (two_rates if algorithm in WITH_ONE_RATE else one_rate) if one_rate and two_rates else set()
    return sorted(names | ({"global_step_size"} & set(parsed) if algorithm not in WITH_GLOBAL_RATE else set()))


def translated(parsed: dict[str, Any], build: Callable[[dict[str, Any]], Config]) -> Config:
    parsed = {name: value for name, value in parsed.items() if name not in (*unused(parsed), *WITHOUT_EFFECT)}
    ours = {name: value for name, value in parsed.items() if name not in (*RENAMED, *TRANSLATED)}
    theirs = {new: read_flag(old, SETTINGS[new].reader, parsed[old]) for old, new in RENAMED.items() if old in parsed}
    if "use_gpu" in parsed:
        theirs["device"] = "auto" if wants_gpu(parsed) else "cpu"
    if "sort_by" in parsed:
        order = read_flag("sort_by", values.one_of("label", "dirichlet", "none"), parsed["sort_by"])
        theirs["partition"] = "iid" if order == "none" else order
        if order == "dirichlet" and "similarity" in ours:
            theirs["concentration"] = read_flag("similarity", SETTINGS["concentration"].reader, ours.pop("similarity"))
    if "local_step_size" in parsed:
        rate = read_flag("local_step_size", values.positive_number, parsed["local_step_size"])
        theirs |= {"primal_lr": rate, "dual_lr": rate}
    if twice := sorted(ours.keys() & theirs.keys()):
        raise InputError(f"{flag(twice[0])} is also set by a flag of the CDMA code. Give one of the two.")

    config = build(({"recipe": "cdma-code"} if "algorithm_to_run" in parsed else {}) | ours | theirs)
    if "global_step_size" in parsed and config.algorithm.endswith("Scaffold_S"):
        if isinstance(config.primal_lr, str):
            raise InputError("--global_step_size is divided by the local rate, which is auto. Give --local_step_size.")
        return config.replace(server_lr=config.server_lr / config.primal_lr)
    return config
