"""The docs' table of algorithms says what they do."""

import re

import pytest

from fedminimax.config.catalog import ALGORITHMS
from tests.support import CHECKOUT, build, play, write_clients

ROW = re.compile(r"^\| (`.*?`) \|.*\| (\d) / (\d) \| (\S*) ?\|", flags=re.MULTILINE)
TABLE = {
    name.strip("`"): (int(up), int(down), bool(state))
    for names, up, down, state in ROW.findall((CHECKOUT / "docs/algorithms.md").read_text())
    for name in names.split(", ")
}


@pytest.mark.parametrize("algorithm", ALGORITHMS.names)
def test_the_vectors_and_the_state_are_as_listed(algorithm):
    settings = {
        "dataset": write_clients([6]),
        "algorithm": algorithm,
        "local_steps": 1,
        "prox": int(algorithm == "FedMM"),
    }
    one, two = (build(**settings, rounds=rounds) for rounds in (1, 2))
    play(one)
    size = play(two).z.nbytes
    sent = (getattr(two.server.ledger, way) - getattr(one.server.ledger, way) for way in ("bytes_up", "bytes_down"))
    assert (*(round(count / size) for count in sent), bool(two.algorithm.client_state)) == TABLE[algorithm]
