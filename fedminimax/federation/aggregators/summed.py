"""The mean of replies that are hidden, which only their transport can add up."""

from typing import Protocol, cast

from fedminimax.config.data_kinds import AT_SITES
from fedminimax.federation.aggregators import Aggregate, Aggregator
from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.federation.channel import Channel
from fedminimax.federation.messages import Cohort, Request

SECURE_AGGREGATION = Feature(
    "`--secure-aggregation`",
    lambda secure_aggregation, dataset: secure_aggregation and dataset in AT_SITES,
    rules_out=[Capability.SINGLE_REPLIES, Capability.SHORT_REPLIES, Capability.UNEVEN_DRAWS],
)


class SummingTransport(Protocol):
    def mean(self, request: Request, cohort: Cohort) -> Aggregate:
        """Of the decoded replies of those who answer."""


class SummedAggregator(Aggregator):
    def collect(self, channel: Channel, request: Request, cohort: Cohort) -> Aggregate:
        mean = cast(SummingTransport, channel.transport).mean(request, cohort)
        channel.reply_bytes, channel.framing_bytes = sum(4 * vector.numel() for vector in mean.vectors.values()), 0
        # The server takes some reports out, and the transport may repeat them.
        return mean._replace(reports=dict(mean.reports))
