"""`fedminimax serve`, from listening to handing out the final model."""

import signal
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust
from fedminimax.config.catalog import TASKS
from fedminimax.config.model_files import model_of
from fedminimax.config.settings import EVERY_CLIENT
from fedminimax.config.user_code import load_class
from fedminimax.distributed.rank import Launch
from fedminimax.distributed.signals import Interrupted
from fedminimax.errors import DiskError, DivergedError, InputError, ReportedError
from fedminimax.federation import compatibility
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.runs.storage.folder import DECIDING, check_out
from fedminimax.runs.storage.resume import amendments_for, status_of, stored_settings
from fedminimax.runs.storage.saved import correction_in, decisions_in, read_model_file
from fedminimax.sites import agreement as agreed
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import model_digest
from fedminimax.sites.coordinator.client_manager import ClientManager, Rules
from fedminimax.sites.coordinator.client_proxy import AdjournedError, DismissedError, instruction
from fedminimax.sites.coordinator.coordination import Coordination, check_counts
from fedminimax.sites.coordinator.dispatcher import AbandonedError, Dispatcher, Poll
from fedminimax.sites.coordinator.grpc_server import listening
from fedminimax.sites.coordinator.handshake import Handshake
from fedminimax.sites.coordinator.journal import Journal
from fedminimax.sites.coordinator.preflight import check_with_layout, preflight
from fedminimax.sites.coordinator.presence import telling_presence
from fedminimax.sites.coordinator.site_owners import last_orders
from fedminimax.sites.invitations import Address, Federation
from fedminimax.sites.masks import FEWEST_SITES
from fedminimax.sites.terms import Terms
from fedminimax.sites.wire import under
from fedminimax.statistics.absence import TRAINING_ROWS
from fedminimax.tasks import Task
from fedminimax.training.build import amended
from fedminimax.utils.files import write_atomically, writing_to
from fedminimax.utils.text import some


def serve(config: Config, federation: Federation, address: Address, rules: Rules) -> None:
    config, agreement = _carried_on(config)
    if not agreement and "secure_aggregation" not in config.given:
        config = config.replace(secure_aggregation=len(federation.sites) >= FEWEST_SITES and not is_robust(config))
    if not agreement and "clients_per_round" not in config.given:  # Sums over unlike sites show their differences.
        config = config.replace(clients_per_round=EVERY_CLIENT)
    if not agreement:
        config = load_class(TASKS, config.task, Task).for_study(config, has_begun=False)
    compatibility.check(config, compatibility.REAL_SITES)
    check_counts(config, len(agreement.plan.sites if agreement else federation.sites), rules.quorum)
    check_out(FolderSpec.of(config))
    if not agreement:  # A study that goes on is built at once, without waiting for its sites.
        preflight(config, sorted(federation.sites))
    manager = ClientManager(federation, rules)
    manager.folder, dispatcher = str(config.out or ""), Dispatcher(manager)
    handshake = Handshake(dispatcher, lambda kind: Terms.of(_for_kind(config, kind)), agreement)
    with (
        telling_presence(manager),
        listening(address, federation, manager, handshake.greet, dispatcher.serve) as address,
    ):
        try:
            _announce(address, federation, manager.journal)
            is_finished = _hold_study(config, dispatcher, handshake)
        except BaseException as error:
            manager.close(_ending_of(error, handshake.has_begun))
            raise
        unfinished, finished = "it has reached its --time-limit", "the study has finished, but this site missed its end"
        manager.close(AdjournedError(finished if is_finished else unfinished))


def _announce(address: Address, federation: Federation, journal: Journal) -> None:
    journal.say(f"Listening on {address}.")
    if address.is_loopback and not federation.address.is_loopback:
        hint = f"--listen 0.0.0.0:{federation.address.port}"
        journal.say(f"the invitations name {federation.address}. For other machines, give {hint}.", warning=True)
    elif federation.address.is_loopback and address.port != federation.address.port:
        journal.say(f"The invitations name {federation.address}, so join needs --address with this port.")


def _hold_study(config: Config, dispatcher: Dispatcher, handshake: Handshake) -> bool:
    """Returns whether it has finished."""
    sites = sorted(dispatcher.manager.invited())
    agreement = handshake.agree(lambda draft: check_with_layout(_for_kind(config, draft.kind), draft, sites))
    job = Coordination(_for_kind(config, agreement.kind), agreement, dispatcher, handshake)
    if _is_finished(job.config):
        assert job.config.out is not None
        dispatcher.journal.keep_in(folder := Path(job.config.out))
        dispatcher.journal.say(f"{folder} has finished. To train on, raise --rounds.")
        handshake.admit(model_digest(job.assemble(job.config)))
        _hand_out(folder, agreement, dispatcher, waiting=True)
        return True
    agreement.ClearField("delivered")  # Other settings may give other models, even with no further round.
    try:
        outcome = job.run(job.config)
    except AbandonedError as error:
        dispatcher.journal.say(f"Stopped. To go on: the same `fedminimax serve`, with --out {job.folder.path}")
        raise Interrupted(*error.args) from None
    if outcome.finished:
        _hand_out(outcome.result.folder, agreement, dispatcher, waiting=False)
    return outcome.finished


