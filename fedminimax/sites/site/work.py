"""A site at work: a `Worker` over its own rows."""

import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedminimax.algorithms import Algorithm
from fedminimax.config.privacy import covers_statistics
from fedminimax.data import Dataset, Samples
from fedminimax.federation.messages import Argument, Rates, Request
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.runs.storage.contents import TRAINING_RELEASES
from fedminimax.runs.storage.private_part import released
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.figures import Figures, Questionnaire, sizes_of
from fedminimax.sites.masks import state_made_in
from fedminimax.sites.site.accountant import Computed, PrivacyAccountant
from fedminimax.sites.site.data_account import DataAccount
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.tensor_store import TensorStore
from fedminimax.sites.wire import MalformedError, Message, check_like, out_of, under, without
from fedminimax.statistics.scores import has_rare_side
from fedminimax.statistics.sums import Sums
from fedminimax.tasks.evaluator import LocalRows
from fedminimax.tasks.task import Evaluation
from fedminimax.training.access import Answers, TrainingRelease, answers_in
from fedminimax.training.build import Components
from fedminimax.utils.digest import digest
from fedminimax.utils.meter import warn
from fedminimax.utils.text import quoted, some

# A request may hold as many bytes as this many copies of the model, and a task's question beside them.
MOST_COPIES, MOST_BYTES_IN_A_QUESTION = 16, 1 << 16
STATE = "state"


