"""A run's pre-aggregators and aggregator, as one function."""

from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.catalog import AGGREGATORS, PRE_AGGREGATORS
from fedminimax.federation.aggregators import pre_aggregators, rules
from fedminimax.utils.randomness import stream


def aggregate(config: Config, rows: Tensor, f: int, previous: Tensor | None, place: tuple[int | str, ...]) -> Tensor:
    """`previous` is the last result for this phase and name. Nothing is changed, so an attacker may try it out."""
    for name in config.pre_aggregator:
        if name == "bucketing":
            rows = pre_aggregators.bucketing(rows, config.bucket_size, stream(config.seed, "buckets", *place))
        else:
            rows = PRE_AGGREGATORS.load(name)(rows, f)
    if remembers(config):
        return rules.centered_clipping(rows, f, previous, config.clip_radius)
    return AGGREGATORS.load(config.aggregator)(rows, f)


def remembers(config: Config) -> bool:
    return config.aggregator == "centered_clipping"
