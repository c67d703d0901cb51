"""`fedminimax join`: connect, answer until the final model has come, and connect again whenever the link is lost."""

import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from fedminimax.config import Config
from fedminimax.errors import InputError, describe
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import start
from fedminimax.sites.invitations import Invitation
from fedminimax.sites.masks import fingerprint
from fedminimax.sites.site.client import NextStudyError, SiteClient
from fedminimax.sites.site.connection import Connection, StoppedError, enrol
from fedminimax.sites.site.consent import Insistence, RefusalError
from fedminimax.sites.site.keys import SiteKeys
from fedminimax.sites.site.masker import BreachError, StaleError
from fedminimax.sites.wire import ClosedError, MalformedError, Message
from fedminimax.utils.meter import warn
from fedminimax.utils.randomness import exact_kernels
from fedminimax.utils.text import shown, some
from fedminimax.version import __version__

SHORTEST_PAUSE, LONGEST_PAUSE = 0.2, 5
SECONDS_FOR_LAST_WORDS, SECONDS_FOR_A_DRY_RUN = 10, 20
# What is wrong with a file may quote its cells, so the coordinator hears only this.
OWN_TROUBLE = "it has trouble with its data or its disk, and its own terminal says what"


def join(invitation: Invitation, own: Config, state_dir: Path, insists: Insistence, dry_run: bool = False) -> None:
    """A dry run shows the study, and sends nothing of the data. Without --out, each study has a folder of its own."""
    keys = SiteKeys(invitation, state_dir)
    for number in count(1):
        out = own.out or Path("runs", invitation.site if number == 1 else f"{invitation.site}-{number}")
        if not own.out and own.init and Path(own.init).parent.resolve() == Path(out).resolve():
            continue  # It holds the earlier study, from whose model this one starts.
        client = SiteClient(own.replace(out=out), invitation.site, keys.exchange, state_dir, insists)
        try:
            with closing(client):
                _take_part(Visits(invitation, keys, client, dry_run, moves_on=not own.out), client, dry_run)
            return
        except NextStudyError:
            if own.out:
                raise
            print(f"{out} holds an earlier study, and stays as it is.", flush=True)


def _take_part(visits: "Visits", client: SiteClient, dry_run: bool) -> None:
    folder = client.folder
    try:
        if folder.agreement and folder.status.get("concluding") and not dry_run:
            client.recall(folder.agreement)  # It was stopped after the model had come.
        else:
            if folder.state == "finished":
                print(f"{folder.path} has its final model. Only a longer study will need this site again.")
            with exact_kernels():
                visits.go_on()
        if client.has_begun and not dry_run:
            client.conclude()
        elif folder.state == "running":
            folder.note("interrupted")
    except BaseException as error:
        if folder.state != "finished" or client.has_begun:
            with suppress(InputError):
                folder.note(error)
        if isinstance(error, KeyboardInterrupt):
            print("Stopped. The same command goes on from here.", flush=True)
        raise


