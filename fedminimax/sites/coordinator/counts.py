"""Whether the numbers of sites, of those asked and of those awaited fit together."""

from fedminimax.config import Config, threats
from fedminimax.config.settings import adapted
from fedminimax.errors import InputError
from fedminimax.federation.aggregators.strata import Strata


def check_counts(config: Config, sites: int, quorum: int) -> None:
    if not sites:
        raise InputError("no site is invited. Run `fedminimax invite NAME…` first.")
    if "clients" in config.given and config.clients != sites:
        raise InputError(f"--clients {config.clients}, but {sites} sites are invited. Leave --clients out.")
    if "clients_per_round" in config.given and config.clients_per_round > sites:
        raise InputError(f"--clients-per-round {config.clients_per_round} is more than the {sites} sites. Lower it.")
    config = adapted(config, clients=sites, clients_per_round=min(config.clients_per_round, sites))
    if quorum > config.clients_per_round:
        fix = ", or raise --clients-per-round" * (quorum <= sites)
        raise InputError(
            f"--quorum {quorum} is more than the {config.clients_per_round} sites that a round asks. Lower it{fix}."
        )
    threats.check_counts(config)
    if 0 < quorum < (fewest := threats.replies_needed(config)):
        raise InputError(
            f"--aggregator {config.aggregator} needs {fewest} replies to tolerate {config.tolerate} hostile, and "
            f"--quorum is {quorum}. Raise it, or lower --tolerate."
        )


def check_quorum(config: Config, strata: Strata, quorum: int) -> None:
    """Once the sites have told their labels. Those that a quorum does not wait for may all be in one stratum."""
    least = sum(strata.quotas) - (min(strata.quotas) - threats.replies_needed(config))
    if len(strata) > 1 and 0 < quorum < least:
        raise InputError(
            f"the rule works within {len(strata)} strata of like sites, and --quorum {quorum} could leave one of them "
            f"too few replies. Give --quorum {least}, or leave it out."
        )
