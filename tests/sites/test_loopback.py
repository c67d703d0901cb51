"""Whole studies on synthetic patients, with every end a process of its own."""

import json
import os
import signal
import struct
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors import safe_open
from sklearn.datasets import load_digits

from fedminimax.cli import main
from tests.data.tabular.support import encoded_by
from tests.sites.support import NAMES, UNMASKED, assert_alike, children, invite, log, simulate, write_sites
from tests.support import NETWORKS, TO_ROUNDING, build, gap, metrics, play, status, wait_until, weights

FLAGS = ["--primal-lr", 0.2, "--dual-lr", 0.2, "--local-steps", 3, "--rounds", 5]


@pytest.fixture(autouse=True)
def federation():
    write_sites()
    invite(*NAMES)


def encoding_of(run):
    with safe_open(f"{run}/model.safetensors", "pt") as file:
        return json.loads(file.metadata()["fedminimax"])["encoding"]


def sent_by(site):
    return [json.loads(line) for line in Path(f"runs/{site}/sent.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "words",
    [
        "--algorithm Catalyst_Scaffold_S --prox 0.1 --aggregator median --tolerate 1 --reply-precision bf16",
        "--algorithm CDMA_ADA --dp example --epsilon 3 --privacy-seed known --statistics-epsilon 0",
        f"--algorithm SCAFFOLD --task robust --model {NETWORKS}:normalised --worker-momentum 0.5",
    ],
    ids=["robust rule", "private", "own model with buffers"],
)
def test_a_run_equals_its_simulation(words, programs):
    programs.serve(*FLAGS, *words.split())
    for site in NAMES:
        programs.join(site, *["--model", f"{NETWORKS}:normalised"] * ("--model" in words))
    simulated = simulate(*FLAGS, *words.split())
    programs.finish()
    assert_alike(encoding_of("run")["columns"], encoding_of(simulated)["columns"])
    # A reply that is rounded to bf16 may fall to either side.
    assert gap(weights("run"), weights(simulated)) < (1e-3 if "bf16" in words else TO_ROUNDING)
    if "--dp" in words:
        assert all(2.99 < metrics(folder)[-1]["epsilon"] <= 3 for folder in ("run", *(f"runs/{s}" for s in NAMES)))
        assert not any("reports" in entry.get("reply", {}) for entry in sent_by("east"))
        assert "the coordinator can take the noise off" in log("east")


def test_a_new_transform_serves_sites_as_it_does_simulated_clients(programs, monkeypatch):
    flags, changes = [*FLAGS, "--algorithm", "FedAvg", "--model", "linear"], [children.sending_signs]
    programs.serve(*flags, *UNMASKED, changes=changes)
    for site in NAMES:
        programs.join(site, changes=changes)
    children.sending_signs(monkeypatch.setattr)
    simulated = simulate(*flags)
    programs.finish()
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING
    # A sign for each weight and for the loss's three variables, and one scale.
    expected = 5 * len(NAMES) * (len(weights("run")) + 3 + 4)
    assert metrics("run")[-1]["bytes_up"] == metrics(simulated)[-1]["bytes_up"] == expected


@pytest.mark.slow
def test_odd_columns_are_encoded_as_in_simulation_and_a_wild_cell_is_named_at_its_site_alone(programs):
    rng = np.random.default_rng(0)
    for site in NAMES:
        table = pl.read_csv(f"data/{site}.csv")
        rows, age = len(table), table["age"].to_numpy().copy()
        age[20] = 987_654 if site == "north" else age[20]
        # Every site fills the same four bins, so masks leave none out.
        cost = 8.0 ** rng.integers(4, size=rows) * rng.uniform(1, 2, rows) * (rng.random(rows) < 0.6)
        seen = np.datetime_as_string(rng.integers(1e7, size=rows).astype("datetime64[s]"))
        table.with_columns(age=age, cost=cost, seen=seen).write_csv(f"data/{site}.csv")
    programs.serve(*FLAGS, "--label", "ill")
    for site in NAMES:
        programs.join(site)
    simulated = simulate(*FLAGS, "--label", "ill")
    programs.finish()
    assert_alike(encoding_of("run")["columns"], encoding_of(simulated)["columns"])
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING
    assert "cost (log; 0 flagged)" in log("serve")
    assert "seen (also hour and weekday)" in log("serve")
    assert "north.csv, line 22, column 'age': '987654.0' lies far" in log("north")
    assert "lies far" not in log("serve") + log("east")
    columns = json.loads(Path("run/agreement.json").read_text())["plan"]["pooled"]["columns"]
    (ages,) = (column["bins"] for column in columns if column["name"] == "age")
    assert all(each["rows"] >= 5 and each["mean"] < 100 for each in ages)


@pytest.mark.slow
def test_rounds_that_a_restart_repeats_cost_no_epsilon_and_a_longer_study_needs_each_sites_consent(programs):
    assert main(["invite", "--revoke", "west"]) == 0
    words = [*FLAGS, "--algorithm", "SCAFFOLD", "--dp", "example", "--epsilon", 3, "--checkpoint-every", 0]
    Path("hold").write_text("4")
    programs.serve(*words, "--checkpoint-time", 0)
    programs.join("east", changes=[children.holding])
    programs.join("north")
    wait_until(Path("held-at-4").exists)
    programs.kill("serve")
    programs.serve(*words)
    for site in NAMES[:2]:
        programs.kill(site)
        programs.join(site)
    programs.finish()
    replies = [(entry["round"], entry["sha256"]) for entry in sent_by("north") if "tensors" in entry]
    assert len(replies) >= 9
    assert len(set(replies)) == 5
    assert 2.99 < metrics("runs/north/private")[-1]["epsilon"] <= 3

    programs.serve("--rounds", 7, "--epsilon", 4)
    programs.join("east")
    assert programs.status("east") == 2
    assert "To allow it, give join --epsilon 4" in log("east")
    for site in NAMES[:2]:
        programs.join(site, "--epsilon", 4)
    programs.finish()
    assert metrics("runs/north/private")[-1]["epsilon"] > 3
    assert gap(weights("runs/east"), weights("run")) == 0


@pytest.mark.slow
def test_fine_tuning_starts_from_the_coordinators_weights_unless_a_site_names_others(programs):
    for name, seed in (("start", 1), ("other", 2)):
        Path(simulate("--rounds", 1, "--seed", seed)).rename(name)
    words = [*FLAGS, "--init", "start", "--freeze", "backbone", "--loss", "auc_margin"]
    programs.serve(*words)
    for site, init in zip(NAMES, ("start", "start", "other"), strict=True):
        programs.join(site, "--init", init)
    assert programs.status("west") == 2
    assert "neither the model that the coordinator sends" in log("west")
    programs.join("west")
    simulated = simulate(*words)
    programs.finish()
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING


def test_nothing_that_a_site_sends_holds_any_of_its_rows(programs):
    programs.serve(*FLAGS, "--algorithm", "CODASCA", *UNMASKED)
    for site in NAMES:
        programs.join(site, changes=[children.tapped] * (site == "east"), compare=site == "east")
    programs.finish()
    table, inputs = (
        pl.read_csv("data/east.csv"),
        encoded_by(encoding_of("run"), "data/east.csv")[1],
    )
    traces = [word.encode() for word in ("P-east", "p-east", "rare-east", "leprosy")]
    for row, encoded in zip(table.select("age", "dose").rows(), inputs.numpy(), strict=True):
        traces += [form for cell in row for form in (str(cell).encode(), struct.pack("<d", cell))]
        traces += [struct.pack("<2f", *row), encoded[:2].tobytes()]
    with safe_open("runs/east/alone/model.safetensors", "pt") as alone:
        traces += [alone.get_tensor(name).numpy().tobytes()[:8] for name in alone.keys()]  # noqa: SIM118

    sent = Path("tap").read_bytes()
    assert [trace for trace in traces if trace in sent] == []
    assert b"east wing" in sent
    # The site's own log accounts for all of it but the frames' headers.
    entries = sent_by("east")
    assert 0 < len(sent) - sum(entry["bytes"] for entry in entries) < 100 * len(entries)
    assert [entry["round"] for entry in entries if "tensors" in entry] == [1, 2, 3, 4, 5]
    wards = encoding_of("run")["columns"][-1]["values"]
    assert wards == ["cardiology", "east wing", "north wing", "surgery", "west wing"]
    assert log("east").index("leaves") < log("east").index("round 0")


def test_strangers_and_bad_messages_are_refused_while_the_invited_sites_train_on(programs):
    invite("former")
    Path("former.invitation").write_bytes(Path("federation/former.invitation").read_bytes())
    assert main(["invite", "--revoke", "former"]) == main(["invite", "east", "--federation", "other"]) == 0
    Path("hold").write_text("1")
    programs.serve(*FLAGS, "--algorithm", "FedAvg", "--ema", 0, "--quorum", 2, "--model", "table-net", *UNMASKED)
    for site, changes in zip(NAMES, ([children.holding], [], [children.rogue]), strict=True):
        programs.join(site, changes=changes)
    wait_until(Path("held-at-1").exists)

    programs.start("knock", changes=[partial(children.knock, programs.address, "former.invitation")])
    for name, invitation in (("revoked", "former.invitation"), ("foreign", "other/east.invitation")):
        programs.start(
            name, "join", invitation, "--dataset", "data/east.csv", "--address", programs.address, "--out", name
        )
    assert [programs.status(name) for name in ("knock", "revoked", "foreign")] == [0, 2, 2]
    assert log("knock").count("UNAVAILABLE") == 3
    assert "this invitation is revoked" in log("revoked")
    assert "is not the coordinator that made this invitation" in log("foreign")
    Path("hold").write_text("99")
    assert programs.status("west") == 2
    programs.finish()

    for event in (
        "west is rejected: in round 1 (train) it sent vectors/update as torch.float32 of shape (1, 644), and not",
        "west is rejected: in round 2 (train) it sent vectors/update as torch.int32",
        "west sent a stale message",
        "west is rejected: its reply is not finite",
        "west is cut off: it sent an oversized message",
    ):
        assert event in Path("run/sites.log").read_text()
    assert metrics("run")[-1]["dropped_replies"] == 3
    # The model is that of a simulation in which west never answers.
    steps = {"algorithm": "FedAvg", "primal_lr": 0.2, "dual_lr": 0.2, "local_steps": 3, "rounds": 5}
    parts = build(dataset="data", model="table-net", **steps, study=True)
    deliver = parts.server.channel.transport.deliver
    parts.server.channel.transport.deliver = lambda request, cohort: deliver(request, cohort[:2])
    play(parts)
    expected = torch.cat([tensor.flatten() for _, tensor in sorted(parts.task.model.state_dict().items())])
    assert gap(weights("run"), expected) < TO_ROUNDING


def test_a_robust_rule_withstands_a_site_that_poisons_its_replies(programs):
    programs.serve(*FLAGS, "--rounds", 20, "--algorithm", "CODASCA", "--aggregator", "median", "--tolerate", 1)
    for site in NAMES:
        programs.join(site, changes=[children.poisoning] * (site == "west"))
    programs.finish()
    assert metrics("run")[-1]["auc"] > 0.8


@pytest.mark.slow
def test_training_carries_on_past_a_slow_a_late_and_a_revoked_site(programs):
    Path("hold").write_text("2")
    words = ["--algorithm", "CODASCA", "--rounds", 100_000, "--eval-every", 1, "--checkpoint-every", 0]
    programs.serve(*FLAGS, *words, "--quorum", 1, "--deadline", 0.5, "--join-time", 0, *UNMASKED)
    programs.join("north")
    programs.wait_for("serve", "round +1/")

    def is_judged_by(*sites):
        rows = pl.read_csv("run/sites.csv", infer_schema=False).group_by("round", maintain_order=True).agg("site")
        return rows["site"][-2].to_list() == list(sites)

    Path("hold").write_text("0")
    programs.join("east", changes=[children.holding])
    programs.wait_for("east", "at one of 3 sites")
    wait_until(lambda: any(Path().glob("held-at-*")))
    held = int(next(Path().glob("held-at-*")).name.rpartition("-")[2])
    programs.wait_for("serve", rf"round +{held + 3}/")
    Path("hold").write_text("1000000")
    programs.wait_for("serve", "east answered too late")
    wait_until(lambda: is_judged_by("east", "north"))
    assert main(["invite", "--revoke", "north"]) == 0
    assert programs.status("north") == 2
    wait_until(lambda: is_judged_by("east"))

    # With its last site gone the coordinator waits, and a signal ends the wait.
    programs.kill("east")
    programs.wait_for("serve", "east has left")
    os.kill(programs.running["serve"].pid, signal.SIGTERM)
    assert programs.status("serve") == 128 + signal.SIGTERM
    assert status("run")["state"] == "interrupted"
    assert "To go on: the same `fedminimax serve`" in log("serve")


def test_a_site_that_missed_the_end_gets_the_model_later(programs):
    words = [*FLAGS, "--quorum", 2, "--join-time", 0, *UNMASKED]
    programs.serve(*words, changes=[children.all_late_at_the_end])
    for site in NAMES[:2]:
        programs.join(site)
    programs.finish()
    assert "the final model has not reached west" in log("serve")
    programs.serve(*words, "--join-time", "10m")
    programs.join("east")  # It has the model, and must not be left waiting.
    programs.wait_for("serve", "east has joined")
    programs.join("west")
    programs.finish()
    assert gap(weights("runs/west"), weights("run")) == 0
    assert main(["--out", "run"]) == 2


def test_a_mismatch_names_the_site_and_the_column_and_the_site_may_try_again(programs):
    table = pl.read_csv("data/west.csv")
    table.rename({"dose": "doses"}).write_csv("renamed.csv")
    table.with_columns(dose=pl.when(pl.col("dose") > 4).then(pl.lit("high")).otherwise(pl.lit("low"))).write_csv(
        "words.csv"
    )
    table.select(pl.all().reverse()).select(reversed(table.columns)).with_columns(note=1).write_csv("reordered.csv")
    programs.serve(*FLAGS)
    for site in NAMES[:2]:
        programs.join(site)
    for file, message in (
        ("renamed.csv", "west has no column 'dose', which east has. Did you mean doses?"),
        ("words.csv", "the column 'dose' holds text at west, and numbers at east"),
    ):
        programs.join("west", file=file)
        assert programs.status("west") == 2
        assert message in log("west")
        programs.wait_for("serve", message[:30])
    programs.join("west", "--drop-columns", "note", file="reordered.csv")
    programs.finish()
    assert "note" not in Path("runs/west/sent.jsonl").read_text()


def test_labels_that_one_site_writes_in_its_own_way_are_warned_of_at_both_ends(programs):
    pl.read_csv("data/west.csv").with_columns(pl.col("ill").replace("yes", "sick")).write_csv("data/west.csv")
    programs.serve(*FLAGS, "--rounds", 1, "--positive", "yes", *UNMASKED)
    for site in NAMES:
        programs.join(site)
    programs.finish()
    assert "in the column 'ill', only west has 'sick', and only it lacks 'yes'" in log("serve")
    assert "all the training rows here ('no', 'sick') count as negative" in log("west")
    assert "count as" not in log("east")


@pytest.mark.slow
def test_a_small_gan_trains_over_three_sites(programs):
    digits = load_digits()
    for site, rows in zip(NAMES, digits.target % 3 == np.arange(3)[:, None], strict=True):
        np.savez(site, x=digits.images[rows, None][:300] / 8 - 1, y=digits.target[rows][:300])
    words = ["--task", "gan", "--model", "small-gan", "--latent-size", 16, "--score-samples", 100]
    programs.serve(*words, "--rounds", 60, "--ema", 0, "--checkpoint-every", 0)
    for site in NAMES:
        programs.join(site, file=f"{site}.npz")
    programs.finish()
    first, last = metrics("run")
    assert last["fid"] < 0.7 * first["fid"]
    assert Path("run/samples-000060.png").exists()
    assert json.loads(Path("runs/east/report.json").read_text())["memorised"] < 0.1
    assert Path("runs/east/private/nearest.png").exists()
    assert not list(Path("run").rglob("nearest.png"))
    assert main(["sample", "runs/east", "--count", "4", "--out", "drawn.png"]) == 0
