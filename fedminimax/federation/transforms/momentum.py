"""Worker momentum (Karimireddy, He, Jaggi, ICML 2021): each client sends a running sum of its updates."""

from dataclasses import dataclass, replace

from fedminimax.compute.game import Game
from fedminimax.compute.store import Shape
from fedminimax.federation.capabilities import Feature
from fedminimax.federation.messages import Replies
from fedminimax.federation.transforms import ReplyTransform, Senders

MOMENTUM = "worker momentum"


@dataclass(frozen=True, kw_only=True)
class WorkerMomentum(ReplyTransform):
    worker_momentum: float
    dampening: float

    feature = Feature("`--worker-momentum`", "worker_momentum")

    def state_shapes(self, game: Game) -> dict[str, Shape]:
        return {MOMENTUM: (game.size,)}

    def encode(self, replies: Replies, senders: Senders) -> Replies:
        if "update" not in replies.vectors:
            return replies
        sent = (1 - self.dampening) * replies.vectors["update"]
        sent += self.worker_momentum * senders.state[MOMENTUM]
        senders.state[MOMENTUM] = sent
        return replace(replies, vectors=replies.vectors | {"update": sent})
