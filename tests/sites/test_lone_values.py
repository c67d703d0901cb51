"""What one site alone has stays out of a masked study's statistics and encoding. The patients are synthetic."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import load
from fedminimax.data.schema import Summary
from fedminimax.data.summaries.columns import ColumnSummary
from fedminimax.data.summaries.histogram import Bin, Histogram
from fedminimax.data.summaries.shared_summary import Holdings
from fedminimax.errors import InputError
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.sites.agreement import read_agreement
from tests.sites.support import NAMES, invite, log, simulate, spies, start_study
from tests.support import status

SECRETS = ("hansen", "FEMALE", "YES", "kuru", (7777.0).hex())
USUAL = ["--split-column", "split", "--validation-share", 0, "--model", "linear"]
SPYING = [spies.recording_what_is_opened, spies.recording]


def write_patients():
    """Only east has a ward, a group, a sentinel, blank doses and one patient's label. It also writes in capitals."""
    Path("data").mkdir()
    for number, site in enumerate(NAMES):
        rng, row = np.random.default_rng(number), np.arange(200)
        columns = {
            "split": np.where(row < 160, "train", "test"),
            "age": rng.normal(50, 10, 200).round(3),
            "dose": rng.gamma(2, 2, 200).round(3),
            "ward": np.where(row % 2, "surgery", "cardiology").astype(object),
            "people": np.where(row % 4 < 2, "Female", "Male").astype(object),
            "ill": np.where(row % 5 < 2, "yes", "no").astype(object),
        }
        if site == "east":
            columns["ward"][:37], columns["age"][40:63], columns["dose"][70:89] = "hansen", 7777, np.nan
            columns["people"][columns["people"] == "Female"] = "FEMALE"
            columns["people"][100:129] = "sami"
            columns["ill"][columns["ill"] == "yes"] = "YES"
            columns["ill"][2] = "kuru"
        table = pl.DataFrame({name: cells.tolist() for name, cells in columns.items()})
        table.fill_nan(None).write_csv(f"data/{site}.csv")


def run_study(programs, *words):
    programs.serve(*USUAL, *words, changes=SPYING)
    for site in NAMES:
        programs.join(site)
    programs.finish()


def seen_by_the_coordinator():
    """Return the text of all that it has opened, been told in the clear, printed or stored."""
    keys = [key for each in spies.opened() for key, _ in each.get("entries", ())]
    answers = [entry["answer"] for entry in spies.received()]
    clear = [str(part) for answer in answers for part in (answer.layout, answer.summary, answer.refusal)]
    files = [path for folder in ("run", "federation") for path in Path(folder).rglob("*") if path.is_file()]
    stored = [path.read_text() for path in files if path.suffix in (".json", ".csv", ".toml", ".log")]
    return "\n".join([json.dumps(keys), *clear, *stored, log("serve")])


@pytest.mark.parametrize(
    "task",
    ["--task fair --fair-groups people", "--task constrained --constraint demographic_parity --protected people"],
)
def test_of_what_one_site_alone_has_only_a_protected_group_is_named_and_the_site_is_told(task, programs):
    write_patients()
    invite(*NAMES)
    run_study(programs, *task.split(), "--rounds", 1)
    assert [secret for secret in SECRETS if secret in seen_by_the_coordinator()] == []

    (summary,) = (each["entries"] for each in spies.opened() if each.get("question") == "the summary")
    summary = {tuple(key): values for key, values in summary}
    # Nothing is left over for a subtraction to find: 480 training rows, all present, and all in a category or bin.
    for column in ("age", "dose", "ward"):
        assert summary["rows", column][:2] == [480, 0]
        assert sum(x[0] for key, x in summary.items() if key[0] in ("word", "bin", "value") and key[1] == column) == 480
    assert {key[1]: x[0] for key, x in summary.items() if key[0] == "label"} == {"no": 288, "yes": 192}
    assert {x[0] for key, x in summary.items() if key[0] == "place"} == {3}

    plan = read_agreement(Path("run")).plan
    features = {feature.name: feature for feature in plan.features}
    assert features["ward"].values == ["cardiology", "surgery"]
    assert not features["age"].spikes
    assert not features["dose"].flag_missing
    assert features["age"].mean == pytest.approx(50, abs=2)
    assert {name.split("\t")[0] for name in plan.subgroups} - {"(rare)"} == {"sami", "female", "Male"}
    if "constrained" in task:
        rows = load("run").predict("data/east.csv")[:160].with_columns(called=pl.col("prediction") == "yes")
        told = json.loads(Path("run/report.json").read_text())["constraint"]["groups"]["sami"]["positive_rate"]
        assert told["training_value"] == pytest.approx(rows.filter(people="sami")["called"].mean())

    for left_out in ("the labels, 'kuru'", "'ward', 'hansen'", "the value 7777", "are missing"):
        assert log("east").count(left_out) == 1
    assert "159 training" in log("east")
    assert "left out, since" not in log("north")

    if "fair" in task:  # After a restart the site knows no census, and must arrive at the same rows.
        run_study(programs, *task.split(), "--rounds", 2)
        assert status("run")["round"] == 2


@pytest.mark.slow
def test_a_site_that_crashes_after_the_census_is_waited_for_even_under_a_quorum(programs):
    sites = (*NAMES, "south")
    crash = partial(spies.site_crashing, "asked", "the summary")
    start_study(["--rounds", 1, "--quorum", 3], programs, sites=sites, of_sites=lambda site: [crash] * (site == "east"))
    assert programs.status("east") == 9
    programs.join("east")
    programs.finish()
    assert read_agreement(Path("run")).plan.pooled_sites == sorted(sites)


