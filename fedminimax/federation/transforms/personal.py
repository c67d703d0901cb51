"""Under `--personal`, the part of each vector that belongs to the personal layers stays behind."""

from dataclasses import dataclass, replace

from fedminimax.federation.capabilities import Feature
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.transforms import ReplyTransform, Senders, Traffic


@dataclass(frozen=True, kw_only=True)
class WithoutPersonal(ReplyTransform):
    traffic: Traffic

    feature = Feature("`--personal`", "personal")

    def encode(self, replies: Replies, senders: Senders) -> Replies:
        shared = self.traffic.personal.shared_places
        cut = {name: replies.vectors[name][:, shared] for name in self._like_z(replies)}
        return replace(replies, vectors=replies.vectors | cut)

    def decode(self, replies: Replies, request: Request) -> Replies:
        vectors, shared = dict(replies.vectors), self.traffic.personal.shared_places
        for name in self._like_z(replies):
            rows = vectors[name]
            vectors[name] = rows.new_zeros(len(rows), self.traffic.game.size).index_copy_(1, shared, rows)
        return replace(replies, vectors=vectors)

    def _like_z(self, replies: Replies) -> list[str]:
        return [name for name, shape in replies.shapes.items() if shape == (self.traffic.game.size,)]
