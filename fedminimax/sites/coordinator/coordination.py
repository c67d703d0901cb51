"""Setting the coordinator up: the usual job and trainer, with the sites in the place of the data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fedminimax.config import Config
from fedminimax.config.catalog import is_hub_name
from fedminimax.config.settings import EVERY_CLIENT
from fedminimax.config.starting import facts_of
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError
from fedminimax.federation import compatibility
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.worker import Worker
from fedminimax.runs.logging.recorder import Recorder
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.sites import agreement as agreed
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.agreement import dataset_of, model_digest, partition_of
from fedminimax.sites.coordinator import journal, site_recorder
from fedminimax.sites.coordinator.dispatcher import Dispatcher
from fedminimax.sites.coordinator.handshake import Handshake
from fedminimax.sites.coordinator.held_rows import RowsAtSites
from fedminimax.sites.coordinator.masked_transport import MaskedTransport
from fedminimax.sites.coordinator.site_owners import SiteOwners
from fedminimax.sites.coordinator.sum_store import SumStore
from fedminimax.sites.coordinator.transport import SiteTransport, TransportSpec
from fedminimax.sites.masks import FEWEST_SITES
from fedminimax.tasks.evaluator import Evaluator
from fedminimax.training.build import Components, assemble_dealt
from fedminimax.training.launch import Claim, Job
from fedminimax.utils.text import counted


class Coordination(Job):
    transport: SiteTransport
    rows: RowsAtSites
    folder: RunFolder

    def __init__(self, config: Config, agreement: pb.Agreement, dispatcher: Dispatcher, handshake: Handshake) -> None:
        super().__init__(config)
        self.agreement, self.dispatcher, self.handshake = agreement, dispatcher, handshake

    def assemble(self, config: Config) -> Components:
        check_counts(config, len(self.agreement.plan.sites), self.dispatcher.manager.rules.quorum)
        config, partition = terms.settings_of(self.agreement, config), partition_of(self.agreement)
        fewest = self.dispatcher.manager.rules.quorum or Defence.of(config).replies_needed(config.clients_per_round)
        sums = self.handshake.sums if config.secure_aggregation else None

        def connect(worker: Worker) -> SiteTransport:
            parts = self.dispatcher, TransportSpec.of(config), partition, fewest, worker
            self.transport = MaskedTransport(sums, *parts) if sums else SiteTransport(*parts)
            return self.transport

        dataset = dataset_of(self.agreement, DataSpec.of(config))
        if doubt := _doubt_about_start(config, self.agreement):
            dataset = replace(dataset, may_flatter=True, warnings=(*dataset.warnings, doubt))
        components = assemble_dealt(config, self.communicator, dataset, partition, connect)
        check_quorum(components.config, components.server.strata, self.dispatcher.manager.rules.quorum)
        self.rows = RowsAtSites(self.dispatcher, components, self.transport, sums)
        owners = SiteOwners(
            self.dispatcher, components, self.transport, sums, self.rows, lambda *file: self.folder.write(*file)
        )
        return replace(components, evaluator=Evaluator(components.task, self.rows), owners=owners)

    def observers(self, components: Components) -> dict[str, Recorder]:
        # On disk before any site is bound by it.
        self.folder.write(agreed.FILE, agreed.as_json(self.agreement))
        self.folder.adopt(journal.FILE, site_recorder.FILE)
        self.dispatcher.journal.keep_in(self.folder.path)
        self.dispatcher.manager.folder = str(self.folder.path)
        if components.config.secure_aggregation:
            self.handshake.sums.store = SumStore(self.folder.path, self.agreement.study.id)
        self.handshake.admit(model_digest(components))
        manager = self.dispatcher.manager
        return {"sites": site_recorder.SiteRecorder(self.folder.path, components, self.transport, self.rows, manager)}

    @contextmanager
    def claiming(self, config: Config) -> Iterator[Claim]:
        with super().claiming(config) as claim:
            assert claim.folder is not None
            self.folder = claim.folder
            yield claim


def _doubt_about_start(config: Config, agreement: pb.Agreement) -> str:
    """Say why the sites may test on rows that --init has learnt from. Weights that no run wrote are of other rows."""
    if not config.init or is_hub_name(config.init) or not facts_of(Path(config.init)):
        return ""
    if config.keep_split and agreement.study.start.lineage:
        return ""
    why = "it is not known on which rows it was trained" if config.keep_split else "--keep-split is false"
    return f"the test figures may flatter the model, since --init may have learnt from those rows: {why}."


def check_counts(config: Config, sites: int, quorum: int) -> None:
    """Whether the numbers of sites, of those asked and of those awaited fit together."""
    if not sites:
        raise InputError("no site is invited. Run `fedminimax invite NAME…` first.")
    if "clients" in config.given and config.clients != sites:
        raise InputError(f"--clients {config.clients}, but {sites} sites are invited. Leave --clients out.")
    if "clients_per_round" in config.given and sites < config.clients_per_round != EVERY_CLIENT:
        raise InputError(f"--clients-per-round {config.clients_per_round} is more than the {sites} sites. Lower it.")
    cohort = min(config.clients_per_round, sites)
    if quorum > cohort:
        fix = ", or raise --clients-per-round" if quorum <= sites else ""
        raise InputError(f"--quorum {quorum} is more than the {cohort} sites that a round asks. Lower it{fix}.")
    compatibility.check_counts(config, sites, cohort)
    if config.secure_aggregation:
        fewest_asked = Defence.of(config).after_drop_outs(cohort)
        if (least := min(fewest_asked, quorum or sites)) < FEWEST_SITES:
            fix = (
                "Invite more"
                if sites < FEWEST_SITES
                else "Raise --quorum"
                if quorum == least
                else "Ask more in a round"
            )
            raise InputError(
                f"a sum of {counted(least, 'site')} hides none of them, and masks need {FEWEST_SITES}. {fix}, or give "
                "--secure-aggregation false to let the coordinator see each site's replies."
            )
        if config.dp == "client" and least < fewest_asked:
            raise InputError(f"the noise of --dp client is shared by {fewest_asked} sites. Leave --quorum out.")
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
