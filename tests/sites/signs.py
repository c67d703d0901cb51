"""A reply transform and a rule that the package does not have, each added as a new file and one entry would add it."""

from dataclasses import replace

import torch

from fedminimax.config.catalog import Entry
from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.federation.transforms import ReplyTransform


class ScaledSigns(ReplyTransform):
    """A byte for each sign, and the mean size of the values. What that leaves out is added to the next update."""

    feature = Feature("signs", rules_out=[Capability.EXACT_MEAN])

    def state_shapes(self, game):
        return {"error": (game.size,), "sent": ()}

    def encode(self, replies, senders):
        if "update" not in replies.vectors:
            return replies
        wanted = replies.vectors["update"] + senders.state["error"]
        signs, scale = wanted.sign().to(torch.int8), wanted.abs().mean(1, keepdim=True)
        senders.state.update(error=wanted - scale * signs, sent=senders.state["sent"] + 1)
        return replace(replies, vectors={"signs": signs, "scale": scale})

    def decode(self, replies, request):
        if "signs" not in replies.vectors:
            return replies
        return replace(replies, vectors={"update": replies.vectors["scale"] * replies.vectors["signs"]})


class SignsBothWays(ScaledSigns):
    """The server compresses the mean update alike, and keeps its own error."""

    def finish(self, vectors, request, share, memory):
        if "update" not in vectors:
            return vectors
        wanted = vectors["update"] + memory.get("error", 0)
        update = wanted.sign() * wanted.abs().mean()
        memory["error"] = wanted - update
        return {"update": update}


def midrange(rows, f):
    return (rows.amin(0) + rows.amax(0)) / 2


def register(catalog, name, put=setattr):
    """`put` is a test's `monkeypatch.setattr`, where the entry must not outlive the test."""
    put(catalog, "names", [*catalog.names, name])
    put(catalog, "_by_key", catalog._by_key | {name.lower(): Entry(name, f"{__name__}:{name}", "")})
