"""What a coordinator can work out from all that it opens or records, in studies of synthetic patients on loopback."""

import itertools
import json
import math
import secrets
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedminimax.cli import main
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator import serve
from fedminimax.sites.masks.ring import Addend
from fedminimax.sites.site.consent import Insistence
from fedminimax.sites.site.masker import Masker
from fedminimax.utils.entries import floating
from tests.sites.support import NAMES, invite, log, spies, start_study, write_sites
from tests.support import metrics

SHORT = ["--rounds", 2, "--local-steps", 2]
# What the encoding is fitted to, and what an evaluation is worked out from.
STATISTICS = {"place", "label", "rows", "kind", "word", "bin"}
FIGURES = {"metric", "collapsed"}
IN_THE_CLEAR = {
    "layout": {"names", "has_header"},
    "summary": {"labels", "columns"},
    "ready": {"model"},
    "reply": {"gradients", "remembers", "state"},
    "figures": set(),
    "seeds": {"parts"},
    "goodbye": set(),
}


start = partial(start_study, SHORT)


def rows_at_each_site(part):
    founders = json.loads(Path("run/agreement.json").read_text())["founders"]
    return [founders[site]["labels"][0][part] for site in NAMES]


def dealings(positives, sizes, shares, whole):
    """Return the ways to deal the positives to three sites such that their shares, out of `whole`, have this sum."""
    counts = ((a, b, positives - a - b) for a, b in itertools.product(range(positives + 1), repeat=2))
    return [each for each in counts if each[2] >= 0 and abs(whole * np.divide(each, sizes).sum() - shares) <= 1.5]


@pytest.mark.parametrize("weighting", ["pooled", "equal"])
def test_an_honest_coordinator_opens_only_what_the_study_needs_and_no_sites_own_ratio(weighting, programs):
    words = ["--weighting", "equal"] * (weighting == "equal")
    start(programs, *words, changes=[spies.recording_what_is_opened, spies.recording])
    programs.finish()
    sums = [each for each in spies.opened() if "question" in each]
    (summary,) = ({tuple(key): x for key, x in each["entries"]} for each in sums if each["question"] == "the summary")
    # A model that validation has chosen is asked about again, with the same answer.
    evaluations = {each["question"]: each for each in sums if "evaluation" in each["question"]}.values()
    assert all(each in evaluations for each in sums if "evaluation" in each["question"])

    if weighting == "equal":
        sizes, (positives, *_) = rows_at_each_site("train"), summary["label", "yes", 0]
        no, yes = (summary["share", label, 0][0] for label in ("no", "yes"))
        # Were the sum as exact as a float, a search would leave the sites' own counts and next to nothing else.
        whole = (no + yes) // len(NAMES)
        assert len(dealings(positives, sizes, whole * len(NAMES) * positives / sum(sizes), whole)) > 20
        assert whole == max(sizes)
    assert {key[0] for key in summary} == STATISTICS | ({"share"} if weighting == "equal" else set())

    # The census comes in two steps, and holds nothing but the numbers of sites under digests.
    key, *counts = (each["entries"] for each in sums if "census" in each["question"])
    assert not key
    assert counts
    for (digest,), (sites, *others) in itertools.chain(*counts):
        assert (len(bytes.fromhex(digest)), sites in (1, 2, 3), others) == (16, True, [0, 0])

    rows = rows_at_each_site("test")
    for evaluation, *own in zip(evaluations, *(metrics(f"runs/{site}") for site in NAMES), strict=True):
        told = {key[2]: values for key, values in evaluation["entries"] if key[0] == "metric"}
        assert told.keys() == {"auc", "test_loss", "val_auc", "val_loss"}
        assert not any(any(values[:2]) for values in told.values())
        assert {key[0] for key, _ in evaluation["entries"]} == FIGURES
        assert evaluation["tensors"] == ["test/scores", "validation/scores"]
        # Beside the sizes, there are only the rows and the total loss of each split.
        test_rows, validation_rows, *losses = evaluation["numbers"]
        assert test_rows == sum(rows)
        assert validation_rows == sum(rows_at_each_site("validation")) + sum(rows_at_each_site("train"))
        counted, total, counted_in_validation, _ = map(floating, losses)
        assert [counted, counted_in_validation] == [test_rows, validation_rows]
        assert total == pytest.approx(np.dot(rows, [each["test_loss"] for each in own]), abs=3 * 2**-15)
        assert (total * 2**32).is_integer()

    reports = {name for each in spies.opened() for name in each.get("reports", ())}
    assert reports == {"train_loss", "load", "start_loss"}
    for each in (each for each in sums if each["question"].startswith("round")):
        assert set(each["tensors"]) <= {"vectors/update", "vectors/variate", "vectors/field"}
        assert not each["entries"]

    for answer in (each["answer"] for each in spies.received()):
        kind = answer.WhichOneof("body")
        assert {field.name for field, _ in getattr(answer, kind).ListFields()} <= IN_THE_CLEAR[kind]
        assert not any(label.name for label in answer.summary.labels)
        for column in answer.summary.columns:  # Its rows are given as all present or all missing.
            assert {field.name for field, _ in column.ListFields()} <= {"name", "kind", "unfit", "present"}
    assert "A sum does not hide what this site alone has" in " ".join(log("east").split())


