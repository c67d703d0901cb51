"""Changes to the ends of a masked study: they record what passes, crash at a chosen step, or cheat."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedminimax.federation.server import Server
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator import masked_transport, secure_sum
from fedminimax.sites.coordinator.client_proxy import ClientProxy
from fedminimax.sites.coordinator.secure_sum import SecureSum
from fedminimax.sites.coordinator.sum_store import SumStore
from fedminimax.sites.masks import sparse
from fedminimax.sites.site.client import SiteClient
from fedminimax.sites.site.masker import Masker
from fedminimax.sites.site.work import Work

STEPS_AT_A_SITE = ("asked", "told to open", "has agreed to open")
STEPS_AT_THE_COORDINATOR = ("has the answers", "has stored them", "has the seeds", "is a round further")


def recording():
    """The coordinator writes down every answer that reaches it, late or not, with what it had asked."""
    call = ClientProxy.call

    def recorded(self, instruction, *arguments):
        answer, asked = (yield from call(self, instruction, *arguments)), instruction.message
        sum = asked.unmask.sum if instruction.kind == "unmask" else asked.sum
        entry = {"site": self.name, "kind": instruction.kind, "sum": sum.SerializeToString().hex()}
        entry |= {"answer": answer.message.SerializeToString().hex()}
        entry |= {name: tensor.numpy().tobytes().hex() for name, tensor in answer.tensors.items()}
        with Path(f"received-{self.name}").open("a") as file:
            file.write(f"\n{json.dumps(entry)}\n")
        return answer

    ClientProxy.call = recorded


def received():
    lines = (line for path in Path().glob("received-*") for line in path.read_text().splitlines())
    for entry in (json.loads(line) for line in lines if line.endswith("}")):
        entry |= {name: bytes.fromhex(value) for name, value in entry.items() if name not in ("site", "kind")}
        yield entry | {"sum": pb.Sum.FromString(entry["sum"]), "answer": pb.Answer.FromString(entry["answer"])}


def recording_what_is_opened():
    """The coordinator writes down all that each sum holds once its masks are off, and the names of the reports."""
    opened, reply_in = SecureSum._opened, masked_transport.reply_in

    def note(**entry):
        with Path("opened").open("a") as file:
            print(json.dumps(entry), file=file)

    def recorded(self, question, packed, sum):
        tensors, numbers, bounds, table = packed.opened(question.like, sum)
        with suppress(sparse.TooSmallError):
            entries = list(sparse.entries_in(table, sum.cells, sum.key_numbers).items())
            note(question=sum.question, tensors=sorted(tensors), numbers=numbers, bounds=bounds, entries=entries)
        return opened(self, question, packed, sum)

    def named(total, names, like):
        note(reports=names)
        return reply_in(total, names, like)

    SecureSum._opened, masked_transport.reply_in = recorded, named


def recording_fields():
    """The coordinator keeps the first mean that it opens, and the point at which that was taken."""
    ask = Server.ask

    def asked(self, method, **arguments):
        mean = ask(self, method, **arguments)
        if not Path("collected.npz").exists():
            vector = mean["field" if method.__name__ == "collect" else "update"]
            np.savez("collected", field=vector.numpy(), z=arguments["start"].numpy())
        return mean

    Server.ask = asked


def drawing_secrets_from(seed):
    Masker.secret_draws = lambda self, purpose: np.random.default_rng(seed)


def opened():
    return [json.loads(line) for line in Path("opened").read_text().splitlines()]


def keeping_true_replies(site):
    reply = Work.reply

    def kept(self, instruction):
        answer = reply(self, instruction)
        rows = [tensor.flatten().numpy() for _, tensor in sorted(answer.tensors.items())]
        np.save(f"true-{site}-{instruction.message.ask.round + 1}", np.concatenate(rows or [[]]))
        return answer

    Work.reply = kept


def site_crashing(step, question):
    answer = SiteClient.answer

    def crashing(self, instruction):
        message = instruction.message
        if (step, message.sum.question) == ("asked", question):
            os._exit(9)
        is_opening = message.unmask.sum.question == question
        result = None if is_opening and step == "told to open" else answer(self, instruction)
        if is_opening:
            os._exit(9)
        return result

    SiteClient.answer = crashing


def coordinator_crashing(step, round):
    write, seeds = SumStore.write, SecureSum._seeds

    def crash(at, pending, later=0):
        if at == step and pending.sum.question.startswith(f"round {round + later} (train"):
            os._exit(9)

    def crashing_write(self, made, pending, packed):
        crash("has the answers", pending)
        write(self, made, pending, packed)
        crash("has stored them", pending)
        crash("is a round further", pending, later=1)

    def crashing_seeds(self, title, pending):
        found = seeds(self, title, pending)
        crash("has the seeds", pending)
        return found

    SumStore.write, SecureSum._seeds = crashing_write, crashing_seeds


def swapping_a_key(from_the_start):
    """East is given another key for north, in a roster and a sum that fit together."""
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    from fedminimax.sites import masks

    call, forged = ClientProxy.call, X25519PrivateKey.generate().public_key().public_bytes_raw()
    attempt, rosters = SecureSum._attempt, []

    def noting(self, question, asked, members, roster):
        rosters.append(roster)
        return attempt(self, question, asked, members, roster)

    def swapped(self, instruction, *arguments):
        message = instruction.message
        if self.name == "east" and (from_the_start or instruction.kind == "ask") and message.HasField("sum"):
            message.ClearField("roster")
            message.roster.extend(rosters[-1])
            next(member for member in message.roster if member.name == "north").key = forged
            message.sum.roster = masks.roster_digest(message.roster)
        return call(self, instruction, *arguments)

    SecureSum._attempt, ClientProxy.call = noting, swapped


def claiming_that_west_dropped_out():
    """Once it has the sum of all, the coordinator asks the same of the others alone."""
    total = SecureSum.total

    def twice(self, question):
        found = total(self, question)
        if question.title.endswith("(train)"):
            self.store = None
            total(self, replace(question, members=[name for name in question.sites if name != "west"]))
            Path("isolated").touch()
        return found

    SecureSum.total = twice


def weighing_east_alone():
    attempt = SecureSum._attempt

    def uneven(self, *arguments):
        sum = attempt(self, *arguments)
        if sum.sizes:
            sum.sizes[0] = 10**6
        return sum

    SecureSum._attempt = uneven


def repeating_round_2(with_another):
    """Once it has the round's sum, the coordinator asks the same sites again, with another "weight" or "state"."""
    total, attempt = SecureSum.total, SecureSum._attempt

    def heavier_east(self, *arguments):
        sum = attempt(self, *arguments)
        sum.weights[:] = [2, 1, 1]
        return sum

    def twice(self, question):
        def blank_at_east(site):
            body = question.body(site)
            body["ask"].state *= site != "east"
            return body

        found = total(self, question)
        if question.title == "round 2 (train)":
            self.store = None
            SecureSum._attempt = heavier_east if with_another == "weight" else attempt
            total(self, replace(question, body=blank_at_east) if with_another == "state" else question)
            SecureSum._attempt = attempt
            Path("isolated").touch()
        return found

    SecureSum.total = twice


def leaving_west_out_of_the_rounds():
    total = SecureSum.total

    def fewer(self, question):
        others = [name for name in question.sites if name != "west"]
        return total(self, replace(question, members=others) if question.rows else question)

    SecureSum.total = fewer


def expecting_tiny_replies():
    secure_sum.FIRST_BOUND = 2.0**-40


def keeping_weights_of_products(site):
    """The site writes down how much weight of rows lies in each sum of products that it sends."""
    answer = Work.training_sums

    def noting(work, tensors):
        sums = answer(work, tensors)
        if "products" in sums:
            with Path(f"{site}.products").open("a") as file:
                print(sums["products"][-1, -1].item(), file=file)
        return sums

    Work.training_sums = noting