class Work:
    def __init__(
        self,
        components: Components,
        dataset: Dataset,
        site: str,
        folder: SiteFolder,
        limit: float,
        account: DataAccount | None,
    ) -> None:
        """`limit` is the site's own --epsilon, or 0 if it gave none. A private study has an `account`."""
        self.components, self.client = components, np.asarray(components.partition.names).tolist().index(site)
        self.task, self._game, budget = components.task, components.engine.game, components.worker.budget
        communicator = components.server.channel.communicator
        self.questionnaire, self.rows = Questionnaire(self.task), LocalRows(self.task)
        self.dataset = dataset
        self.task.take_rows(_held_by(site, dataset).to(communicator.device))
        self.task.check_rows()
        self.task.prepare(communicator)
        self.accountant: PrivacyAccountant | None = None
        if budget and account:
            spec = PrivacySpec.of(self.task.config)
            self.accountant = PrivacyAccountant(folder.path, budget, self.client, spec, limit, account)
        self.site = site
        self._folder, self._states = folder, TensorStore(folder.path / "states")
        z, self._buffers = self._game.read()
        weights = (value for value in self.task.model.state_dict().values() if isinstance(value, Tensor))
        of_a_copy = z.nbytes + sum(weight.nbytes for weight in weights)
        self.most_tensor_bytes = MOST_COPIES * of_a_copy + MOST_BYTES_IN_A_QUESTION

    def reply(self, instruction: Message[pb.Instruction]) -> Message[pb.Answer]:
        ask, blank = instruction.message.ask, self.components.worker.store.blank
        request = self.request(ask, instruction.tensors)
        stored = self._states.read(_name(ask.state)) if ask.state else None
        if forgot := bool(ask.state and not stored):
            warn("the site's state from the last round is gone, so it starts from zero. Was --out changed?")
        state = stored[STATE].to(blank.device) if stored else blank
        compute = partial(self._compute, request, state)
        computed = (
            self.accountant.release(ask, _digest(request, ask.rate, state), compute) if self.accountant else compute()
        )
        tensors = dict(sorted(computed.tensors.items()))  # A stored reply is sent as it was the first time.
        reply = pb.Reply(reports=computed.reports, gradients=computed.gradients, forgot=forgot)
        if STATE in tensors:
            reply.remembers = True
            if instruction.message.HasField("sum"):
                reply.state = state_made_in(instruction.message.sum)
            made = reply.state or instruction.message.number
            self._states.write(_name(made), {STATE: tensors.pop(STATE)})
            self._states.keep_only([*map(_name, (made, ask.state, *ask.kept_states))])
        return Message(pb.Answer(reply=reply), tensors)

    def has_state(self, name: int) -> bool:
        return not name or self._states.read(_name(name)) is not None

    def own_layers(self, name: int) -> Tensor:
        """Return the personal layers in the state of this name. They are blank if the site has lost it."""
        worker = self.components.worker
        stored = self._states.read(_name(name)) if name else None
        if name and not stored and worker.personal.state_size:
            warn("the site's own layers are gone, so its model has the shared ones. Was --out changed?")
        return worker.own_layers_in(stored[STATE].to(self.task.device) if stored else worker.store.blank)

    def decoded(self, instruction: Message[pb.Instruction], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A reply's tensors as the server would decode them, since only those add up."""
        if not self.components.worker.transforms:
            return dict(tensors)
        request = self.request(instruction.message.ask, instruction.tensors)
        (blank,) = self.components.worker.answer(request, np.empty(0, np.int64))
        replies = replace(blank, clients=[self.client], vectors=out_of("vectors", tensors))
        replies = self.components.server.channel.decoded(replies, request)
        return under("vectors", replies.vectors) | under("buffers", out_of("buffers", tensors))

    @torch.no_grad()
    def figures(self, round: int, model: Mapping[str, Tensor]) -> tuple[Evaluation, Figures]:
        """Return the site's own evaluation, and what it tells."""
        self.show(model)
        evaluation, held_out, questionnaire = self.rows.evaluate_all(), self.rows.held_out(), self.questionnaire
        if not questionnaire.is_noisy:
            return evaluation, questionnaire.exact_answer(evaluation, held_out)
        if not questionnaire.is_answered_in(round):
            return evaluation, Figures(sizes_of(held_out))
        form, mechanism = questionnaire.noisy, PrivacySpec.of(self.task.config).for_held_out()
        sums = released(self._folder.private, _digest_of_model(model), form, form.before_noise(held_out), mechanism)
        return evaluation, Figures(sizes_of(held_out), sums)

    def training_sums(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`tensors` are a model, and the task's question about it. Noisy sums are the same whatever the question."""
        correction, answers = self.task.correction, answers_in(self.task.config)
        if not correction.found or answers is Answers.NONE:
            raise MalformedError("a request for sums over the training rows, which the study does not have")
        model, question = without("question", tensors), out_of("question", tensors)
        self._show(model)
        if answers is Answers.EXACT:
            values = correction.values_here(question)
            sums: Sums = {name: each.as_sum(values[name]) for name, each in correction.statistics(question).items()}
        else:
            release, mechanism = TrainingRelease(correction), PrivacySpec.of(self.task.config).for_correction()
            name, exact = _digest_of_model(model), release.before_noise()
            sums = released(self._folder.private, name, release.form, exact, mechanism, TRAINING_RELEASES)
        return {name: torch.from_numpy(total) for name, total in sums.items()}

    def show(self, model: Mapping[str, Tensor]) -> None:
        """Put a model and its correction into the task."""
        self._show(without("correction", model))
        correction = out_of("correction", model)
        check_like(correction, self.task.correction.like(correction))
        self.task.correction.found = correction

    def _show(self, model: Mapping[str, Tensor]) -> None:
        """Put a model into the task's own modules."""
        like = self.components.worker.store.blank.new_empty(()).expand(self._game.size)
        check_like(model, {"z": like, **under("buffers", self._buffers)})
        self._game.write(model["z"], out_of("buffers", model))
        self._game.evaluate()

    def withheld(self) -> Iterator[str]:
        """Warnings of the labels that the study's figures lack."""
        data, config = self.dataset, self.task.config
        for part, samples in (("training", data.train), ("test", data.test), ("validation", data.validation)):
            if samples and data.multilabel and not covers_statistics(config):
                marks = {name: np.array(own)[samples.labels.numpy()] for name, own in data.multilabel.items()}
                if rare := [
                    quoted(name) for name, own in marks.items() if has_rare_side(own[own >= 0] == 1, config.fewest_rows)
                ]:
                    lacking, lost = ("positive share", "them") if part == "training" else (f"{part} score", "this site")
                    yield (
                        f"fewer than {config.fewest_rows} {part} rows are on one side of {some(rare)}, so they are not "
                        f"told, and the study's {lacking} lacks {lost}. See --fewest-rows."
                    )

    def request(self, ask: pb.Ask, tensors: Mapping[str, Tensor]) -> Request:
        is_own = ask.method == Algorithm.survey.__name__ or not hasattr(Algorithm, ask.method)
        if not (is_own and inspect.isfunction(getattr(type(self.components.algorithm), ask.method, None))):
            raise MalformedError(f"a request for {quoted(ask.method)}, which is no client method of the algorithm")
        tensors = {name: tensor.to(self.task.device) for name, tensor in tensors.items()}
        check_like(buffers := out_of("buffers", tensors), self._buffers)
        arguments: dict[str, Argument] = {**out_of("arguments", tensors)}
        for name, scalar in ask.scalars.items():
            arguments[name] = getattr(scalar, kind) if (kind := scalar.WhichOneof("value")) else None
        return Request(ask.method, ask.round, ask.phase, arguments, buffers, self.rates_at(ask.rate))

    def rates_at(self, told: float) -> Rates:
        """The coordinator's word counts only where the study's rate is automatic."""
        server = self.components.server
        if server.auto_rate and not 0 < told < math.inf:
            raise MalformedError("a request with an impossible rate")
        return server.rates_at(told) if server.auto_rate else server.rates

    def _compute(self, request: Request, state: Tensor) -> Computed:
        worker = self.components.worker
        worker.store.stage(self.client, state)
        (replies,) = worker.answer(request, np.array([self.client]))
        tensors = under("vectors", replies.vectors) | under("buffers", replies.buffer_changes)
        if (renewed := worker.store.unstage(self.client)) is not state:
            tensors[STATE] = renewed
        reports = {name: value.item() for name, value in replies.reports.items()}
        return Computed(tensors, replies.gradients, reports, replies.releases)


def _held_by(site: str, dataset: Dataset) -> Dataset:
    """With the site named as the client of its rows, as in a simulation of the study."""

    def owned(part: Samples) -> Samples:
        return replace(part, owners=np.full(len(part), site))

    validation = dataset.validation and owned(dataset.validation)
    return replace(dataset, train=owned(dataset.train), test=owned(dataset.test), validation=validation)


def _name(number: int) -> str:
    return f"{number:016x}"


def _digest_of_model(model: Mapping[str, Tensor]) -> str:
    return digest(*(model[name] for name in sorted(model)))


def _digest(request: Request, auto_rate: float, state: Tensor) -> str:
    parts: list[Tensor | str] = [repr((request.method, request.round, request.phase))]
    if auto_rate:
        parts.append(repr(auto_rate))
    for name, value in (*sorted(request.arguments.items()), *sorted(request.buffers.items()), (STATE, state)):
        parts += [name, value] if isinstance(value, Tensor) else [name, repr(value)]
    return digest(*parts)
