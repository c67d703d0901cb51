"""What a site refuses of a sum. Three sites' maskers are asked directly, without a network."""

import cProfile
import pstats
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedminimax import Config
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.masks.ring import Addend, exponent_for
from fedminimax.sites.site.consent import Insistence
from fedminimax.sites.site.disclosure import disclosure
from fedminimax.sites.site.masker import BreachError, Masker
from fedminimax.sites.wire import Message
from tests.sites.support import NAMES

ADDEND = Addend({"x": torch.ones(4)})


class Sites:
    def __init__(self, names=NAMES, **insists):
        self.names, self._insists, self._attempt = names, Insistence(**insists), 0
        self._keys = {name: X25519PrivateKey.generate() for name in names}
        self.reboot()

    def reboot(self):
        self.maskers = {name: Masker(name, key, Path(name), self._insists) for name, key in self._keys.items()}
        self._hellos = {name: masker.hello() for name, masker in self.maskers.items()}
        self._roster = [pb.Member(name=name, key=hello.key, rows=50) for name, hello in self._hellos.items()]
        for name in self.names[:3]:
            Path(name).mkdir(exist_ok=True)
            self.maskers[name].meet(self._roster, 50)

    def sum(self, **changes):
        self._attempt += 1
        usual = {"members": self.names, "connection_keys": [each.connection_key for each in self._hellos.values()]}
        usual |= {"roster": masks.roster_digest(self._roster), "attempt": self._attempt, "agreement": "agreed"}
        return pb.Sum(**usual | {"exponents": [-20], "sizes": [50, 50, 50]} | changes)

    def ask(self, rate=0.1, states=(2, 2, 2), has_state=True, addend=ADDEND, told=None, **changes):
        """Have a round answered and opened. `told` are the states that the sites hear of, if not those of the sum."""
        ask = pb.Ask(method="train", phase="train 1", rate=rate)
        question, request = masks.request_of(pb.Instruction(ask=ask), {})
        sum, answers = self.sum(question=question, request=request, states=states, **changes), []
        for masker, state in zip(self.maskers.values(), told or states, strict=True):
            ask.state = state
            instruction = pb.Instruction(ask=ask, sum=sum)
            masker.check(Message(instruction), "agreed")
            masker.check_round(instruction, self.names, has_state)
            answers.append(masker.masked(pb.Answer(), addend, 1, sum).message)
        for place, masker in enumerate(self.maskers.values()):
            masker.unmask(pb.Unmask(sum=sum, sealed=[each.sealed[place] for each in answers]))


@pytest.mark.parametrize("change", [{"rate": 0.2}, {"states": (0, 2, 2)}])
def test_after_a_reboot_the_same_request_is_opened_again_and_no_other(change):
    sites = Sites()
    sites.ask()
    sites.reboot()
    sites.ask()
    with pytest.raises(BreachError, match="has been opened for another model, state or weights"):
        sites.ask(**change)


def test_a_question_is_opened_at_a_second_scale_and_at_no_third():
    sites = Sites()
    for exponent in (-20, -10, -20):
        sites.ask(exponents=[exponent])
    sites.reboot()
    with pytest.raises(BreachError, match="opened at 2 scales"):
        sites.ask(exponents=[-5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agreement": "another"}, "other settings than the others"),
        ({"sizes": [50, 50, 5000]}, "misstates a site's rows"),
        ({"told": (0, 2, 2)}, "another state to this site than to the others"),
        ({"addend": Addend(ADDEND.tensors, public_bounds={"x": 4}), "exponents": [exponent_for(1)]}, "scale"),
    ],
)
def test_a_sum_that_could_single_a_site_out_is_refused_the_first_time(change, message):
    with pytest.raises(BreachError, match=message):
        Sites().ask(**change)


def test_sites_that_insist_on_all_the_others_start_from_one_state():
    sites = Sites(fewest_sites=3)
    with pytest.raises(BreachError, match="unlike states"):
        sites.ask(states=(0, 2, 2))
    with pytest.raises(BreachError, match="join without --fewest-sites"):
        sites.ask(has_state=False)
    sites.ask(states=(3, 5, 7))  # These are the names that a stored study has.


def test_a_site_that_has_lost_its_state_goes_on_unless_it_insists():
    Sites().ask(has_state=False)


def test_the_steps_that_masking_takes_grow_with_the_sites_and_not_with_their_square():
    def calls(count):
        sites = Sites([f"site{count}-{number:03}" for number in range(count)])
        masker, sum = sites.maskers[sites.names[0]], sites.sum()
        with cProfile.Profile() as profile:
            masker.masked(pb.Answer(), ADDEND, 1, sum)
        return pstats.Stats(profile).total_calls

    assert calls(120) < 5 * calls(30)


def test_a_site_is_told_that_a_group_of_its_own_is_no_sum():
    def shown(groups):
        config = Config(dataset="table-at-sites", task="fair", fair_groups=groups, secure_aggregation=True)
        return " ".join(disclosure(config, Config(), "table").split())

    assert "this site's own loss and accuracy" in shown("clients")
    assert "this site's own loss and accuracy" not in shown("classes")
