"""What runs in the processes that the tests fork: the program itself, and changes that make a site misbehave."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import signs
import torch

from fedminimax.cli import main
from fedminimax.config.catalog import TRANSFORMS
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import wire
from fedminimax.sites.coordinator import reception, serve
from fedminimax.sites.coordinator.dispatcher import Dispatcher
from fedminimax.sites.site.client import SiteClient
from fedminimax.sites.site.connection import Connection
from fedminimax.sites.site.work import Work
from fedminimax.sites.wire import Message

NETWORK_NAMESPACE = 0x40000000


def run(words, log, environment, namespace, changes):
    os.environ.clear()
    os.environ.update({name: value for name, value in environment.items() if "proxy" not in name.lower()})
    with Path(log).open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if namespace:
        with Path("/run/netns", namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), NETWORK_NAMESPACE) == 0
    for change in changes:
        change()
    sys.exit(main(words))


def _around_replies(wrapper):
    reply = Work.reply
    Work.reply = lambda self, instruction: wrapper(instruction.message.ask.round, lambda: reply(self, instruction))


def holding():
    """The site stops before the round that the file `hold` names, for as long as it names it, and says so."""

    def hold(round, reply):
        while round >= int(Path("hold").read_text() or 0):
            Path(f"held-at-{round}").touch()
            time.sleep(0.02)
        return reply()

    _around_replies(hold)


def quick_to_give_up():
    times = ("keepalive_time_ms", "keepalive_timeout_ms", "ping_timeout_ms")
    wire.CONNECTION_OPTIONS[:] = [
        (name, 2000 if name.endswith(times) else 500 if "min_ping" in name else value)
        for name, value in wire.CONNECTION_OPTIONS
    ]


def sending_signs(put=setattr):
    signs.register(TRANSFORMS, "ScaledSigns", put)


def quick_to_tell():
    reception.SECONDS_BEFORE_TELLING = 0


def all_late_at_the_end():
    """The coordinator has it that every site missed the last deadline."""
    hand_out = serve._hand_out

    def late(folder, agreement, dispatcher, waiting):
        for proxy in dispatcher.manager.proxies().values():
            proxy.overdue = True
        hand_out(folder, agreement, dispatcher, waiting)

    serve._hand_out = late


def tapped():
    """Every byte that the site gives to gRPC also goes to the file `tap`."""
    send = Connection.send_frames

    def tap(self, frames):
        frames = list(frames)
        with Path("tap").open("ab") as file:
            file.writelines(frames)
        send(self, iter(frames))

    Connection.send_frames = tap


def rogue():
    """No reply is right: a wrong shape, a wrong type, a stale one before NaN, and from round 3 on an oversized one."""
    send, rounds, numbers = Connection.send, [], []

    def note(round, reply):
        rounds.append(round)
        return reply()

    def spoil(self, answer):
        if answer.kind != "reply" or not answer.tensors:
            return send(self, answer)
        update = answer.tensors["vectors/update"]
        if rounds[-1] == 2:
            stale = pb.Answer(number=numbers[-1], reply=answer.message.reply)
            send(self, Message(stale, {"vectors/update": update + 100}))
        numbers.append(answer.message.number)
        spoilt = [update[:, 1:], update.int(), update * torch.nan, update.repeat(1, 2000)][min(3, rounds[-1])]
        return send(self, Message(answer.message, {"vectors/update": spoilt}))

    _around_replies(note)
    Connection.send = spoil


def poisoning():
    def flip(round, reply):
        answer = reply()
        return Message(answer.message, {name: -1000 * tensor for name, tensor in answer.tensors.items()})

    _around_replies(flip)


def knock(address, invitation):
    """Ends the process with 0 if the coordinator sends nothing to any client without a certificate of its own."""
    import grpc

    from fedminimax.sites import certificates
    from fedminimax.sites.invitations import Invitation

    authority = Invitation.read(Path(invitation)).authority.encode()
    certificate, key = (text.encode() for text in certificates.for_site(certificates.new_authority()))
    options = [("grpc.ssl_target_name_override", certificates.COORDINATOR)]
    channels = {
        "plaintext": grpc.insecure_channel(address),
        "no certificate": grpc.secure_channel(address, grpc.ssl_channel_credentials(authority), options),
        "uninvited": grpc.secure_channel(address, grpc.ssl_channel_credentials(authority, key, certificate), options),
    }
    for name, channel in channels.items():
        hello = wire.frames(Message(pb.Answer(hello=pb.Hello(kind="table"))))
        try:
            next(channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(hello, timeout=120))
            sys.exit(f"{name} got in")
        except grpc.RpcError as error:
            print(name, error.code().name)
    sys.exit(0)


def weighing_replies():
    """The site writes down the bytes of each reply with vectors, as gRPC is given them, with its five for a frame."""
    send = Connection.send_frames

    def weighed(self, frames):
        frames = list(frames)
        if any(tensor.name.startswith("vectors/") for tensor in pb.Frame.FromString(frames[0]).tensors):
            with Path(f"weighed-{os.getpid()}").open("a") as file:
                print(sum(5 + len(frame) for frame in frames), file=file)
        send(self, iter(frames))

    Connection.send_frames = weighed


def _die_once_at(step):
    deaths = Path("deaths")
    if step not in (deaths.read_text().splitlines() if deaths.exists() else ()):
        with deaths.open("a") as file:
            print(step, file=file)
        os.kill(os.getpid(), signal.SIGKILL)


def site_dying_at_each_step():
    answer, conclude = SiteClient.answer, SiteClient.conclude

    def answering(self, instruction):
        _die_once_at(f"site before {instruction.kind}")
        found = answer(self, instruction)
        if instruction.kind != "finish":  # That step ends in `concluding`.
            _die_once_at(f"site after {instruction.kind}")
        return found

    def concluding(self):
        _die_once_at("site before its last work")
        conclude(self)

    SiteClient.answer, SiteClient.conclude = answering, concluding


def coordinator_dying_at_each_step():
    gather = Dispatcher.gather

    def gathering(self, poll, *arguments, **options):
        kinds = sorted({each.kind for each in poll.open.values()})
        step = f"{kinds} in {poll.title.rstrip('0123456789')[:40]}"
        _die_once_at(f"coordinator before {step}")
        found = gather(self, poll, *arguments, **options)
        _die_once_at(f"coordinator after {step}")
        return found

    Dispatcher.gather = gathering
