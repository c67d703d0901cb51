"""DCGANs on real images, on one rank and on two."""

import itertools
import math
import tarfile
from pathlib import Path

import pytest
from PIL import Image

from tests.distributed.test_ranks import into, train_all, train_here
from tests.support import ON_THE_STANDIN, SHARED, TO_ROUNDING, execute, gap, metrics, needs_gpus, needs_shared, weights

EIGHT = [
    *("CDMA_NC", "CDMA_ONE", "CDMA_ADA", "Local_SGDA_Plus", "Extra_Step_Local_SGD"),
    *("CODA_Plus", "CODASCA", "Catalyst_Scaffold_S"),
]


def write_celeba_layout(pictures):
    """CIFAR pictures stand in for the faces, at CelebA's size and with its lists."""
    Path("data/celeba/img_align_celeba").mkdir(parents=True)
    names = [f"{number:06}.jpg" for number in range(len(pictures))]
    for name, picture in zip(names, pictures, strict=True):
        Image.open(picture).resize((178, 218)).save(f"data/celeba/img_align_celeba/{name}")
    lists = {
        "list_attr_celeba": [
            str(len(names)),
            "Male Young",
            *(f"{name} {(-1) ** row} 1" for row, name in enumerate(names)),
        ],
        "list_eval_partition": [f"{name} {2 * (row < 4)}" for row, name in enumerate(names)],
        "identity_CelebA": [f"{name} {row % 9}" for row, name in enumerate(names)],
    }
    for stem, lines in lists.items():
        Path(f"data/celeba/{stem}.txt").write_text("\n".join(lines))


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpus(1))])
def test_the_eight_algorithms_agree_on_one_and_two_ranks(device):
    pytest.importorskip("torch_fidelity")
    with tarfile.open(archive := SHARED / "cifar10-sample.tar.gz") as members:
        # Training the feature classifier on all of them would take longer than the runs.
        names = [member.name for member in members if member.isfile()][::8]
    execute("tar", "xzf", archive, *names, check=True)
    cifar = Path("cifar10-sample")
    write_celeba_layout(sorted(cifar.glob("test/*/*.png"))[::3])
    common = {"task": "gan", "model": "dcgan", "width": 4, "rounds": 3, "local_steps": 2, "batch_size": 6}
    common |= {"clients_per_round": 4, "drop_ratio": 0.5, "primal_lr": 1e-3, "dual_lr": 1e-3, "score_samples": 20}
    datasets = {"cifar": {"dataset": str(cifar), "clients": 40}, "celeba": {"dataset": "celeba"}}
    algorithms = ["CDMA_ONE"] if ON_THE_STANDIN else EIGHT  # It would take too long over all.
    runs = {
        f"{name} {algorithm}": {**common, **data, "algorithm": algorithm, "device": device}
        for algorithm, (name, data) in zip(algorithms, itertools.cycle(datasets.items()))
    }
    train_all(2, into(2, runs), forked=device == "cpu" or ON_THE_STANDIN)
    train_here(into(1, runs))

    for name in runs:
        assert gap(weights(f"2/{name}"), weights(f"1/{name}")) < TO_ROUNDING, name
        for two, one in zip(metrics(f"2/{name}"), metrics(f"1/{name}"), strict=True):
            assert all(map(math.isfinite, two.values())), name
            assert [two["train_loss"], two["fid"]] == pytest.approx([one["train_loss"], one["fid"]], rel=1e-2), name
