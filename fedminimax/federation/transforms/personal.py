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
        cut = {name: replies.vectors[name][:, shared] for name in self._to_cut(replies)}
        return replace(replies, vectors=replies.vectors | cut)

    def decode(self, replies: Replies, request: Request) -> Replies:
        vectors, shared = dict(replies.vectors), self.traffic.personal.shared_places
        for name in self._to_cut(replies):
            rows = vectors[name]
            vectors[name] = rows.new_zeros(len(rows), self.traffic.game.size).index_copy_(1, shared, rows)
        return replace(replies, vectors=vectors)

    def _to_cut(self, replies: Replies) -> list[str]:
        """Return the names of the vectors to cut. An update that trains the server's copy stays whole."""
        names = [name for name, shape in replies.shapes.items() if shape == (self.traffic.game.size,)]
        return [name for name in names if not (name == "update" and self.traffic.personal.server_has_copy)]
