"""Refusing a round that cannot fit in memory, before the first is played."""

from fedminimax.compute.engine import Engine
from fedminimax.config import Config, threats
from fedminimax.config.step_counts import step_range
from fedminimax.data.dataset import Indices
from fedminimax.distributed.rank import this_rank
from fedminimax.utils.capacity import check_memory

INDEX_BYTES = 8


def check_round(config: Config, engine: Engine, sizes: Indices, state_bytes: int, ranks: int, simulated: bool) -> None:
    """`state_bytes` is what each client keeps between rounds. At real sites, the clients' part is not done here."""
    game, cohort, neighbours = engine.game, config.clients_per_round, this_rank().local_ranks
    z_bytes, batch_size = game.size * game.dtype.itemsize, min(config.batch_size, int(sizes.max()))
    # Each part's size, and the setting that it grows with.
    parts: dict[str, tuple[int, str]] = {}
    if config.max_delay:
        versions = min(threats.versions_kept(config), config.rounds)
        parts[f"keeping {versions:,} versions of the model"] = (versions * z_bytes, "--max-delay")
    elif threats.gathers(config) or not simulated:
        parts[f"gathering {cohort:,} replies"] = (cohort * z_bytes, "--clients-per-round")
    if simulated:
        steps = max(step_range(config))
        parts[f"a batch of {batch_size:,} samples"] = (engine.least_bytes_of(batch_size), "--batch-size")
        parts[f"drawing {steps:,} batches"] = (steps * batch_size * INDEX_BYTES, "--local-steps")
        parts[f"the state of {cohort:,} clients a round"] = (cohort * state_bytes // ranks, "--clients-per-round")
    work = max(parts, key=lambda work: parts[work][0])
    size, setting = parts[work]
    check_memory(work, size, f"Lower {setting}, or use a smaller model.", game.task.device, neighbours)
