"""What is measured, and the target for each ratio."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.speed.teams import Side

OURS, PLAIN, FLOOR = Side("ours"), Side("plain"), Side("floor")
ONE_THREAD, TWO_RANKS, EIGHT_RANKS = (Side("ours", ranks, 1) for ranks in (1, 2, 8))
BEST = (OURS, TWO_RANKS)
OPACUS = tuple(Side(f"Opacus with {mode}") for mode in ("hooks", "expanded weights", "ghost clipping"))
WITH_GRAPHS, WITHOUT_GRAPHS = (Side("ours", switch=("cuda_graphs", value)) for value in (True, False))
PFL = (Side("pfl"), Side("pfl", 2, 1))


class Ratio(NamedTuple):
    """The time of the fastest of `slow` over that of the fastest of `fast`."""

    slow: tuple[Side, ...]
    fast: tuple[Side, ...]
    target: float
    at_most: bool = False


class Case(NamedTuple):
    name: str
    settings: dict[str, Any]
    ratios: list[Ratio]
    rounds: int = 1  # in each timing
    # Further rounds before the timings, in which kernels are made for each size of batch.
    warm_up: int = 0
    # Whether each contender draws its own batches and noise, so that only their quality can agree.
    is_noisy: bool = False


FEDAVG = {"task": "classify", "algorithm": "FedAvg", "partition": "iid", "drop_ratio": 0, "primal_lr": 0.05}
# The other contenders take their inputs as given.
FEDAVG |= {"weighting": "samples", "ema": 0, "scale_inputs": False}
LENET = {**FEDAVG, "dataset": "fashion-mnist", "clients_per_round": 16}
TABLE = {**FEDAVG, "dataset": "table.npz", "model_args": {"hidden": 64}, "clients": 10_000, "clients_per_round": 100}
GAN = {"task": "gan", "algorithm": "CDMA_NC", "dataset": "fashion-mnist", "drop_ratio": 0, "batch_size": 30, "ema": 0}
GAN |= {"primal_lr": 0.01, "dual_lr": 0.01}
LARGE_GAN = {**GAN, "clients_per_round": 2, "local_steps": 5}
MODELS = {
    "linear": "grey.npz",
    "mlp": "grey.npz",
    "lenet": "grey.npz",
    "cifar-net": "colour.npz",
    "can-cnn": "frames.npz",
}
# Local steps. An untrained MobileNet magnifies rounding so much that after several, the contenders' moves differ.
LARGE_MODELS = {"resnet18": 4, "mobilenet-v2": 1, "densenet121": 1}
USERS_NETWORKS = {
    "an embedding": "Embedded",
    "Conv1d": "convolutional",
    "a transformer layer": "transformer",
    "a GRU": "Recurrent",
    "tied weights": "tied",
    "frozen weights": "frozen",
}


def paper(algorithm: str) -> Case:
    ratios = [Ratio((PLAIN,), BEST, 2.5), Ratio(BEST, (FLOOR,), 1.3, at_most=True)]
    settings = {"dataset": "fashion-mnist", "algorithm": algorithm, "primal_lr": 0.04, "dual_lr": 0.03}
    settings |= {"score": "sigmoid", "ema": 0}
    return Case(f"{algorithm}, LeNet AUC, the paper's setting", settings, ratios, 4)


def model_case(model: str, cohort: int, dataset: str, steps: int = 12) -> Case:
    settings = {**FEDAVG, "model": model, "dataset": dataset, "clients": 64, "clients_per_round": cohort}
    settings |= {"local_steps": steps, "primal_lr": 1e-5 if steps == 4 else 0.01}
    rounds = 4 if cohort == 1 and steps == 12 else 1
    return Case(f"FedAvg, {model}, {cohort} a round", settings, [Ratio((PLAIN,), (OURS,), 0.95)], rounds)


def users_case(name: str, factory: str) -> Case:
    case = model_case(f"{Path(__file__).with_name('networks.py')}:{factory}", 32, "table.npz")
    return case._replace(name=f"FedAvg, a user's network with {name}, 32 a round", ratios=[Ratio((PLAIN,), (OURS,), 3)])


def private_case(name: str, **settings: Any) -> Case:
    settings |= {**FEDAVG, "dp": "example", "epsilon": 8, "clients": 20, "batch_size": 32, "primal_lr": 0.2}
    return Case(f"FedAvg with `--dp example`, {name}, 8 a round", settings, [Ratio(OPACUS, (OURS,), 3)], 1, 5, True)


GROUPS = {
    "opacus": [
        private_case("48-64-2 MLP", dataset="small-table.npz", model_args={"hidden": 64}),
        private_case("784-200-200-10 MLP", dataset="fashion-mnist", model="mlp"),
        private_case("LeNet", dataset="fashion-mnist", model="lenet"),
    ],
    "pfl": [
        Case("FedAvg, LeNet, 500 clients, 16 a round", LENET, [Ratio(PFL, BEST, 3)], 2),
        Case("FedAvg, 48-64-2 MLP, 10,000 clients, 100 a round", TABLE, [Ratio(PFL, BEST, 30)], 2),
    ],
    "auc": [paper("CODASCA"), paper("CDMA_ONE")],
    "gans": [
        Case("CDMA_NC, narrow-dcgan, 8 a round", GAN, [Ratio((PLAIN,), BEST, 1.5)]),
        Case("CDMA_NC, dcgan, 2 a round", {**LARGE_GAN, "model": "dcgan"}, [Ratio((PLAIN,), BEST, 1.5)]),
        Case("CDMA_NC, cdma-gan, 2 a round", {**LARGE_GAN, "model": "cdma-gan"}, [Ratio((PLAIN,), BEST, 1.5)]),
    ],
    "users": [users_case(*each) for each in USERS_NETWORKS.items()],
    "ranks": [
        Case("2 ranks against 1, FedAvg, LeNet", LENET, [Ratio((ONE_THREAD,), (TWO_RANKS,), 1.6)], 3),
        Case(
            "8 ranks against 1, FedAvg, LeNet", LENET, [Ratio((EIGHT_RANKS,), (OURS, ONE_THREAD), 2, at_most=True)], 3
        ),
    ],
    "models": [
        *(model_case(model, cohort, dataset) for model, dataset in MODELS.items() for cohort in (1, 8, 64)),
        *(model_case(model, 1, "colour.npz", steps) for model, steps in LARGE_MODELS.items()),
        model_case(f"{Path(__file__).parents[2]}/examples/model.py:Residual", 64, "table.npz")._replace(
            name="FedAvg, a user's residual MLP, 64 a round"
        ),
    ],
}


def on_a_gpu(target: float) -> list[Ratio]:
    return [Ratio((PLAIN,), (ours,), target) for ours in (WITHOUT_GRAPHS, WITH_GRAPHS)]


GPU_CASES = [
    Case(
        "FedAvg, LeNet, 64 a round",
        {**LENET, "dataset": "grey.npz", "model": "lenet", "clients": 64, "clients_per_round": 64},
        on_a_gpu(10),
        2,
    ),
    Case(
        "CDMA_NC, dcgan at 64×64, 8 a round",
        {**GAN, "dataset": "colour.npz", "image_size": 64, "model": "dcgan"},
        on_a_gpu(2),
    ),
]


def beside_checkout(case: Case, checkout: Path) -> Case:
    """Return the case as a race against another checkout, which it may trail by a twentieth."""
    ratio = Ratio((OURS,), (Side("ours", checkout=checkout),), 1.05, at_most=True)
    return case._replace(ratios=[ratio])


def write_synthetic_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((305_000, 48), dtype=np.float32)
    y = x[:, 0] + x[:, 1] * x[:, 2] > 0
    np.savez(folder / "table.npz", x=x[5000:], y=y[5000:], x_test=x[:5000], y_test=y[:5000])
    np.savez(folder / "small-table.npz", x=x[5000:37_000], y=y[5000:37_000], x_test=x[:5000], y_test=y[:5000])
    for name, shape in {"grey": (1, 28, 28), "colour": (3, 32, 32), "frames": (12, 1, 32)}.items():
        y = np.arange(1920 + 200) % 10
        x = (rng.integers(128, size=(len(y), *shape)).T + 12 * y).T.astype(np.uint8)
        x = x / np.float32(127.5) - 1 if name == "frames" else x
        np.savez(folder / f"{name}.npz", x=x[200:], y=y[200:], x_test=x[:200], y_test=y[:200])