def write_counted_sites(sizes, positives):
    Path("data").mkdir()
    rng = np.random.default_rng(0)
    for site, rows, ill in zip(NAMES, sizes, positives, strict=True):
        labels = [*(np.arange(rows) < ill), *[True, False] * 10]
        columns = {"dose": rng.normal(size=rows + 20), "split": ["train"] * rows + ["test"] * 20, "ill": labels}
        pl.DataFrame(columns).cast({"ill": int}).write_csv(f"data/{site}.csv")
    invite(*NAMES)


def closer_counts(share, positives, sizes):
    """Count the ways to deal the positives to three sites that fit this mean share better than the truth does."""
    miss = abs(share - np.divide(positives, sizes).mean())
    others = itertools.product(range(sum(positives)), repeat=2)
    dealt = ((a, b, sum(positives) - a - b) for a, b in others if a + b <= sum(positives))
    return sum(abs(share - np.divide(each, sizes).mean()) < miss for each in dealt)


@pytest.mark.parametrize(
    ("weighting", "sizes"), [("pooled", (151, 149, 155)), ("equal", (151, 149, 155)), ("equal", (97, 173, 211))]
)
def test_the_gradient_over_all_rows_cannot_be_solved_for_each_sites_positives(weighting, sizes, programs):
    """In the square loss, the scores cancel out of three coordinates, which leaves the share of positive rows."""
    positives = (31, 68, 47)
    write_counted_sites(sizes, positives)
    words = ["--split-column", "split", "--validation-share", 0, "--model", "linear", "--l2", 0, "--loss", "auc_square"]
    words += ["--algorithm", "CDMA_ONE", "--weighting", weighting, "--rounds", 1]
    programs.serve(*words, changes=[spies.recording_fields])
    for seed, site in enumerate(NAMES):
        programs.join(site, changes=[partial(spies.drawing_secrets_from, seed)])
    programs.finish()

    field, z = (np.load("collected.npz")[name].astype(float) for name in ("field", "z"))
    p = json.loads(Path("run/agreement.json").read_text())["plan"].get("mean_shares", [sum(positives) / sum(sizes)])[-1]
    share = p - (2 * (field[-4] - field[-5]) + field[-3] + field[-2]) / (2 * (1 + z[-1]))
    if weighting == "pooled":
        assert share == pytest.approx(sum(positives) / sum(sizes), abs=1e-6)
        return
    factors = [np.random.default_rng(seed).uniform(0.5, 1.5, rows) for seed, rows in enumerate(sizes)]
    trained = [pl.read_csv(f"data/{site}.csv")["ill"][:rows] for site, rows in zip(NAMES, sizes, strict=True)]
    assert share == pytest.approx(np.mean(list(map(np.average, trained, [0] * 3, factors))), abs=1e-6)
    assert closer_counts(share, positives, sizes) > 20


