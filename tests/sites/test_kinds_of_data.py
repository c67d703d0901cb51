"""Studies of each kind of data and label, with every end a process of its own. All the rows are synthetic."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from fedminimax.cli import main
from fedminimax.runs.storage.saved import read_model_file
from tests.sites.support import NAMES, UNMASKED, invite, log, simulate, write_sites
from tests.support import TO_ROUNDING, gap, metrics, weights

FLAGS = ["--primal-lr", 0.2, "--local-steps", 3, "--rounds", 3]
SCANS = ["--image-column", "path", "--label", "top,left", "--batch-size", 8, "--local-steps", 2, "--rounds", 2]


@pytest.fixture(autouse=True)
def federation():
    invite(*NAMES)


def write_scans(rows=60):
    """A finding brightens its half of the image. Only west has colour, and only north leaves labels unknown."""
    Path("data").mkdir()
    for number, site in enumerate(NAMES):
        rng, count = np.random.default_rng(number), rows + 10 * number
        marks = (rng.random((count, 2)) < (0.3 + 0.1 * number, 0.5)).astype(int)
        Path(f"scans/{site}").mkdir(parents=True)
        for row, (top, left) in enumerate(marks):
            pixels = rng.integers(100, size=(16, 16, 3), dtype=np.uint8)
            pixels[:8] += np.uint8(60 * top)
            pixels[:, :8] += np.uint8(60 * left)
            Image.fromarray(pixels if site == "west" else pixels[..., 0]).save(f"scans/{site}/{row}.png")
        marks[: 12 * (site == "north"), 1] = -1
        paths = [f"{site}/{row}.png" for row in range(count)]
        pl.DataFrame({"path": paths, "top": marks[:, 0], "left": marks[:, 1]}).write_csv(f"data/{site}.csv")


def told(site, kind):
    entries = map(json.loads, Path(f"runs/{site}/sent.jsonl").read_text().splitlines())
    return [entry[kind] for entry in entries if kind in entry]


def report(folder):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.mark.slow
def test_images_with_several_labels_and_a_trained_network_equal_their_simulation(programs):
    write_scans()
    words, own = [*SCANS, "--model", "mlp", "--fewest-rows", 2], ["--image-root", "scans"]
    Path(simulate(*words, *own, "--task", "classify", "--rounds", 8)).rename("start")
    words += ["--init", "start", "--algorithm", "CODASCA", "--loss", "auc_margin", "--primal-lr", 0.1]
    programs.serve(*words)
    for site in NAMES:
        programs.join(site, *own, "--share-figures", "--init", "start", "--fewest-rows", 2, compare=site == "east")
    simulated = simulate(*words, *own)
    programs.finish()
    for folder in ("run", "runs/east"):
        assert gap(weights(folder), weights(simulated)) < TO_ROUNDING
    assert gap(weights("run"), weights("start")) > 100 * TO_ROUNDING
    for label, expected in report(simulated)["labels"].items():
        real = report("run")["labels"][label]
        assert [real["test"][key] for key in ("rows", "positives")] == [
            expected["test"][key] for key in ("rows", "positives")
        ]
        assert real["test"]["auc"] == pytest.approx(expected["test"]["auc"], abs=0.03)  # From buckets.
        assert real["clients"]["north"]["auc"] == pytest.approx(expected["clients"]["north"]["auc"])
    facts = [read_model_file(Path(folder, "model.safetensors"))[1] for folder in ("run", "runs/east")]
    assert facts[0]["findings"] == facts[1]["findings"]
    assert facts[1]["input_shape"] == [3, 16, 16]
    assert main(["predict", "runs/east", "data/east.csv", *own, "--out", "scores.csv"]) == 0
    assert len(pl.read_csv("scores.csv")) == 60


def test_a_rare_label_is_not_counted_and_no_combination_is_told(programs):
    write_sites()
    for site in NAMES:
        table = pl.read_csv(f"data/{site}.csv")
        rare = np.arange(len(table)) < (4 if site == "east" else 70)
        table.with_columns(rare=rare.astype(int), split=pl.Series(["train", "test"] * (len(table) // 2))).write_csv(
            f"data/{site}.csv"
        )
    programs.serve(*FLAGS, "--label", "ill,rare", "--split-column", "split", "--validation-share", 0, *UNMASKED)
    for site in NAMES:
        programs.join(site)
    programs.finish()
    (summary,) = told("east", "summary")
    assert summary["labels"] == [{"train": 60, "test": 60}]
    assert summary["positives"][1] == {"name": "rare"}
    assert summary["negatives"][1] == {"name": "rare", "train": 60, "test": 60}
    for figures in told("east", "figures"):
        assert max(figures["sums"]["test/scores"]["places"]) < 2 * 1024  # Those are the first label's buckets.
        assert {"name": "auc_rare"} in figures["metrics"]
    assert "fewer than 5 test rows are on one side of 'rare'" in log("east")
    assert "positives and negatives where they are 5 or more rows" in " ".join(log("east").split())
    assert report("run")["labels"]["rare"]["test"]["positives"] == 70


def test_a_private_study_of_several_labels_tells_noisy_counts_alone(programs):
    write_scans()
    programs.serve(*SCANS, "--model", "linear", "--dp", "example", "--epsilon", 1, *UNMASKED)
    for site in NAMES:
        programs.join(site, "--image-root", "scans")
    programs.finish()
    counted = [
        sum(each.get(part, 0) for part in ("train", "validation", "test"))
        for site in NAMES
        for each in told(site, "summary")[0]["positives"]
    ]
    exact = [(pl.read_csv(f"data/{site}.csv")[label] == 1).sum() for site in NAMES for label in ("top", "left")]
    assert len(counted) == len(exact)
    assert counted != exact
    assert {key for figures in told("east", "figures") for key in figures} == {"rows", "sums"}
    assert told("east", "figures")[-1]["sums"].keys() == {"test", "validation", "variance"}


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--fair-groups classes", "--algorithm DRFA", "--fair-groups shift"])
def test_the_task_fair_equals_its_simulation(words, programs):
    write_sites()
    for site in NAMES:
        table = pl.read_csv(f"data/{site}.csv")
        table.with_columns(shift=pl.Series(["day", "day", "day", "night"] * (len(table) // 4))).write_csv(
            f"data/{site}.csv"
        )
    words = [*FLAGS, "--task", "fair", "--label", "ill", "--validation-share", 0, *words.split()]
    programs.serve(*words, "--secure-aggregation", "DRFA" not in words)
    for site in NAMES:
        programs.join(site, "--share-figures")
    simulated = simulate(*words)
    programs.finish()
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING
    assert metrics("run")[-1]["worst_accuracy"] == pytest.approx(metrics(simulated)[-1]["worst_accuracy"])
    for name, expected in report(simulated)["groups"].items():
        assert report("run")["groups"][name] == pytest.approx(expected, rel=1e-4)
    groups = len(report(simulated)["groups"])
    for cells in (figures["sums"]["test/groups"] for figures in told("east", "figures")):
        assert min(rows for place, rows in zip(cells["places"], cells["values"], strict=True) if place < groups) >= 5


@pytest.mark.slow
def test_a_site_refuses_a_gans_images_outside_their_range_and_may_join_with_them_scaled(programs):
    assert main(["invite", "--revoke", "west"]) == 0
    x, y = np.random.default_rng(0).uniform(-1, 1, (60, 1, 8, 8)), np.arange(60) % 2
    np.savez("east", x=16 * x, y=y)
    np.savez("north", x=x, y=y)
    programs.serve("--task", "gan", "--model", "small-gan", "--score-samples", 20, "--rounds", 1)
    programs.join("north", file="north.npz")
    programs.join("east", file="east.npz")
    assert programs.status("east") == 2
    assert "needs pixels in [−1, 1]. Scale east.npz to that range" in log("east")
    np.savez("east", x=x, y=y)
    programs.join("east", file="east.npz")
    programs.finish()


@pytest.mark.parametrize("has_masks", [True, False])
def test_libsvm_files_that_count_from_0_and_from_1_are_refused(has_masks, programs):
    for site in NAMES:
        first = int(site != "east")
        Path(f"{site}.libsvm").write_text("".join(f"{row % 2} {first}:{row} {first + 1}:1\n" for row in range(60)))
    programs.serve(*FLAGS, "--secure-aggregation", has_masks)
    for site in NAMES:
        programs.join(site, file=f"{site}.libsvm")
    finder = "east" if has_masks else "serve"
    assert programs.status(finder) == 2
    assert "east counts its features from 0, and " in log(finder)


@pytest.mark.slow
def test_libsvm_files_share_an_encoding_without_their_rare_features_and_each_is_thinned(programs):
    rng, labels = np.random.default_rng(0), {}
    for site in NAMES:
        x = rng.normal(size=(300, 3))
        labels[site] = x[:, 0] + x[:, 1] > 0
        own = {"east": " 7:{}", "north": "", "west": ""}[site]
        lines = [
            f"{2 * y - 1:+d} 1:{a} 2:{b}{own.format(c)}" for y, (a, b, c) in zip(labels[site].tolist(), x, strict=True)
        ]
        lines[:3] = [f"{line} 99:1" for line in lines[:3]]
        Path(f"{site}.libsvm").write_text("\n".join(lines))
    programs.serve(*FLAGS, "--rounds", 20, "--model", "linear", "--imratio", 0.2, "--positive", 1)
    for site in NAMES:
        programs.join(site, file=f"{site}.libsvm")
    programs.finish()
    assert read_model_file(Path("run/model.safetensors"))[1]["encoding"]["indices"] == [1, 2]
    summary = json.loads(Path("run/agreement.json").read_text())["plan"]["pooled"]
    assert [column["name"] for column in summary["columns"]] == ["1", "2"]
    assert "of the column '7', all its values" in log("east")
    counts = {each["name"]: each["train"] for each in summary["labels"]}
    assert counts["+1"] == pytest.approx(counts["-1"] / 4, abs=1.5)
    assert main(["predict", "runs/west", "west.libsvm", "--out", "scores.csv"]) == 0
    assert roc_auc_score(labels["west"], pl.read_csv("scores.csv")["score"]) > 0.95
