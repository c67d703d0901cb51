"""Counting the sites that hold each value, without showing the values to the coordinator.

A value that one site alone holds is no sum, so the summary takes three sums over the same sites:

1. The first member draws a key, and seals it for each member. The sum is empty, and only settles who takes part.
2. Each member adds 1 under the keyed digest of each value that it holds. The coordinator lacks the key, so it cannot
   test a guess. It hands back the digests that several sites hold, with their numbers of holders.
3. Each member adds the part of its summary that others share.

The sites take the coordinator's word for the numbers of holders, so this guards against an honest one only.
"""

import hmac
import json
from collections.abc import Iterable, Mapping

from fedminimax.data.summaries.shared_columns import Holders
from fedminimax.utils.entries import Entries, Key

FEWEST_HOLDERS = 2
DIGEST_BYTES = 16


def presence_of(values: Iterable[Key], secret: bytes) -> Entries:
    return {(_digest(value, secret),): (1,) for value in values}


def shared_in(total: Entries) -> dict[str, int]:
    """Return the digests that enough sites hold, each with its number of holders."""
    return {str(digest): sites for (digest, *_), (sites, *_) in total.items() if sites >= FEWEST_HOLDERS}


def holders_by(shared: Mapping[str, int], secret: bytes) -> Holders:
    return lambda value: shared.get(_digest(value, secret), 0)


def _digest(value: Key, secret: bytes) -> str:
    return hmac.digest(secret, json.dumps(value).encode(), "sha256")[:DIGEST_BYTES].hex()
