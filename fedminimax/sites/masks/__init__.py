"""Secure aggregation: the coordinator learns the sum of the sites' answers, and none of them.

It follows Bonawitz et al. (2017), in two exchanges. First each member i of a sum sends

    q(xᵢ) + PRG(bᵢ) + Σⱼ ±PRG(sᵢⱼ)

and a Shamir share of bᵢ that is sealed for each other member. The sᵢⱼ come from the pair's X25519 keys and from what
the two were told of this attempt, so the last term cancels only if every member answered the same question.

If one did not, the attempt is given up, and the others are asked anew. No sᵢⱼ is ever told, and neither are that
attempt's bᵢ, so an answer that comes late is worth nothing.

If all did, each tells its bᵢ and its shares of the others', which stand in for those who have left since. A site does
so for one request and one set of members for each question, and remembers that through a reboot. It takes more than two
thirds of a set to open its sum, so two sets that differ by a site cannot both be opened.

A site has two keys. The long-term one is on the roster. The other is new for each connection and is never stored. The
sᵢⱼ need both, so a long-term key that leaks later unmasks no recorded answer. The seals need only the long-term keys,
so a sum can still be opened after a crash.
"""

import hashlib
from collections.abc import Iterable, Mapping

from torch import Tensor

from fedminimax.sites import protocol_pb2 as pb
from fedminimax.utils.digest import digest

# Of two sites, each could work out the other's answer.
FEWEST_SITES = 3
KEY_BYTES, SEED_BYTES, SEALED_BYTES = 32, 16, 32
SUMMARY, VALIDATION = "the summary", "the validation"


def threshold(members: int) -> int:
    return 2 * members // 3 + 1


def request_of(instruction: pb.Instruction, tensors: Mapping[str, Tensor]) -> tuple[str, str]:
    """The question that an instruction puts, and a digest of what all members must be given alike."""
    parts = [part for name in sorted(tensors) for part in (name, tensors[name])]
    if instruction.HasField("evaluate"):
        return f"the evaluation of {(model := digest(*parts))}", model
    if instruction.HasField("training_sums"):
        return f"the training sums of {(model := digest(*parts))}", model
    if instruction.HasField("own_model"):
        order = digest(instruction.own_model.SerializeToString(deterministic=True).hex(), *parts)
        return f"the own models of {order}", order
    if instruction.HasField("validate"):
        return VALIDATION, digest(instruction.validate.SerializeToString(deterministic=True).hex())
    if not instruction.HasField("ask"):
        pool = instruction.pool
        # Each census has a key of its own, so its digests cannot be matched with those of another.
        return SUMMARY if pool.step == pb.Pool.SUMMARY else f"step {pool.step} of the census {pool.census}", ""
    common = pb.Ask()
    common.CopyFrom(instruction.ask)
    # The sum itself lists each member's state, and what a site keeps for later changes no answer.
    for name in ("state", "kept_states", "kept_round"):
        common.ClearField(name)
    question = f"round {common.round + 1} ({common.phase})"
    return question, digest(common.SerializeToString(deterministic=True).hex(), *parts)


def state_in(instruction: pb.Instruction) -> int:
    """Return the name of the site's state that an answer is to start from."""
    return instruction.ask.state if instruction.HasField("ask") else instruction.state


def whole_request(sum: pb.Sum) -> str:
    """Return a digest of all that the members' answers depend on. Another attempt at the same sum has the same."""
    asked = pb.Sum(question=sum.question, request=sum.request, members=sum.members, states=sum.states, sizes=sum.sizes)
    return digest(asked.SerializeToString().hex())


def state_made_in(sum: pb.Sum) -> int:
    """Return the name that all members give to their new state. It is even, and an instruction's number is odd."""
    return int(whole_request(sum)[:15], 16) << 1


def roster_digest(roster: Iterable[pb.Member]) -> bytes:
    return hashlib.sha256(pb.Instruction(roster=roster).SerializeToString()).digest()


def fingerprint(keys: Mapping[str, bytes]) -> str:
    """For people to compare. It has 128 bits, since a coordinator could search for two rosters that share it."""
    whole = digest(*(f"{name} {keys[name].hex()}" for name in sorted(keys)))
    return "-".join(whole[start : start + 4] for start in range(0, len(whole), 4))
