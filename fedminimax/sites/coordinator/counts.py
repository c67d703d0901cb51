"""Whether the numbers of sites, of those asked and of those awaited fit together."""

from fedminimax.config import Config
from fedminimax.errors import InputError
from fedminimax.federation import compatibility
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.federation.aggregators.strata import Strata


def check_counts(config: Config, sites: int, quorum: int) -> None:
    if not sites:
        raise InputError("no site is invited. Run `fedminimax invite NAME…` first.")
    if "clients" in config.given and config.clients != sites:
        raise InputError(f"--clients {config.clients}, but {sites} sites are invited. Leave --clients out.")
    if "clients_per_round" in config.given and config.clients_per_round > sites:
        raise InputError(f"--clients-per-round {config.clients_per_round} is more than the {sites} sites. Lower it.")
    cohort = min(config.clients_per_round, sites)
    if quorum > cohort:
        fix = ", or raise --clients-per-round" * (quorum <= sites)
        raise InputError(f"--quorum {quorum} is more than the {cohort} sites that a round asks. Lower it{fix}.")
    if config.dp == "client" and (quorum or cohort) < sites:
        raise InputError(
            "under --dp client, every round needs every site: a site knows when it is asked, and the noise is set for "
            f"all the replies. Give --clients-per-round {sites}, and leave --quorum out."
        )
    compatibility.check_counts(config, sites, cohort)
    if 0 < quorum < (fewest := Defence.of(config).replies_needed(cohort)):
        raise InputError(
            f"--aggregator {config.aggregator} needs {fewest} replies to tolerate {config.tolerate} hostile, and "
            f"--quorum is {quorum}. Raise it, or lower --tolerate."
        )


def check_quorum(config: Config, strata: Strata, quorum: int) -> None:
    """Once the sites have told their labels. Those that a quorum does not wait for may all be in one stratum."""
    least = sum(strata.quotas) - (min(strata.quotas) - Defence.of(config).replies_needed(config.clients_per_round))
    if len(strata) > 1 and 0 < quorum < least:
        raise InputError(
            f"the rule works within {len(strata)} strata of like sites, and --quorum {quorum} could leave one of them "
            f"too few replies. Give --quorum {least}, or leave it out."
        )
