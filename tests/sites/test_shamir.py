"""Shamir's sharing, against PyCryptodome's, which made the shares in the sums that earlier releases stored."""

import random

import pytest
from Cryptodome.Protocol.SecretSharing import Shamir

from fedminimax.sites.masks import shamir, threshold


@pytest.mark.parametrize("count", [3, 4, 20])
def test_either_implementation_combines_the_others_shares(count):
    draw, needed = random.Random(count), threshold(count)
    secret, holders = draw.randbytes(16), draw.sample(range(1, count + 1), needed)
    ours, theirs = shamir.split(secret, needed, count), dict(Shamir.split(needed, count, secret, False))
    assert Shamir.combine([(number, ours[number - 1]) for number in holders], False) == secret
    assert shamir.combine({number: [theirs[number]] for number in holders}) == [secret]


def test_two_thirds_of_a_thousand_sites_give_the_secret_and_one_fewer_do_not():
    draw, needed = random.Random(0), threshold(1000)
    secret, holders = draw.randbytes(16), draw.sample(range(1, 1001), needed)
    shares = shamir.split(secret, needed, 1000)
    assert shamir.combine({number: [shares[number - 1]] for number in holders}) == [secret]
    assert shamir.combine({number: [shares[number - 1]] for number in holders[1:]}) != [secret]
