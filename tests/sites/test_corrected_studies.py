"""A masked study that is refused after the summaries can be corrected, and opens no second sum of other sites."""

import json
import shutil
from pathlib import Path

import pytest

from fedminimax.cli import main
from tests.sites.support import NAMES, invite, log, write_sites
from tests.support import status

QUICK = ["--rounds", 1, "--model", "linear"]
FOUR = (*NAMES, "south")


def study(programs, sites, *words, own_folders=False, **options):
    """Return the exit statuses of all the programs."""
    programs.serve(*QUICK, *words, **options)
    for site in sites:
        programs.join(site, *["--out", f"new/{site}"] * own_folders)
    return {programs.status(name) for name in ("serve", *sites)}


def members_of_summaries(folder="runs/east"):
    entries = map(json.loads, Path(folder, "masks.jsonl").read_text().splitlines())
    return {tuple(entry["members"]) for entry in entries if entry.get("question") == "the summary"}


def test_after_a_typo_one_site_is_revoked_and_another_added(programs):
    write_sites((*FOUR, "centre"))
    invite(*FOUR)
    assert study(programs, FOUR, "--positive", "yse") == {2}
    invite("centre", "--revoke", "south")

    assert study(programs, (*NAMES, "centre"), out="corrected") == {0}, log("serve")
    assert status("corrected")["state"] == "finished"
    assert members_of_summaries() == {tuple(sorted(FOUR))}
    assert json.loads(Path("corrected/agreement.json").read_text())["plan"]["sites"] == ["centre", *NAMES]
    assert "still rest on the rows of south" in log("serve")
    assert "do not rest on the rows of centre" in log("serve")
    assert "rests on the other sites' rows alone" in log("centre")
    assert "rests on the other sites' rows alone" not in log("east")
    assert not list(Path("federation").glob("*summary*"))


@pytest.mark.slow
def test_where_the_first_sum_cannot_serve_the_message_gives_the_way_out(programs):
    write_sites(FOUR)
    invite(*FOUR)
    assert study(programs, FOUR, "--positive", "yse") == {2}
    assert main(["invite", "--revoke", "south"]) == 0
    assert study(programs, NAMES, "--drop-columns", "dose") == {2}
    for name in ("serve", "east"):
        assert "Restore --drop-columns as in the study that was refused" in log(name)
        assert "have each site give join a new --out" in log(name)
    assert members_of_summaries() == {tuple(sorted(FOUR))}
    assert study(programs, NAMES, "--drop-columns", "dose", own_folders=True) == {0}, log("serve")


def test_a_stored_sum_still_serves(programs):
    """The sample is of a study of FOUR that was refused for --positive yse."""
    stored = Path(__file__).with_name("summary-1")
    write_sites(FOUR)
    invite(*NAMES)
    shutil.copy(stored / "summary.json", "federation/.fedminimax-summary.json")
    for site in NAMES:
        Path("runs", site).mkdir(parents=True)
        opened = {"format": 1, "question": "the summary", "members": sorted(FOUR)}
        Path("runs", site, "masks.jsonl").write_text(json.dumps(opened) + "\n")
    assert study(programs, NAMES) == {0}, log("serve")


@pytest.mark.parametrize(
    ("words", "message"),
    [("--model mlp --freeze bodi", "names no layer"), ("--model four-conv", "four-conv")],
)
def test_what_the_columns_rule_out_is_refused_before_any_summary_leaves(words, message, programs):
    write_sites()
    invite(*NAMES)
    assert study(programs, NAMES, *words.split()) == {2}
    assert message in log("serve").rpartition("error: ")[2]
    assert not any("summary" in json.loads(line) for line in Path("runs/east/sent.jsonl").read_text().splitlines())