def _ending_of(error: BaseException, has_begun: bool) -> AdjournedError | DismissedError:
    """What the sites are told. They wait wherever a restart can go on from here."""
    if isinstance(error, KeyboardInterrupt):
        return AdjournedError(f"it got {signal.Signals(error.args[0] if error.args else signal.SIGINT).name}")
    if isinstance(error, DiskError) or not isinstance(error, ReportedError):  # Its files are its own affair.
        reason = f"the coordinator failed with {type(error).__name__}, and its own terminal says more"
    else:
        reason = str(error)
    if has_begun and not isinstance(error, DivergedError):
        return AdjournedError(reason)
    return DismissedError(f"the study has ended, since {reason}")


def _carried_on(config: Config) -> tuple[Config, pb.Agreement | None]:
    agreement = agreed.read_agreement(Path(config.out)) if config.out else None
    if agreement and not agreement.founders:
        raise InputError(f"{config.out} is a site's folder. Choose another --out.")
    if agreement and not config.overwrite:
        config = _for_kind(config, agreement.kind)
    else:
        agreement = None
    return amended(config, amendments_for(config, Launch())), agreement


def _for_kind(config: Config, kind: str) -> Config:
    """The defaults depend on the kind of data, which only the sites can tell."""
    return config.replace(dataset=f"{kind}-at-sites")


def _is_finished(config: Config) -> bool:
    if not config.out or config.overwrite or status_of(Path(config.out)).get("state") != "finished":
        return False
    stored = stored_settings(Path(config.out))
    return all(stored.get(name, 0) == getattr(config, name) for name in ("rounds", *DECIDING))


def _hand_out(folder: Path, agreement: pb.Agreement, dispatcher: Dispatcher, waiting: bool) -> None:
    """Send the final model to the sites that lack it. With `waiting`, also to those that connect in --join-time."""
    weights, facts = read_model_file(model_of(folder))
    weights |= under("correction", correction_in(facts))
    decisions = {label: pb.Decision(**each._asdict()) for label, each in enumerate(decisions_in(facts)) if each}
    finish = pb.Finish(round=facts["round"], decisions=decisions, shortfall=facts.get("shortfall"))
    status = status_of(folder)
    finish.uncounted.extend(status.get("absent_sites", {}).get(TRAINING_ROWS, ()))
    states: Mapping[str, int] = {}
    if stored_settings(folder).keys() & {"personal", "fine_tune_steps"}:
        order, states, start = last_orders(folder)
        finish.own.CopyFrom(order)
        weights |= under("own", start)
    # By the study's last round, since a longer study may stand for the same model, and its sites wait all the same.
    invited, last_round = dispatcher.manager.invited(), status["round"]
    lacking = [name for name in agreement.plan.sites if name in invited and agreement.delivered.get(name) != last_round]
    if waiting and not lacking and dispatcher.manager.rules.hands_out_again:
        dispatcher.journal.say("Any site can fetch the model again, until --join-time has passed.")
        awaited = [name for name in agreement.plan.sites if name in invited]
    else:
        awaited = lacking

    def offer(names: Iterable[str]) -> Poll[bool]:
        instructions = {name: instruction(weights, finish=finish, state=states.get(name, 0)) for name in names}
        return Poll("handing out the model", instructions, lambda *_: True)

    for proxy in dispatcher.manager.proxies().values():
        proxy.overdue = False  # A slow site now holds no other up.
    if waiting:
        poll = dispatcher.gather(offer(awaited), quorum=len(awaited), patience=dispatcher.manager.rules.join_time)
        # A site that has had the model, and has come all the same, would wait for ever.
        dispatcher.gather(offer(dispatcher.manager.proxies().keys() - awaited), quorum=0)
    else:
        poll = dispatcher.gather(offer(lacking), quorum=0)
    agreement.delivered.update(dict.fromkeys(poll.answers, last_round))
    with writing_to(folder):
        write_atomically(folder / agreed.FILE, agreed.as_json(agreement))
    if left := [name for name in lacking if name not in poll.answers]:
        dispatcher.journal.say(
            f"the final model has not reached {some(left)}. Serve again with --out {folder}.", warning=True
        )
    else:
        dispatcher.journal.say("Every site has the final model.")
