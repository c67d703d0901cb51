import json
import socket
import stat
from pathlib import Path

import pytest

from fedminimax.cli import main
from fedminimax.sites.invitations import Federation, Invitation
from tests.sites.support import NAMES, children, invite, log, write_sites


@pytest.fixture(autouse=True)
def federation():
    write_sites()
    invite(*NAMES)


def test_keys_are_readable_by_their_owner_only_and_each_site_has_its_own():
    folder = Path("federation")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [0o600] * 4
    keys = {Invitation.read(path).identity.key for path in folder.glob("*.invitation")}
    register = Federation.read(folder)
    assert len({*keys, register.authority.key, register.coordinator.key}) == 5
    assert (folder / "east.invitation").read_text().count("BEGIN PRIVATE KEY") == 1


def test_a_new_invitation_replaces_a_revoked_one():
    before = Federation.read(Path("federation")).sites
    assert main(["invite", "east", "--revoke", "east", "--address", "study.example.org"]) == 0
    after = Federation.read(Path("federation")).sites
    assert [before[name] == after[name] for name in NAMES] == [False, True, True]
    assert str(Invitation.read(Path("federation/east.invitation")).address) == "study.example.org:7433"


@pytest.mark.slow
def test_the_coordinator_listens_on_loopback_unless_told_otherwise(programs):
    invite("south", "--address", "study.example.org:0")
    programs.start("serve", "serve")
    programs.wait_for("serve", r"Listening on 127\.0\.0\.1:\d+")
    programs.wait_for("serve", "For other machines, give --listen 0.0.0.0")


def test_another_port_than_that_of_the_invitations_is_pointed_out(programs):
    programs.serve()
    programs.wait_for("serve", "name 127.0.0.1:7433, so join needs --address")


def test_the_sites_that_hold_up_the_start_are_named(programs):
    programs.serve(changes=[children.quick_to_tell])
    programs.join("north")
    programs.wait_for("serve", "Still waiting for east, west. To start with fewer sites, give --quorum")


def test_a_port_that_is_in_use_is_refused(programs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        programs.start("serve", "serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
        assert programs.status("serve") == 2
    assert "the port is in use" in log("serve")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("invite", "name the sites"),
        ("invite East", "invited already"),
        ("invite ../up", "cannot name a site"),
        ("invite south --address unix:/tmp/x", "expected HOST or HOST:PORT"),
        ("invite --revoke easst", "Did you mean east?"),
        ("serve --federation data", "Run `fedminimax invite NAME…` first"),
        ("serve --dataset data", "the coordinator holds no rows"),
        ("serve --quorum 4", "more than the 3 sites"),
        ("serve --quorum 2", "a sum of 2 sites hides none of them"),
        ("serve --clients-per-round 2", "Ask more in a round, or give --secure-aggregation false"),
        ("serve --secure-aggregation true --aggregator median", "which masks hide"),
        ("serve --compress topk:0.1", "would save nothing"),
        ("serve --task fair --fair-groups clients --algorithm DRFA", "masks would hide nothing"),
        ("status data", "holds no run"),
        ("serve --clients 5", "3 sites are invited"),
        ("serve --quorum 2 --aggregator median --tolerate 1", "needs 3 replies"),
        ("serve --byzantine 1", "simulates attackers"),
        ("serve --max-delay 3", "simulates late updates"),
        ("serve --dp client --epsilon 1", "Declare them public with --statistics-epsilon 0"),
        ("serve --folds 3", "Cross-validate in simulation"),
        ("serve --partition iid", "stay where they are"),
        ("serve --imratio 0.1", "Give --positive"),
        ("serve --task saddle", "reads no data"),
        ("join federation/east.invitation", "--dataset FILE"),
        ("join federation/east.invitation --dataset data", "Give this site's one file"),
        ("join data/east.csv --dataset data/east.csv", "is no invitation file"),
        ("join federation/coordinator.json --dataset data/east.csv", "is no invitation file"),
        ("join damaged --dataset data/east.csv", "is damaged"),
        ("join newer --dataset data/east.csv", "Upgrade fedminimax"),
    ],
)
def test_bad_input_gets_one_message(words, message, capsys):
    fields = json.loads(Path("federation/east.invitation").read_text())
    Path("damaged").write_text(json.dumps(fields | {"key": fields["key"][:-60]}))
    Path("newer").write_text(json.dumps(fields | {"format": 3}))
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
