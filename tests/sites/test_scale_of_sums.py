"""A masked sum's scale follows the usual size of its vectors, and not that of one round that ran away."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fedminimax.sites import masks
from fedminimax.sites.coordinator import secure_sum
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum


@pytest.mark.parametrize(
    ("earlier", "found", "kept"), [({"ask: update": 0.5}, 1e12, 8), ({"ask: update": 0.5}, 2, 2), ({}, 1e12, 16)]
)
def test_one_sum_raises_the_next_ones_bound_at_most_sixteenfold(earlier, found, kept, monkeypatch):
    sums = SecureSum(Mock())
    sums.sizes |= earlier
    pending = SimpleNamespace(sum=SimpleNamespace(members=[], exponents=[100], cells=0, key_numbers=0), answers=[])
    packed = Mock(opened=Mock(return_value=({}, [], {"update": found}, [])))
    monkeypatch.setattr(masks, "request_of", lambda *_: ("question", ""))
    monkeypatch.setattr(secure_sum.sparse, "entries_in", lambda *_: {})
    monkeypatch.setattr(sums, "_collect", lambda *_: (pending, packed))
    monkeypatch.setattr(sums, "_seeds", lambda *_: [])

    like = SimpleNamespace(floats={"update": None})
    sums.total(Question("a round", 1, ["east"], {}, lambda _: {}, like=like, kind="ask"))
    assert sums.sizes["ask: update"] == kept
