"""Asynchronous training, as a schedule: each round, one client answers a request that may be some versions old."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.federation.channel import Gathered, Interference, Lateness
from fedminimax.federation.messages import Request
from fedminimax.utils.randomness import stream

DELAYS = Feature(
    "`--max-delay`",
    "max_delay",
    needs={
        Capability.SIMULATION: "--max-delay simulates late updates. Leave it out. Real ones are a matter of --quorum "
        "and --deadline.",
        Capability.SINGLE_REPLIES: "--max-delay takes single replies, which are hidden. Leave it out.",
        Capability.ONE_UPDATE: "--max-delay needs an algorithm that sends one update a round, and {algorithm} has "
        "variates or several phases. Use --algorithm Local_SGDA.",
    },
    offers=[Capability.LATE_UPDATES],
    rules_out=[Capability.COHORT],
)


class Delays(Interference):
    def __init__(self, z: Tensor, kept: int, seed: int) -> None:
        self._z, self._kept, self._seed = z, kept, seed
        # The last versions of the model, oldest first, each with the arguments that were sent with it.
        self._versions: list[dict[str, Any]] = []

    def around(self, deliver: Callable[[Request], Gathered], request: Request) -> Gathered:
        if self._versions and torch.equal(self._versions[-1]["z"], self._z):
            self._versions.pop()  # A refused update made no new version.
        self._versions = [*self._versions, {"z": self._z, "arguments": request.arguments}][-self._kept :]
        delay = int(stream(self._seed, "delay", request.round).integers(len(self._versions)))
        version = self._versions[-1 - delay]
        # Buffers are sent as they are now. They do not enter a gradient, and changes to old ones would overshoot.
        replies = deliver(replace(request, arguments=version["arguments"]))
        replies.lateness = Lateness(version["z"], delay, self._z)
        return replies

    def end_round(self, z: Tensor) -> None:
        self._z = z

    def state_dict(self) -> dict[str, Any]:
        return {"z": self._z, "versions": {str(place): version for place, version in enumerate(self._versions)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._z, self._versions = state["z"], list(state["versions"].values())
