"""A site at work: a `Worker` over its own rows."""

import inspect
import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from torch import Tensor

from fedminimax.algorithms import Algorithm
from fedminimax.config import Config
from fedminimax.config.privacy import covers_statistics
from fedminimax.data import Dataset, Partition
from fedminimax.distributed.connect import connect
from fedminimax.federation.messages import Argument, Request
from fedminimax.metrics.binary import auc_with_interval, has_both
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.runs.logging.progress import warn
from fedminimax.runs.storage.private_part import released
from fedminimax.sites import agreement as agreed
from fedminimax.sites import buckets
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.common import scored, two_classes
from fedminimax.sites.site.accountant import Computed, PrivacyAccountant
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.site.tensor_store import TensorStore
from fedminimax.sites.stand_in import StandIn
from fedminimax.sites.wire import MalformedError, Message, check_like, out_of, under
from fedminimax.tasks.release import exact_counts
from fedminimax.training.build import assemble_dealt
from fedminimax.utils.digest import digest
from fedminimax.utils.text import quoted

# A request may hold as many bytes as this many copies of the model.
MOST_COPIES = 16
STATE = "state"


class Work:
    def __init__(
        self, agreement: pb.Agreement, config: Config, own: Config, site: str, dataset: Dataset, folder: SiteFolder
    ) -> None:
        self._client, rows = list(agreement.plan.sites).index(site), len(dataset.train)
        config = agreed.settings_of(agreement, config)
        # As far as this site knows, every client holds its rows.
        partition = Partition(np.arange(rows), np.zeros(config.clients, np.int64), np.full(config.clients, rows))
        communicator = connect(config.device)
        # Built on the stand-in, the task has the pooled positive share. Then it gets the site's own rows.
        self.components = assemble_dealt(config, communicator, StandIn.of(agreement, config), partition)
        self.task, self._game, budget = self.components.task, self.components.engine.game, self.components.worker.budget
        self.dataset, self.task.dataset = dataset, dataset.to(communicator.device)
        self.task.prepare(communicator)
        self.accountant = budget and PrivacyAccountant(
            folder.path, budget, self._client, config.epsilon, own.epsilon, config.privacy_seed
        )
        self._folder, self._states = folder, TensorStore(folder.path / "states")
        z, self._buffers = self._game.read()
        weights = (value for value in self.task.model.state_dict().values() if isinstance(value, Tensor))
        self.most_tensor_bytes = MOST_COPIES * (z.nbytes + sum(weight.nbytes for weight in weights))

    def reply(self, instruction: Message[pb.Instruction]) -> Message[pb.Answer]:
        ask, blank = instruction.message.ask, self.components.worker.store.blank
        request, stored = (
            self._request(ask, instruction.tensors),
            self._states.read(_name(ask.state)) if ask.state else None,
        )
        if forgot := bool(ask.state and not stored):
            warn("the site's state from the last round is gone, so it starts from zero. Was --out changed?")
        state = stored[STATE].to(blank.device) if stored else blank
        compute = partial(self._compute, request, state)
        computed = (
            self.accountant.release(ask, _digest(request, ask.rate, state), compute) if self.accountant else compute()
        )
        tensors = dict(sorted(computed.tensors.items()))  # A stored reply is sent as it was the first time.
        if remembers := STATE in tensors:
            self._states.write(_name(instruction.message.number), {STATE: tensors.pop(STATE)})
            self._states.keep_only([*map(_name, (instruction.message.number, ask.state, *ask.kept_states))])
        reply = pb.Reply(reports=computed.reports, gradients=computed.gradients, remembers=remembers, forgot=forgot)
        return Message(pb.Answer(reply=reply), tensors)

    def figures(self, round: int, model: Mapping[str, Tensor]) -> tuple[dict[str, float], pb.Figures]:
        """The site's own metrics, and what it tells."""
        like = self.components.worker.store.blank.new_empty(()).expand(self._game.size)
        check_like(model, {"z": like, **under("buffers", self._buffers)})
        self._game.write(model["z"], out_of("buffers", model))
        for network in self._game.networks.values():
            network.eval()
        evaluation, data = self.task.evaluate_all(), self.task.dataset
        if covers_statistics(self.task.config):
            is_last = round >= self.task.config.rounds
            return evaluation.metrics, pb.Figures(noisy=self._noisy_counts(model) if is_last else None)
        figures = pb.Figures(collapsed=bool(evaluation.collapse))
        for name, value in evaluation.metrics.items():
            figures.metrics.add(name=name, value=None if name in evaluation.undefined else value)
        if binary := two_classes(self.task):
            logits, positive = scored(binary, data.test)
            figures.test.CopyFrom(buckets.counted(logits, positive))
            if has_both(positive):
                auc, interval = auc_with_interval(logits, positive)
                figures.test_auc.CopyFrom(pb.Auc(value=auc, interval=interval))
            if data.validation:
                figures.validation.CopyFrom(buckets.counted(*scored(binary, data.validation)))
        return evaluation.metrics, figures

    def _noisy_counts(self, model: Mapping[str, Tensor]) -> pb.NoisyCounts:
        name = digest(*(model[key] for key in sorted(model)))
        test, validation, deviation = released(
            self._folder.private, name, exact_counts(self.task), Mechanism.for_held_out(self.task.config)
        )
        return pb.NoisyCounts(test=test.flatten(), validation=validation.flatten(), deviation=deviation)

    def _request(self, ask: pb.Ask, tensors: Mapping[str, Tensor]) -> Request:
        is_own = ask.method == Algorithm.survey.__name__ or not hasattr(Algorithm, ask.method)
        if not (is_own and inspect.isfunction(getattr(type(self.components.algorithm), ask.method, None))):
            raise MalformedError(f"a request for {quoted(ask.method)}, which is no client method of the algorithm")
        tensors = {name: tensor.to(self.task.device) for name, tensor in tensors.items()}
        check_like(buffers := out_of("buffers", tensors), self._buffers)
        arguments: dict[str, Argument] = {**out_of("arguments", tensors)}
        for name, scalar in ask.scalars.items():
            arguments[name] = getattr(scalar, kind) if (kind := scalar.WhichOneof("value")) else None
        server = self.components.server
        if server.auto_rate and not 0 < ask.rate < math.inf:
            raise MalformedError("a request with an impossible rate")
        rates = server.rates_at(ask.rate) if server.auto_rate else server.rates
        return Request(ask.method, ask.round, ask.phase, arguments, buffers, rates)

    def _compute(self, request: Request, state: Tensor) -> Computed:
        worker = self.components.worker
        worker.store.stage(self._client, state)
        (replies,) = worker.answer(request, np.array([self._client]))
        tensors = under("vectors", replies.vectors) | under("buffers", replies.buffer_changes)
        if (renewed := worker.store.unstage(self._client)) is not state:
            tensors[STATE] = renewed
        reports = {name: value.item() for name, value in replies.reports.items()}
        return Computed(tensors, replies.gradients, reports, replies.releases)


def _name(number: int) -> str:
    return f"{number:016x}"


def _digest(request: Request, auto_rate: float, state: Tensor) -> str:
    parts: list[Tensor | str] = [repr((request.method, request.round, request.phase))]
    if auto_rate:
        parts.append(repr(auto_rate))
    for name, value in (*sorted(request.arguments.items()), *sorted(request.buffers.items()), (STATE, state)):
        parts += [name, value] if isinstance(value, Tensor) else [name, repr(value)]
    return digest(*parts)