def test_enriched_batches_cannot_be_solved_for_each_sites_positives(programs):
    sizes, positives = (97, 173, 211), (11, 17, 29)
    write_counted_sites(sizes, positives)
    words = ["--split-column", "split", "--validation-share", 0, "--model", "linear", "--l2", 0, "--loss", "auc_square"]
    words += ["--algorithm", "Local_SGDA", "--local-steps", 1, "--primal-lr", 0.5, "--dual-lr", 0.5, "--rounds", 1]
    words += ["--weighting", "equal", "--batch-size", 32, "--positive-share", 0.25, "--score-start", 0.5]
    programs.serve(*words, changes=[spies.recording_fields])
    for seed, site in enumerate(NAMES):
        programs.join(site, changes=[partial(spies.drawing_secrets_from, seed)])
    programs.finish()

    step, z = (np.load("collected.npz")[name].astype(float) for name in ("field", "z"))
    p = json.loads(Path("run/agreement.json").read_text())["plan"]["mean_shares"][-1]
    share = p + (2 * (step[-4] - step[-5]) + step[-3] + step[-2]) / 0.5 / (2 * (1 + z[-1]))
    assert share == pytest.approx(np.divide(positives, sizes).mean(), abs=0.05)
    assert closer_counts(share, positives, sizes) > 20


def test_a_single_step_cannot_be_solved_for_the_positives_in_each_sites_batch(programs):
    words = ["--algorithm", "Local_SGDA", "--local-steps", 1, "--rounds", 1, "--model", "linear", "--l2", 0]
    words += ["--loss", "auc_square", "--primal-lr", 0.5, "--dual-lr", 0.5, "--batch-size", 8]
    words += ["--score-start", 0.5]  # At 0, the projection would cut a step off.
    start(
        programs,
        *words,
        changes=[spies.recording_fields],
        of_sites=lambda site: [partial(spies.drawing_secrets_from, NAMES.index(site))],
    )
    programs.finish()
    sizes = rows_at_each_site("train")
    step, z = (np.load("collected.npz")[name].astype(float) for name in ("field", "z"))
    p = json.loads(Path("run/agreement.json").read_text())["plan"]["classes"][1]["train"] / sum(sizes)
    share = p + (2 * (step[-4] - step[-5]) + step[-3] + step[-2]) / 0.5 / (2 * (1 + z[-1]))
    whole = [np.dot(counts, sizes) / 8 / sum(sizes) for counts in itertools.product(range(9), repeat=3)]
    assert 0 < share < 1
    assert np.abs(np.subtract(whole, share)).min() > 1e-5


def test_under_client_privacy_no_sum_holds_the_sites_largest_values(programs):
    words = ["--dp", "client", "--epsilon", 3, "--statistics-epsilon", 0]
    start(programs, *words, changes=[spies.recording_what_is_opened])
    programs.finish()
    bounds = [bound for each in spies.opened() for bound in each.get("bounds", {}).values()]
    assert len(bounds) >= 2
    assert not any(bounds)


@pytest.mark.parametrize(
    ("with_another", "message"),
    [("weight", "chooses the sites' weights"), ("state", "has been opened for another model, state or weights")],
)
def test_a_question_that_is_repeated_in_another_way_is_refused(with_another, message, programs):
    start(programs, "--algorithm", "SCAFFOLD", changes=[partial(spies.repeating_round_2, with_another)])
    statuses = [programs.status(site) for site in NAMES]
    assert not Path("isolated").exists()
    assert statuses == [2, 2, 2]
    assert message in log("east")


