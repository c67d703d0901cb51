"""`fedminimax serve`, from listening to handing out the final model."""

from collections.abc import Iterable
from pathlib import Path

from fedminimax.cluster.launches import Launch
from fedminimax.cluster.signals import Interrupted
from fedminimax.config import Config
from fedminimax.config.model_files import model_of
from fedminimax.errors import DivergedError, InputError
from fedminimax.files import write_atomically, writing_to
from fedminimax.phrases import some
from fedminimax.runs.finding import settings_to_carry_on, status_of, stored_settings
from fedminimax.runs.folder import check_out
from fedminimax.runs.model_file import read_model_file
from fedminimax.sites import agreement as agreed
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.addresses import Address
from fedminimax.sites.common import model_digest
from fedminimax.sites.coordinator.coordination import Coordination
from fedminimax.sites.coordinator.counts import check_counts
from fedminimax.sites.coordinator.desk import AbandonedError, Desk, Poll
from fedminimax.sites.coordinator.gate import listening
from fedminimax.sites.coordinator.hub import Hub, Rules
from fedminimax.sites.coordinator.line import order
from fedminimax.sites.coordinator.reception import Reception
from fedminimax.sites.invitations import Federation


def serve(config: Config, federation: Federation, address: Address, rules: Rules) -> None:
    config, agreement = _carried_on(config)
    terms.check_possible(config)
    check_counts(config, len(agreement.plan.sites if agreement else federation.sites), rules.quorum)
    check_out(config)
    hub = Hub(federation, rules)
    desk, reception = Desk(hub), Reception(hub, config, agreement)
    with listening(address, federation, hub, reception.greet, desk.serve) as address:
        hub.journal.say(f"Listening on {address}.")
        if address.is_loopback and not federation.address.is_loopback:
            hint = f"--listen 0.0.0.0:{federation.address.port}"
            hub.journal.say(
                f"the invitations name {federation.address}. For other machines, give {hint}.", warning=True
            )
        elif federation.address.is_loopback and address.port != federation.address.port:
            hub.journal.say(f"The invitations name {federation.address}, so join needs --address with this port.")
        agreement = reception.agree()
        job = Coordination(reception.config, agreement, desk, reception)
        if _is_finished(job.config):
            assert job.config.out is not None
            hub.journal.keep_in(folder := Path(job.config.out))
            hub.journal.say(f"{folder} has finished. To train on, raise --rounds.")
            reception.admit(model_digest(job.assemble(job.config)))
            _hand_out(folder, agreement, desk, waiting=True)
            return
        try:
            outcome = job.run(job.config)
        except AbandonedError as error:
            hub.journal.say(f"Stopped. To go on: the same `fedminimax serve`, with --out {job.folder.path}")
            raise Interrupted(*error.args) from None
        except DivergedError as error:
            for line in hub.lines().values():
                hub.dismiss(line, f"the study has ended, since {error}", quietly=True)
            raise
        if outcome.finished:
            _hand_out(outcome.result.folder, agreement, desk, waiting=False)


def _carried_on(config: Config) -> tuple[Config, pb.Agreement | None]:
    agreement = agreed.read_agreement(Path(config.out)) if config.out else None
    if agreement and not agreement.founders:
        raise InputError(f"{config.out} is a site's folder. Choose another --out.")
    if agreement and not config.overwrite:
        config = config.replace(dataset=f"{agreement.kind}-at-sites")
    else:
        agreement = None
    return config.replace(**settings_to_carry_on(config, Launch())), agreement


def _is_finished(config: Config) -> bool:
    if not config.out or config.overwrite or status_of(Path(config.out)).get("state") != "finished":
        return False
    stored = stored_settings(Path(config.out))
    return all(stored[name] == getattr(config, name) for name in ("rounds", "patience"))


def _hand_out(folder: Path, agreement: pb.Agreement, desk: Desk, waiting: bool) -> None:
    """Send the final model to the sites that lack it. With `waiting`, also to those that connect in --join-time."""
    weights, facts = read_model_file(model_of(folder))
    finish = pb.Finish(round=facts["round"], decision=facts.get("decision"), shortfall=facts.get("shortfall"))
    # By the study's last round, since a longer study may stand for the same model, and its sites wait all the same.
    invited, last_round = desk.hub.invited(), status_of(folder)["round"]
    lacking = [name for name in agreement.plan.sites if name in invited and agreement.delivered.get(name) != last_round]

    def offer(names: Iterable[str]) -> Poll[bool]:
        return Poll("handing out the model", {name: order(weights, finish=finish) for name in names}, lambda *_: True)

    for line in desk.hub.lines().values():
        line.overdue = False  # A slow site now holds no other up.
    if waiting:
        poll = desk.gather(offer(lacking), quorum=len(lacking), patience=desk.hub.rules.join_time)
        # A site that has had the model, and has come all the same, would wait for ever.
        desk.gather(offer(desk.hub.lines().keys() - lacking), quorum=0)
    else:
        poll = desk.gather(offer(lacking), quorum=0)
    agreement.delivered.update(dict.fromkeys(poll.answers, last_round))
    with writing_to(folder):
        write_atomically(folder / agreed.FILE, agreed.as_json(agreement))
    if left := [name for name in lacking if name not in poll.answers]:
        desk.journal.say(
            f"the final model has not reached {some(left)}. Serve again with --out {folder}.", warning=True
        )
    else:
        desk.journal.say("Every site has the final model.")
