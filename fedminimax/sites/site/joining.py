"""`fedminimax join`: connect, answer until the final model has come, and connect again whenever the link is lost."""

import time
from contextlib import suppress

from fedminimax.errors import InputError, describe
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.invitations import Invitation
from fedminimax.sites.site.client import SiteClient
from fedminimax.sites.site.connection import Connection, StoppedError
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.wire import ClosedError, MalformedError, Message
from fedminimax.utils.meter import warn
from fedminimax.utils.randomness import exact_kernels
from fedminimax.utils.text import shown

SHORTEST_PAUSE, LONGEST_PAUSE = 0.2, 5
SECONDS_FOR_LAST_WORDS = 10
# What is wrong with a file may quote its cells, so the coordinator hears only this.
OWN_TROUBLE = "it has trouble with its data or its disk, and its own terminal says what"


def join(invitation: Invitation, client: SiteClient, dry_run: bool = False) -> None:
    """A dry run shows the study, and sends nothing of the data."""
    folder = client.folder
    try:
        if folder.agreement and folder.status.get("concluding") and not dry_run:
            client.recall(folder.agreement)  # It was stopped after the model had come.
        else:
            if folder.state == "finished":
                print(f"{folder.path} has its final model. Only a longer study will need this site again.")
            with exact_kernels():
                Visits(invitation, client, dry_run).go_on()
        if client.work:
            client.conclude(client.work)
        elif folder.state == "running":
            folder.note("interrupted")
    except BaseException as error:
        if folder.state != "finished" or client.work:
            with suppress(InputError):
                folder.note(error)
        if isinstance(error, KeyboardInterrupt):
            print("Stopped. The same command goes on from here.", flush=True)
        raise


class Visits:
    def __init__(self, invitation: Invitation, client: SiteClient, dry_run: bool) -> None:
        self._invitation, self._client, self._folder, self._dry_run = invitation, client, client.folder, dry_run
        self._hello = Message(pb.Answer(hello=pb.Hello(kind=client.kind)))
        self._is_connected: bool | None = None

    def go_on(self) -> None:
        address, pause = self._invitation.address, SHORTEST_PAUSE
        while True:
            try:
                with Connection(self._invitation) as connection:
                    return self._converse(connection)
            except MalformedError as error:
                raise InputError(
                    f"the coordinator sent {shown(str(error), 300)}. Use the same release as it."
                ) from None
            except ClosedError as error:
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
        connection.send(self._hello)
        instruction, client, has_refused = connection.receive(0), self._client, False
        self._folder.log(self._hello, None)  # Only now is it known to have left.
        self._is_connected = True
        print(f"Connected to {self._invitation.address} as {self._invitation.site}.", flush=True)
        if self._dry_run:
            client.study(instruction.message.study)
            print("Nothing of the data was sent. To take part, leave --dry-run out.")
            return
        while True:
            try:
                self._send(connection, self._answer(instruction), instruction)
            except RefusalError as error:
                self._refuse(connection, instruction, str(error))
                if instruction.kind != "ask":
                    raise
                # A site whose ε is spent still evaluates, and gets the final model.
                if not has_refused:
                    warn(str(error))
                has_refused = True
            except InputError:
                if not client.work:  # Later it just leaves, so that a quorum of all waits for it.
                    self._refuse(connection, instruction, OWN_TROUBLE)
                raise
            if instruction.kind == "finish":
                connection.flush(SECONDS_FOR_LAST_WORDS)
                return
            del instruction  # It may hold a large model.
            instruction = connection.receive(client.work.most_tensor_bytes if client.work else 0)

    def _answer(self, instruction: Message[pb.Instruction]) -> Message[pb.Answer]:
        try:
            return self._client.answer(instruction)
        except (InputError, MalformedError):
            raise
        except Exception as error:
            raise InputError(
                f"the coordinator's {instruction.kind} fails here with {shown(describe(error), 300)}. Check that "
                "both ends have the same code and release."
            ) from error

    def _refuse(self, connection: Connection, instruction: Message[pb.Instruction], reason: str) -> None:
        self._send(connection, Message(pb.Answer(refusal=pb.Refusal(reason=reason))), instruction)
        if instruction.kind != "ask":
            connection.flush(SECONDS_FOR_LAST_WORDS)

    def _send(self, connection: Connection, answer: Message[pb.Answer], instruction: Message[pb.Instruction]) -> None:
        answer.message.number = instruction.message.number
        self._folder.log(answer, instruction)
        connection.send(answer)
