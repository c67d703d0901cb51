"""Whole studies under masks, on synthetic patients, with a coordinator that records, crashes or cheats."""

import json
import random
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from fedminimax.cli import main
from tests.sites.support import NAMES, invite, log, simulate, spies, start_study, write_sites
from tests.support import TO_ROUNDING, gap, metrics, status, wait_until, weights

FLAGS = ["--primal-lr", 0.2, "--dual-lr", 0.2, "--local-steps", 2, "--rounds", 4, "--algorithm", "CODASCA"]
FIVE = (*NAMES, "south", "upland")


start = partial(start_study, FLAGS)


def test_each_message_is_uniform_and_tells_nothing_of_its_reply_and_their_sum_is_exact(programs):
    start(programs, changes=[spies.recording], of_sites=lambda site: [partial(spies.keeping_true_replies, site)])
    programs.finish()
    by_sum = defaultdict(dict)
    for entry in spies.received():
        by_sum[entry["sum"].question, entry["sum"].attempt][entry["site"], entry["kind"]] = entry

    everything = b"".join(each.get("words", b"") + each.get("numbers", b"") for each in spies.received())
    assert stats.chisquare(np.bincount(np.frombuffer(everything, np.uint8))).pvalue > 1e-6
    rounds = {int(name.split()[1]): entries for (name, _), entries in by_sum.items() if "(train" in name}
    assert sorted(rounds) == [1, 2, 3, 4]
    for round, entries in rounds.items():
        total, expected, sum = 0, 0, entries["east", "ask"]["sum"]
        for place, site in enumerate(NAMES):
            true, words = np.load(f"true-{site}-{round}.npy"), np.frombuffer(entries[site, "ask"]["words"], np.int32)
            # Even with the site's own seed, which the coordinator is told.
            stream = Cipher(algorithms.AES(entries[site, "unmask"]["answer"].seeds.parts[place]), modes.CTR(bytes(16)))
            bare = words - np.frombuffer(stream.encryptor().update(bytes(words.nbytes)), np.int32)
            for seen in (words, bare):
                assert stats.kstest(seen / 2**32 + 0.5, "uniform").pvalue > 1e-7
                assert stats.pearsonr(seen.astype(float), true).pvalue > 1e-7
            units = np.repeat(2.0 ** -np.array(sum.exponents), len(true) // 2) * sum.sizes[place] / np.sum(sum.sizes)
            total, expected = total + bare, expected + np.rint(true * units.astype(np.float32)).astype(np.int64)
        assert np.array_equal(total, expected)

    # In the clear come the layout, the sizes and the kinds of columns, but no label, category, loss or score.
    for entry in spies.received():
        entry["answer"].ClearField("sealed")
        assert not re.search(r"yes|wing|bins|loss|positives|reports|metrics", str(entry["answer"]))
    assert len({re.search(r"roster +(\S+),", log(site))[1] for site in NAMES}) == 1
    assert Path("run/sites.csv").read_text().count("\n") == 1


def openable():
    """For each question, the sets of sites whose sum the coordinator could work out from all that it has received."""
    answered, helped = defaultdict(set), defaultdict(set)
    for entry in spies.received():
        key = entry["sum"].question, tuple(entry["sum"].members), entry["sum"].SerializeToString()
        (helped if entry["kind"] == "unmask" else answered)[key].add(entry["site"])
    sets = defaultdict(set)
    for (question, members, _), sites in ((key, answered[key]) for key in helped):
        if sites == {*members}:
            sets[question].add(members)
    return sets


@pytest.mark.slow
@pytest.mark.parametrize("step", [*spies.STEPS_AT_A_SITE, *spies.STEPS_AT_THE_COORDINATOR])
def test_a_site_is_lost_at_any_step_and_the_study_goes_on_without_showing_it(step, programs):
    draw, at_site = random.Random(step), step in spies.STEPS_AT_A_SITE
    lost, round = draw.choice(FIVE), draw.choice([1, 2, 3])
    words = ["--quorum", 4, "--checkpoint-every", 2, "--checkpoint-time", 0]
    crash = partial(spies.site_crashing, step, f"round {round} (train 1)")
    changes = [spies.recording, *[partial(spies.coordinator_crashing, step, round)] * (not at_site)]
    start(programs, *words, sites=FIVE, changes=changes, of_sites=lambda site: [crash] * (at_site and site == lost))
    assert programs.status(lost if at_site else "serve") == 9
    if not at_site:  # The site goes with the coordinator, which then repeats rounds that it had played with it.
        programs.kill(lost)
        programs.serve(*FLAGS, *words, listen=programs.address, changes=[spies.recording])
    programs.finish()
    assert (status("run")["state"], status("run")["round"]) == ("finished", 4)
    sets = openable()
    assert all(len(members) == 1 for members in sets.values())
    is_in = step not in ("asked", "has the answers")
    assert [lost in members for members in sets[f"round {round} (train 1)"]] == [is_in]
    assert gap(weights(f"runs/{next(site for site in FIVE if site != lost)}"), weights("run")) == 0


@pytest.mark.slow
def test_a_seed_that_is_rebuilt_from_its_shares_gives_the_same_sum(programs):
    crash = partial(spies.site_crashing, "told to open", "round 2 (train 1)")
    start(programs, sites=FIVE[:4], of_sites=lambda site: [crash] * (site == "north"))
    assert programs.status("north") == 9
    programs.wait_for("serve", "north is left out: no answer in the opening of round 2")
    programs.join("north")
    simulated = simulate(*FLAGS)
    programs.finish()
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING


@pytest.mark.slow
def test_sites_that_take_turns_work_out_the_weights_that_a_simulation_has(programs):
    words = ["--algorithm", "FedAvg", "--clients-per-round", 3]
    start(programs, *words, sites=FIVE[:4])
    simulated = simulate(*FLAGS, *words)
    programs.finish()
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING


def test_a_sum_that_overflows_is_noticed_and_asked_for_again(programs):
    start(programs, changes=[spies.expecting_tiny_replies, spies.recording])
    simulated = simulate(*FLAGS)
    programs.finish()
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING
    # The scale rises sixteenfold in a round, which is too little here, so each of the four is asked twice.
    asked = sum("(train" in entry["sum"].question and entry["kind"] == "ask" for entry in spies.received())
    assert asked == 3 * 4 * 2


@pytest.mark.parametrize(
    ("cheat", "refusing", "message"),
    [
        (partial(spies.swapping_a_key, True), "north", "east has not sealed its part of step 1 of the census"),
        (partial(spies.swapping_a_key, False), "east", "gives north another key than before"),
        (spies.claiming_that_west_dropped_out, "south", "a sum of other sites would show their difference"),
        (spies.weighing_east_alone, "east", "misstates a site's rows"),
    ],
    ids=["a key at first", "a key later", "a drop-out", "weights"],
)
def test_sites_refuse_a_coordinator_that_cheats(cheat, refusing, message, programs):
    start(programs, sites=FIVE[:4], changes=[cheat])
    assert programs.status(refusing) == 2
    assert message in log(refusing)
    assert not Path("isolated").exists()


def test_a_site_insists_on_masks_on_a_roster_and_on_enough_others(programs):
    write_sites()
    invite(*NAMES)
    programs.serve(*FLAGS, "--aggregator", "median", out="robust")
    programs.join("east", "--secure-aggregation", "true")
    programs.join("north", "--dry-run")
    assert (programs.status("east"), programs.status("north")) == (2, 0)
    assert "insists on masks" in log("east")
    assert "each of its single replies, which its robust rule compares" in " ".join(log("north").split())
    programs.kill("serve")

    programs.serve(*FLAGS)
    programs.join("east", "--fewest-sites", 4)
    programs.join("north", "--roster", "-".join(["0000"] * 8))
    programs.join("west")
    assert [programs.status(name) for name in ("east", "north")] == [2, 2]
    assert "a sum of 3 sites, and the site wants 4" in log("east")
    assert "not the --roster" in log("north")


@pytest.mark.parametrize(("sharing", "told"), [(NAMES, NAMES), (NAMES[:2], ())])
def test_a_sites_figures_leave_if_it_agrees_and_they_give_no_other_sites_away(sharing, told, programs):
    write_sites()
    invite(*NAMES)
    programs.serve(*FLAGS)
    for site in NAMES:
        programs.join(site, *["--share-figures"] * (site in sharing))
    programs.finish()
    assert set(pl.read_csv("run/sites.csv")["site"]) == set(told)
    assert set(json.loads(Path("run/report.json").read_text()).get("clients", ())) == set(told)


def test_a_site_with_other_units_finds_that_itself(programs):
    write_sites(FIVE[:4])
    pl.read_csv("data/west.csv").with_columns(pl.col("age") * 365).write_csv("data/west.csv")
    invite(*FIVE[:4])
    programs.serve(*FLAGS, "--rounds", 1)
    for site in FIVE[:4]:
        programs.join(site)
    programs.finish()
    assert re.search(r"warning: .*'age'.*west", log("west"))
    assert not re.search(r"warning: .*'age'", log("serve"))


@pytest.mark.slow
def test_a_study_from_its_dry_run_to_the_next_one(programs, capsys):
    write_sites()
    invite(*NAMES)
    programs.serve(*FLAGS)
    for site in NAMES:
        programs.join(site, "--dry-run")
        assert programs.status(site) == 0
    assert "has not heard from north, west" in log("east")
    assert re.search(r"release .* at both ends\nrows +\d+ training, .* labels 'no', 'yes'", log("west"))
    roster = re.search(r"roster +(\S+)\n", log("west"))[1]

    programs.join("east", "--state-dir", "elsewhere")
    assert programs.status("east") == 2
    assert "this invitation has been used" in log("east")
    for site in NAMES[:2]:
        programs.join(site, "--roster", roster)

    def stands(pattern):
        capsys.readouterr()
        return main(["status", "run"]) == 0 and re.search(pattern, capsys.readouterr().out)

    wait_until(lambda: stands(r"(?s)waiting for its sites.*east +yes.*north +yes.*west +no"))
    programs.join("west")
    programs.finish()
    assert stands(rf"(?s)finished\nround +4 of 4\nfigures .*auc .*{roster}.*west +no +\d+ s ago +4")

    Path("runs/west/model.safetensors").unlink()
    programs.serve(*FLAGS, "--join-time", 60)
    for site in NAMES:
        programs.join(site)
    programs.finish()
    assert gap(weights("runs/west"), weights("run")) == 0
    on_its_own = ["--dataset", "data/west.csv", "--init", "runs/west", "--rounds", "0", "--out", "own"]
    assert main(on_its_own) == 0
    for run in ("own", "runs/west"):
        assert main(["predict", run, "data/west.csv", "--out", f"{Path(run).name}.csv"]) == 0
    assert pl.read_csv("own.csv")["score"].to_list() == pytest.approx(pl.read_csv("west.csv")["score"].to_list())

    programs.serve(*FLAGS, "--seed", 5, out="second")
    for site in NAMES:
        programs.join(site)
    programs.finish()
    assert gap(weights("runs/west"), weights("run")) == gap(weights("runs/west-2"), weights("second")) == 0
    assert metrics("second") != metrics("run")