def test_a_study_keeps_the_inputs_of_the_model_that_it_starts_from(programs):
    write_patients()
    invite(*NAMES)
    start = simulate(*USUAL, "--positive", "yes", "--rounds", 1)
    programs.serve(*USUAL, "--positive", "yes", "--rounds", 1, "--init", start)
    for site in NAMES:
        programs.join(site, "--init", start)
    programs.finish()
    before, after = (read_model_file(Path(run, "model.safetensors"))[1]["encoding"] for run in (start, "runs/west"))
    assert "hansen" in str(before["columns"])
    assert after["columns"] == before["columns"]


@pytest.mark.slow
def test_a_study_keeps_the_libsvm_features_of_the_model_that_it_starts_from(programs):
    for site in NAMES:
        lines = (f"{row % 2} 1:{row % 7}" + f" 5:{row % 3}" * (site == "east") for row in range(90))
        Path(f"{site}.libsvm").write_text("\n".join(lines))
    invite(*NAMES)
    start = simulate("--model", "linear", "--rounds", 1, dataset="east.libsvm")
    programs.serve("--model", "linear", "--rounds", 1, "--init", start)
    for site in NAMES:
        programs.join(site, "--init", start, file=f"{site}.libsvm")
    programs.finish()
    assert read_model_file(Path("runs/west/model.safetensors"))[1]["encoding"]["indices"] == [1, 5]


def shared_parts(summaries, positive=(), targets=(), has_fixed_columns=True):
    """Return each site's shared part, with the census taken in the clear."""
    sites = [Holdings(each, True, has_fixed_columns, targets, positive, fewest_rows=5) for each in summaries]
    holders = Counter(value for site in sites for value in site.held())
    return [site.shared(lambda value: holders[value] * (holders[value] > 1))[0] for site in sites]


def labelled(**rows):
    return Summary(list(rows), np.array([list(rows.values()), [0] * len(rows), [1] * len(rows)]))


def with_column(*bins, name="x"):
    rows = sum(each.rows for each in bins)
    return Summary(["no"], np.array([[rows], [0], [1]]), {name: ColumnSummary(rows, 0, bins=bins, kind="number")})


def test_a_class_of_one_site_is_named_if_it_has_enough_rows_or_the_study_asks_for_it():
    first, *_ = shared_parts([labelled(no=9, yes=20, odd=1, asked=1), labelled(no=30), labelled(no=8)], ["asked"])
    assert dict(zip(first.labels, first.counts[0], strict=True)) == {"no": 9, "yes": 21, "asked": 1}
    with pytest.raises(InputError, match="Write the labels as the other sites do"):
        shared_parts([labelled(one=3, two=3), labelled(no=30), labelled(no=8)])


def test_a_lone_bin_joins_a_shared_one_and_the_moments_stay():
    body, tail = [Bin(50, 20.0, 3.0), Bin(100, 45.0, 8.0)], Bin(6, 70.0, 4.0)
    first, *_ = shared_parts([with_column(*body, tail), with_column(*body), with_column(*body)])
    assert [each.rows for each in first.columns["x"].bins] == [50, 106]
    mean = (50 * 20 + 100 * 45 + 6 * 70) / 156
    squares = (50 * (20**2 + 9) + 100 * (45**2 + 64) + 6 * (70**2 + 16)) / 156
    assert Histogram.added(first.columns["x"].bins).moments() == pytest.approx((mean, np.sqrt(squares - mean**2)))


def test_targets_whose_ranges_do_not_meet_are_still_summed():
    sites = [with_column(Bin(50, mean, 1.0)) for mean in (10.0, 100.0, 1000.0)]
    parts = [each.columns["x"] for each in shared_parts(sites, targets=["x"])]
    assert [(each.bins, each.moments) for each in parts] == [([], (mean, 1.0)) for mean in (10, 100, 1000)]


def test_sites_whose_ranges_hardly_meet_give_the_scale_of_their_pooled_rows():
    children = [Bin(200, 11.0, 2.0), Bin(20, 16.5, 0.5)]
    adults, elderly = [Bin(100, 25.0, 4.0), Bin(300, 48.0, 9.0)], [Bin(200, 78.0, 8.0)]
    parts = shared_parts([with_column(*bins) for bins in (children, adults, elderly)])
    told = Histogram.added(each for part in parts for each in part.columns["x"].bins)
    assert told.moments() == pytest.approx(Histogram.added([*children, *adults, *elderly]).moments())


def test_the_coordinator_gives_no_false_reason_for_a_column_that_no_two_sites_share(programs):
    write_patients()
    for site in NAMES:
        wings = pl.Series("wing", [f"{site} {row % 3}" for row in range(200)])
        pl.read_csv(f"data/{site}.csv").insert_column(0, wings).write_csv(f"data/{site}.csv")
    invite(*NAMES)
    run_study(programs, "--rounds", 1)
    assert "wing (too rare, or no two sites share a value)" in " ".join(log("serve").split())


def test_a_feature_that_one_site_alone_names_is_not_named():
    sites = [with_column(Bin(50, 3.0, 1.0), name=name) for name in ("7", "2", "2")]
    assert [list(each.columns) for each in shared_parts(sites, has_fixed_columns=False)] == [[], ["2"], ["2"]]


def test_whole_numbers_that_one_site_lists_and_the_others_bin_are_not_lost():
    listed, binned = [Bin(50, float(years), 0.0) for years in (9, 10, 11, 12)], [Bin(50, 12.0, 0.0), Bin(90, 11.0, 2.0)]
    first, *_ = shared_parts([with_column(*bins) for bins in (listed, binned, binned)])
    assert first.columns["x"].bins == [pytest.approx((150, 10, (2 / 3) ** 0.5)), (50, 12, 0)]