class Visits:
    def __init__(
        self, invitation: Invitation, keys: SiteKeys, client: SiteClient, dry_run: bool, moves_on: bool
    ) -> None:
        self._invitation, self._client, self._folder, self._dry_run = invitation, client, client.folder, dry_run
        self._keys, self._moves_on = keys, moves_on
        self._is_connected: bool | None = None

    def go_on(self) -> None:
        address, keys, pause, started = self._invitation.address, self._keys, SHORTEST_PAUSE, time.monotonic()
        while True:
            try:
                identity = keys.identity or keys.certified(enrol(self._invitation, keys.public_key))
                with Connection(self._invitation, identity) as connection:
                    return self._converse(connection)
            except MalformedError as error:
                raise InputError(
                    f"the coordinator sent {shown(str(error), 300)}. Use the same release as it."
                ) from None
            except ClosedError as error:
                if self._dry_run and time.monotonic() > started + SECONDS_FOR_A_DRY_RUN:
                    raise InputError(
                        f"no coordinator answers at {address} ({error}). Check that `serve` is running, that its "
                        "firewall lets this port in, and that https_proxy names any proxy that this site must use."
                    ) from None
                if isinstance(error, StoppedError):
                    print(f"The coordinator has stopped: {error}. Waiting for it to go on; Ctrl-C stops.", flush=True)
                elif self._is_connected is not False:
                    how = "Lost the connection to" if self._is_connected else "No coordinator answers yet at"
                    why = f" ({error})" if str(error) else ""
                    print(f"{how} {address}{why}. Trying on; Ctrl-C stops.", flush=True)
                pause = SHORTEST_PAUSE if self._is_connected else min(1.5 * pause, LONGEST_PAUSE)
                self._is_connected = False
            time.sleep(pause)

    def _converse(self, connection: Connection) -> None:
        hello = Message(pb.Answer(hello=self._client.masker.hello()))
        hello.message.hello.kind, hello.message.hello.release = self._client.kind, __version__
        connection.send(hello)
        instruction, client, has_refused = connection.receive(start.MOST_BYTES), self._client, False
        self._folder.log(hello, None)  # Only now is it known to have left.
        self._is_connected = True
        print(f"Connected to {self._invitation.address} as {self._invitation.site}.", flush=True)
        if self._dry_run:
            return self._rehearse(instruction)
        while True:
            try:
                self._send(connection, self._answer(instruction), instruction)
            except StaleError as error:
                self._refuse(connection, instruction, str(error))
            except RefusalError as error:
                if isinstance(error, NextStudyError) and self._moves_on:
                    raise
                self._refuse(connection, instruction, str(error))
                if instruction.kind != "ask" or isinstance(error, BreachError):
                    connection.flush(SECONDS_FOR_LAST_WORDS)
                    raise
                # A site whose ε is spent still evaluates, and gets the final model.
                if not has_refused:
                    warn(str(error))
                has_refused = True
            except InputError:
                if not client.work:  # Later it just leaves, so that a quorum of all waits for it.
                    self._refuse(connection, instruction, OWN_TROUBLE)
                    connection.flush(SECONDS_FOR_LAST_WORDS)
                raise
            if instruction.kind == "finish":
                connection.flush(SECONDS_FOR_LAST_WORDS)
                return None
            del instruction  # It may hold a large model.
            instruction = connection.receive(client.work.most_tensor_bytes if client.work else 0)

    def _rehearse(self, instruction: Message[pb.Instruction]) -> None:
        self._client.open(instruction)
        opening = instruction.message
        there = shown(opening.release) or "an earlier one"
        same = "at both ends" if opening.release == __version__ else f"here, and {there} at the coordinator"
        print(f"{'release':<8} {__version__} {same}\n{'rows':<8} {self._client.try_rows(opening.known)}")
        if absent := [shown(member.name) for member in opening.roster if not member.key]:
            print(f"{'roster':<8} not yet whole, since the coordinator has not heard from {some(absent)}")
        elif keys := {member.name: member.key for member in opening.roster}:
            print(f"{'roster':<8} {fingerprint(keys | {self._invitation.site: self._client.masker.public_key})}")
        print("Nothing of the data was sent. To take part, leave --dry-run out.")

    def _answer(self, instruction: Message[pb.Instruction]) -> Message[pb.Answer]:
        try:
            return self._client.answer(instruction)
        except (InputError, MalformedError):
            raise
        except Exception as error:
            raise InputError(
                f"the coordinator's {instruction.kind} fails here with {shown(describe(error), 300)}. If the study "
                "has code of your own, run it in a simulation, which shows the line. Otherwise check that both ends "
                "have the same release."
            ) from error

    def _refuse(self, connection: Connection, instruction: Message[pb.Instruction], reason: str) -> None:
        self._send(connection, Message(pb.Answer(refusal=pb.Refusal(reason=reason))), instruction)

    def _send(self, connection: Connection, answer: Message[pb.Answer], instruction: Message[pb.Instruction]) -> None:
        answer.message.number = instruction.message.number
        self._folder.log(answer, instruction)
        connection.send(answer)
