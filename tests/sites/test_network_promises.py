"""What the guide to real sites promises of connections, invitations and limits."""

import json
import os
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from fedminimax import Config, InputError
from fedminimax.cli import main
from fedminimax.data.schema import Summary
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.planning import with_plan
from fedminimax.sites.invitations import Address
from fedminimax.sites.terms import Terms
from tests.sites.support import NAMES, UNMASKED, invite, log, write_sites
from tests.support import gap, weights

ESTABLISHED = "01"


@contextmanager
def proxy_to(address):
    """A proxy on loopback that passes each CONNECT on to this one address. Gives its URL and the requests."""
    requests = []

    class Tunnel(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            requests.append(self.rfile.readline().decode())
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(Address.read(address)) as onward, suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                other = {self.connection: onward, onward: self.connection}
                while chunk := (end := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[end].sendall(chunk)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", requests
        server.shutdown()


def states_of_tcp_sockets(pid):
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    tables = (path.read_text().splitlines()[1:] for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table]
    return [row[3] for row in rows if f"socket:[{row[9]}]" in own]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_a_study_through_a_proxy_with_an_old_invitation_and_a_used_one_until_it_diverges(programs):
    write_sites()
    invite(*NAMES)
    # As from before sites made their own keys.
    register = json.loads(Path("federation/coordinator.json").read_text())
    edit("federation/coordinator.json", tokens=[register["sites"][site] for site in ("east", "north")])
    edit("federation/west.invitation", token=False)

    programs.serve("--task", "classify", "--model", "mlp", "--primal-lr", 1e30, "--rounds", 9)
    with proxy_to(programs.address) as (url, requests):
        # A site goes to loopback directly, so it must take this address for another machine's.
        as_remote = partial(setattr, Address, "is_loopback", False)
        programs.join("east", changes=[as_remote, partial(os.putenv, "https_proxy", url)])
        programs.join("north")
        for site in ("east", "north"):
            programs.wait_for("serve", f"{site} has joined")
        assert requests[-1].startswith(f"CONNECT {programs.address} ")
        assert states_of_tcp_sockets(programs.running["north"].pid) == [ESTABLISHED]

        stolen = ["federation/north.invitation", "--dataset", "data/north.csv", "--address", programs.address]
        programs.start("second use", "join", *stolen, "--state-dir", "elsewhere", "--out", "second")
        assert programs.status("second use") == 2
        assert "this invitation has been used" in log("second use")

        programs.join("west")
        assert [programs.status(name) for name in ("serve", *NAMES)] == [3, 2, 2, 2]
    assert "masks.jsonl" in {path.name for path in Path("runs/west").iterdir()}
    assert "the study has ended, since training went non-finite" in log("west")


def test_more_than_a_thousand_sites_or_fifty_million_rows_are_refused(capsys):
    assert main(["invite", *(f"site{number}" for number in range(1001))]) == 2
    assert "at most 1,000 sites" in capsys.readouterr().err

    def plan(rows):
        summary = Summary(["0", "1"], np.array([[rows - 3, 1], [0, 0], [1, 1]]))
        return with_plan(
            pb.Agreement(kind="npz"), ["east"], {"east": summary}, Terms.of(Config(dataset="npz-at-sites"))
        )

    plan(50_000_000)
    with pytest.raises(InputError, match="the limit is 50,000,000"):
        plan(50_000_001)


def test_a_coordinator_saves_every_five_seconds_or_each_private_round():
    assert Config(dataset="table-at-sites").checkpoint_time == 5
    assert Config(dataset="table-at-sites", dp="example", epsilon=3).checkpoint_every == 1


@pytest.mark.slow
def test_training_goes_on_without_a_site_that_has_no_epsilon_left(programs):
    write_sites()
    invite(*NAMES)
    # With so little noise, a single reply would cost more than the limit.
    account = {"format": 1, "counts": {}, "replies": {}, "latest": [-1, []], "epsilon": 2, "multipliers": [0.2]}
    Path("runs/east").mkdir(parents=True)
    Path("runs/east/privacy.json").write_text(json.dumps(account))
    programs.serve("--algorithm", "FedAvg", "--rounds", 2, "--dp", "example", "--epsilon", 2, "--quorum", 2, *UNMASKED)
    for site in NAMES:
        programs.join(site)
    programs.finish()
    assert "the reply would take it past its 2" in log("east")
    assert "vectors/" not in Path("runs/east/sent.jsonl").read_text()
    assert "vectors/" in Path("runs/west/sent.jsonl").read_text()
    assert gap(weights("runs/east"), weights("run")) == 0
