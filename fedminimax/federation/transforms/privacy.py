"""Client-level privacy: a client clips each vector of its reply, and the server, which is trusted, adds the noise.

Nothing else leaves a client: no loss, no buffer.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedminimax.config.step_counts import usual_steps
from fedminimax.config.values import AUTO
from fedminimax.federation.auto_rate import HIGHEST_PRIVATE_LOAD, LOAD
from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.noise import Noise, clipping
from fedminimax.federation.transforms import ReplyTransform, Senders
from fedminimax.privacy.budget import Budget

# The load is 1 for an update of so many clips, so that few fall short of the clip.
CLIPS_AIMED_AT = 3
# The share of the bound that telling the load takes.
LOAD_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class ClientPrivacy(ReplyTransform):
    clip: float
    primal_lr: float | str
    local_steps: int | str
    local_epochs: int

    feature = Feature(
        "`--dp client`", lambda dp: dp == "client", rules_out=[Capability.EXACT_MEAN, Capability.EXACT_DATA]
    )

    def encode(self, replies: Replies, senders: Senders) -> Replies:
        assert senders.budget is not None
        bounds, reports = {name: self._bound(name, senders.request) for name in replies.vectors}, {}
        if self.primal_lr == AUTO and "update" in bounds:
            # The clipped update and its length before are one vector within the bound, so the length costs no ε.
            lengths = replies.vectors["update"].norm(dim=1) / (HIGHEST_PRIVATE_LOAD * CLIPS_AIMED_AT * self.clip)
            reports[LOAD] = LOAD_SHARE * self.clip * lengths.nan_to_num_(1).clamp_(max=1)
            bounds["update"] *= math.sqrt(1 - LOAD_SHARE**2)
        vectors = {name: _clipped(rows, bounds[name]) for name, rows in replies.vectors.items()}
        # With the clients' sizes, the count of gradients would tell who was drawn.
        gradients = 0 if senders.budget.secret_cohorts else replies.gradients
        releases = {len(vectors): 1} if vectors else {}
        return Replies(replies.clients, vectors, {}, reports, gradients, releases, shapes=replies.shapes)

    def decode(self, replies: Replies, request: Request, budget: Budget | None) -> Replies:
        assert budget is not None
        noise = Noise(
            replies.clients, lambda client: budget.secret.stream("noise", request.round, request.phase, client)
        )
        vectors, reports = dict(replies.vectors), {}
        if LOAD in replies.reports:
            vectors["update"] = torch.cat([vectors["update"], replies.reports[LOAD][:, None]], dim=1)
        for name, rows in vectors.items():
            bound = self._bound(name, request)
            deviations = [budget.multiplier(each) * 2 * bound / math.sqrt(budget.sharers) for each in replies.clients]
            # Rounding on the way may have lengthened a vector, and a real site may have sent any.
            vectors[name] = noise.added(_clipped(rows, bound), deviations)
        if LOAD in replies.reports:
            vectors["update"], lengths = vectors["update"][:, :-1], vectors["update"][:, -1]
            reports[LOAD] = lengths * (HIGHEST_PRIVATE_LOAD / (LOAD_SHARE * self.clip))
        return replace(replies, vectors=vectors, reports=reports, noise_seconds=noise.seconds)

    def _bound(self, name: str, request: Request) -> float:
        """Any other vector than the update is a field, and its bound is the field that would make such an update."""
        return self.clip if name == "update" else self.clip / (request.rates.primal * usual_steps(self))


def _clipped(vectors: Tensor, bound: float) -> Tensor:
    """A client's vector that is not finite becomes zero."""
    rows = vectors.reshape(len(vectors), vectors.shape[1:].numel()).clone()
    rows *= clipping(rows, bound)[:, None]
    return rows.view(vectors.shape)
