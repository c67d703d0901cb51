"""`fedminimax serve`, from listening to handing out the final model."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust
from fedminimax.config.catalog import TASKS, is_hub_name
from fedminimax.config.model_files import model_of
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.roles import Role
from fedminimax.config.settings import EVERY_CLIENT, with_role
from fedminimax.config.spellings import name_key
from fedminimax.config.starting import facts_of
from fedminimax.config.user_code import load_class
from fedminimax.distributed.rank import Launch
from fedminimax.distributed.signals import Interrupted
from fedminimax.errors import InputError, flag
from fedminimax.federation import compatibility
from fedminimax.metrics.binary import decisions_in
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.runs.storage.folder import DECIDING, check_out
from fedminimax.runs.storage.resume import amendments_for, status_of, stored_settings
from fedminimax.runs.storage.saved import correction_in, read_model_file
from fedminimax.sites import agreement as agreed
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import model_digest
from fedminimax.sites.coordinator.client_manager import ClientManager, Rules
from fedminimax.sites.coordinator.client_proxy import AdjournedError, instruction
from fedminimax.sites.coordinator.coordination import Coordination, check_counts
from fedminimax.sites.coordinator.dispatcher import AbandonedError, Dispatcher, Poll
from fedminimax.sites.coordinator.handshake import Handshake
from fedminimax.sites.coordinator.listening import serving
from fedminimax.sites.coordinator.preflight import check_with_layout, preflight
from fedminimax.sites.coordinator.site_owners import last_orders
from fedminimax.sites.invitations import Address, Federation
from fedminimax.sites.masks import FEWEST_SITES
from fedminimax.sites.terms import Terms
from fedminimax.sites.wire import under
from fedminimax.statistics.absence import TRAINING_ROWS
from fedminimax.tasks import Task
from fedminimax.training import forecast
from fedminimax.training.build import amended
from fedminimax.utils.files import write_atomically, writing_to
from fedminimax.utils.text import some

# The settings that say what is learnt from which columns. Privacy is for each study to ask for anew.
OF_THE_PROBLEM = [
    name
    for name in with_role(Role.SUMMARISED | Role.YARDSTICK | Role.NEVER_TUNED)
    if name not in ("delta", "statistics_epsilon", "keep_split")
]


def serve(config: Config, federation: Federation, address: Address, rules: Rules) -> None:
    config, agreement = _carried_on(config)
    if not agreement:
        config = _with_terms_of_init(config)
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
    handshake = Handshake(dispatcher, lambda kind: Terms.of(_for_kind(config, kind)), agreement, config.init)
    with serving(address, manager, handshake.greet, dispatcher, lambda: handshake.has_begun):
        generates = load_class(TASKS, config.task, Task).row_needs(config).generates
        if covers_statistics(config) and not (agreement or generates):
            manager.journal.say(forecast.for_any_size(PrivacySpec.of(config), len(federation.sites)))
        is_finished = _hold_study(config, dispatcher, handshake)
        unfinished, finished = "it has reached its --time-limit", "the study has finished, but this site missed its end"
        manager.close(AdjournedError(finished if is_finished else unfinished))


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


def _carried_on(config: Config) -> tuple[Config, pb.Agreement | None]:
    agreement = agreed.read_agreement(Path(config.out)) if config.out else None
    if agreement and agreement.study.HasField("validation"):
        raise InputError(f"{config.out} holds a validation. Give its --validate, or choose another --out.")
    if agreement and not agreement.founders:
        raise InputError(f"{config.out} is a site's folder. Choose another --out.")
    if agreement and not config.overwrite:
        config = _for_kind(config, agreement.kind)
    else:
        agreement = None
    return amended(config, amendments_for(config, Launch())), agreement


def _with_terms_of_init(config: Config) -> Config:
    """A study that starts from another reads the rows and plays the game as that one did, unless it says how."""
    folder = Path(config.init).parent
    earlier = agreed.read_agreement(folder) if config.init and not is_hub_name(config.init) else None
    if not earlier:
        return config
    stored = stored_settings(folder)
    label = (facts_of(Path(config.init))["encoding"] or {}).get("label", "")
    has_other_label = config.label and name_key(config.label) not in map(name_key, (stored.get("label", ""), label))
    if has_other_label or ("task" in config.given and config.task != stored["task"]):
        return config
    lent = {
        name: stored[name]
        for name in OF_THE_PROBLEM
        if name in earlier.study.given and name in stored and name not in config.given
    }
    if lent:
        print(f"As in {folder.name}: {', '.join(map(flag, lent))}.", flush=True)
    return config.replace(**lent)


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
    finish.estimated = facts.get("estimated", False)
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
