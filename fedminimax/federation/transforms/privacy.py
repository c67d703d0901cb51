"""Client-level privacy: each vector of a reply is clipped and gets noise. Nothing else leaves: no loss, no buffer."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedminimax.config.step_counts import usual_steps
from fedminimax.config.values import AUTO
from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.federation.load import HIGHEST_PRIVATE_LOAD, LOAD
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.noise import Noise, clipping
from fedminimax.federation.transforms import ReplyTransform, Senders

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

    def bound_on(self, name: str, request: Request) -> float:
        """Return the length that a vector is clipped to. That of a field is what would make the longest update."""
        return self.clip if name == "update" else self.clip / (request.rates.primal * usual_steps(self))

    def encode(self, replies: Replies, senders: Senders) -> Replies:
        request, budget = senders.request, senders.budget
        assert budget is not None
        noise = Noise(
            replies.clients, lambda client: budget.secret.stream("noise", request.round, request.phase, client)
        )
        vectors, reports = dict(replies.vectors), {}
        tells_load = self.primal_lr == AUTO and "update" in vectors
        if tells_load:
            vectors["update"] = self._with_length(vectors["update"])
        for name, exact in vectors.items():
            bound = self.bound_on(name, request)
            rows, sensitivity = exact.reshape(len(exact), exact.shape[1:].numel()).clone(), 2 * bound
            rows *= clipping(rows, bound)[:, None]
            deviations = [budget.multiplier(each) * sensitivity / math.sqrt(budget.sharers) for each in replies.clients]
            vectors[name] = noise.added(rows, deviations).view(exact.shape)
        if tells_load:
            vectors["update"], lengths = vectors["update"][:, :-1], vectors["update"][:, -1]
            reports[LOAD] = lengths * (HIGHEST_PRIVATE_LOAD / (LOAD_SHARE * self.clip))
        # With the clients' sizes, the count of gradients would tell who was drawn.
        gradients = 0 if budget.secret_cohorts else replies.gradients
        releases = {len(vectors): 1} if vectors else {}
        released = Replies(replies.clients, vectors, {}, reports, gradients, releases, noise.seconds)
        return replace(released, shapes=replies.shapes)

    def _with_length(self, updates: Tensor) -> Tensor:
        """The clipped update and its length before, as one vector within the bound: so the length costs no ε."""
        bound, updates = self.clip, updates.clone()
        lengths = (updates.norm(dim=1) / (HIGHEST_PRIVATE_LOAD * CLIPS_AIMED_AT * bound)).nan_to_num_(1).clamp_(max=1)
        updates *= clipping(updates, bound * math.sqrt(1 - LOAD_SHARE**2))[:, None]
        return torch.cat([updates, LOAD_SHARE * bound * lengths[:, None]], dim=1)
