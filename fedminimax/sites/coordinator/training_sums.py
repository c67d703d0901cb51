"""Adding up, over the sites, what a task asks of the training rows in order to correct its model."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_proxy import ClientProxy, instruction
from fedminimax.sites.coordinator.dispatcher import Dispatcher, Poll
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum
from fedminimax.sites.masks.ring import Addend
from fedminimax.sites.wire import MalformedError, Message, check_like, room_for


def added_up(
    round: int,
    tensors: Mapping[str, Tensor],
    blank: Mapping[str, Tensor],
    sites: Sequence[str],
    dispatcher: Dispatcher,
    masked: SecureSum | None,
) -> tuple[dict[str, Tensor], list[str]]:
    """Return the sums, and the sites that are in them.

    `tensors` are the model and the question, and `blank` is the answer of a site without rows.
    """
    title, body = f"the correction of round {round}", {"training_sums": pb.TrainingSums(round=round)}
    if masked:
        question = Question(title, round, sites, tensors, lambda _: body, Addend(blank), "training sums")
        total = masked.total(question)
        return dict(total.addend.tensors), list(total.answers)

    def read(_: ClientProxy, answer: Message[pb.Answer]) -> Mapping[str, Tensor]:
        check_like(answer.tensors, blank)
        if not all((each >= 0).all() for each in answer.tensors.values() if not each.is_floating_point()):
            raise MalformedError("negative counts")
        return answer.tensors

    size = room_for(blank)
    poll = dispatcher.gather(Poll(title, {site: instruction(tensors, **body) for site in sites}, read, size))
    if not poll.answers:
        raise InputError(f"no site has answered in {title}. {poll.why_too_few}")
    answers = [answer for _, answer in sorted(poll.answers.items())]
    return {name: torch.stack([answer[name] for answer in answers]).sum(0) for name in blank}, list(poll.answers)