@pytest.mark.slow
def test_sites_that_share_their_noise_refuse_a_sum_of_fewer(programs):
    words = ["--dp", "client", "--epsilon", 3, "--statistics-epsilon", 0]
    start(programs, *words, sites=(*NAMES, "south"), changes=[spies.leaving_west_out_of_the_rounds])
    assert programs.status("east") == 2
    assert "the noise is shared by 4 sites, and the sum has only 3" in log("east")


def test_a_long_term_key_that_leaks_later_unmasks_no_recorded_reply(programs, monkeypatch):
    spying = partial(spies.keeping_true_replies, "east")
    words = ["--algorithm", "FedAvg", "--rounds", 1]
    start(programs, *words, changes=[spies.recording], of_sites=lambda site: [spying] * (site == "east"))
    programs.finish()
    of_east = (each for each in spies.received() if each["site"] == "east")
    recorded = {each["kind"]: each for each in of_east if each["sum"].question == "round 1 (train 1)"}
    (stolen,) = (
        keys["exchange"]
        for path in Path("state/fedminimax/keys").iterdir()
        if (keys := json.loads(path.read_text()))["site"] == "east"
    )

    # The thief has the site's code mask zeros, with the site's key and folder, and the seed that it told.
    thief = Masker("east", X25519PrivateKey.from_private_bytes(bytes.fromhex(stolen)), Path("runs/east"), Insistence())
    seed, true = recorded["unmask"]["answer"].seeds.parts[0], np.load("true-east-1.npy")
    monkeypatch.setattr(secrets, "token_bytes", lambda size: seed * (size // len(seed)))
    zeros = Addend({"vectors/update": torch.zeros(len(true))})
    masks = thief.masked(pb.Answer(), zeros, 1, recorded["ask"]["sum"]).tensors["words"].numpy()
    guess = np.frombuffer(recorded["ask"]["words"], np.int32) - masks
    # Noise has a correlation of about 1/√n with the reply, and ten times that has a chance of 1e-23.
    assert abs(np.corrcoef(guess, true)[0, 1]) < 10 / math.sqrt(len(true)) < 0.5


class WaitingError(BaseException):
    """The coordinator is about to wait for its sites. The argument is the study that it has for them."""


@pytest.fixture
def study_of(monkeypatch):
    def stop(dispatcher, terms, agreement, init):
        raise WaitingError(terms("table").study)

    def served(*words):
        with pytest.raises(WaitingError) as caught:
            main(["serve", *words])
        return {name: json.loads(value) for name, value in caught.value.args[0].settings.items()}

    monkeypatch.setattr(serve, "Handshake", stop)
    return served


def test_every_site_answers_in_every_round_unless_the_study_says_otherwise(study_of):
    invite(*(f"site{number}" for number in range(12)))
    assert study_of()["clients_per_round"] >= 12
    assert study_of("--clients-per-round", "8")["clients_per_round"] == 8


def test_half_precision_is_refused_where_masks_would_undo_its_saving(study_of, capsys):
    invite(*NAMES)
    assert main(["serve", "--reply-precision", "bf16"]) == 2
    assert "would save nothing. Leave it out, or give --secure-aggregation false" in capsys.readouterr().err
    assert study_of("--reply-precision", "bf16", "--secure-aggregation", "false")["reply_precision"] == "bf16"


def test_the_coordinator_hears_no_text_of_a_sites_error(programs):
    write_sites()
    invite(*NAMES)
    with Path("data/east.csv").open("a") as file:
        file.write("P-1,50,2,surgery,no,one cell too many\n")
    programs.serve(*SHORT)
    programs.join("east")
    assert programs.status("east") == 2
    assert "east.csv" in log("east")
    programs.wait_for("serve", "its own terminal says what")
    assert "east.csv" not in log("serve") + Path("runs/east/sent.jsonl").read_text()
