"""Setting a site up by the coordinator's instructions, and its answer to each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedminimax.config import Config
from fedminimax.config.catalog import TASKS
from fedminimax.config.data_kinds import AT_SITES, kind_of
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.user_code import load_class
from fedminimax.data import Dataset
from fedminimax.data.labels import ALL_ROWS
from fedminimax.data.schema import Schema, SitePartition, Summary
from fedminimax.data.summaries.classes import MARKS
from fedminimax.data.summaries.differences import against_the_others, without_own
from fedminimax.data.summaries.entries import outline_of
from fedminimax.data.summaries.pooling import Pooling, pooling_for
from fedminimax.data.summaries.shared_summary import Holdings, warnings_of
from fedminimax.distributed.connect import connect
from fedminimax.distributed.devices import local_device
from fedminimax.errors import InputError
from fedminimax.inference.scores import label_column
from fedminimax.runs.logging.summary import figures
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.runs.storage.row_record import with_earlier_rows
from fedminimax.runs.storage.saved import open_file
from fedminimax.sites import agreement as agreed
from fedminimax.sites import figures as told_figures
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.agreement import model_digest
from fedminimax.sites.masks import state_in
from fedminimax.sites.masks.census import holders_by
from fedminimax.sites.site import addends, consent, ending
from fedminimax.sites.site.alone import train_alone
from fedminimax.sites.site.consent import Insistence, RefusalError
from fedminimax.sites.site.data_account import DataAccount
from fedminimax.sites.site.disclosure import disclosure, validation_disclosure
from fedminimax.sites.site.earlier import Earlier, earlier_at, keep_received, register
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.site.masker import Masker
from fedminimax.sites.site.own_model import OwnModel
from fedminimax.sites.site.rows import OwnRows
from fedminimax.sites.site.validator import Validator
from fedminimax.sites.site.work import Work
from fedminimax.sites.summaries import as_message, digest_of_counts, summary_in
from fedminimax.sites.wire import MalformedError, Message
from fedminimax.tasks import Task
from fedminimax.training.build import Components, assemble_dealt, data_spec
from fedminimax.utils.meter import warn
from fedminimax.utils.text import quoted, shown, some

NOT_POOLED = (
    "the study's encoding rests on the other sites' rows alone, since their statistics were added up without this "
    "site's. A category that only this site has counts as none of the known ones."
)
NO_EARLIER_ROWS = (
    "the site has trained the model that this study starts from, and finds no record of the rows that it had then, so "
    "it might test on them. Give join that study's folder as --init, as the same user. If an earlier release wrote "
    "that, the file must begin with the rows of then, as they were. If flattering test figures do no harm, give serve "
    "--keep-split false."
)
MAY_FLATTER = (
    "the site has no record of the rows that --init has learnt from, so its test figures may flatter the model."
)


class NextStudyError(RefusalError):
    def __init__(self) -> None:
        super().__init__("the site's folder holds a study that has finished, and this is another. Give another --out.")


class SiteClient:
    """It tells one summary, and so does its folder once it has a plan: two summaries' difference could be a row."""

    def __init__(self, own: Config, site: str, key: X25519PrivateKey, state_dir: Path, insists: Insistence) -> None:
        """`own` holds the site's flags."""
        self._own, self._site, self.kind = own, site, _kind_at_site(own)
        self._state_dir, self._insists = state_dir, insists
        self._compares = own.baselines or "baselines" not in own.given
        out = str(Path(own.out or Path("runs", site)).absolute())
        self.folder = SiteFolder(FolderSpec.of(own, out=out), site)
        self.masker = Masker(site, key, self.folder.path, insists)
        self._account: DataAccount | None = None
        # What it has been told and has worked out so far.
        self._draft = pb.Agreement()
        self._config = own
        self._rows: OwnRows | None = None
        self._summary: pb.Summary | None = None
        # Digests of the summary that it has told, and of the agreement.
        self._told = self._agreed = ""
        self._left_out: list[str] = []
        self.work: Work | None = None
        self._validator: Validator | None = None
        # What it was told would leave it.
        self._screen = ""
        # Whether it has trained the model that the study starts from, and does not know on which rows.
        self._has_gap = False

    def answer(self, instruction: Message[pb.Instruction]) -> Message[pb.Answer]:
        if instruction.kind == "study":
            return Message(self.open(instruction))
        if self._validator:
            return self._validator.answer(instruction)
        message, has_masks = instruction.message, self._config.secure_aggregation and self._summary is not None
        if has_masks and message.roster:
            self.masker.meet(message.roster, self._own_summary().sizes[0])
        match instruction.kind:
            case "pool" | "ask" | "evaluate" | "training_sums" | "own_model" if has_masks:
                return self._masked(instruction)
            case "unmask" if has_masks:
                return Message(pb.Answer(seeds=self.masker.unmask(message.unmask)))
            case "survey" if self._rows:
                summary = self._survey(self._rows, message.survey)
                if self._config.secure_aggregation:
                    summary = as_message(outline_of(self._own_summary(), self._rows.pooling.has_fixed_columns))
                return Message(pb.Answer(summary=summary))
            case "plan" if self._rows and self._summary:
                work = self._plan(self._rows, message.plan)
                return Message(pb.Answer(ready=pb.Ready(model=model_digest(work.components))))
            case "ask" if self.work:
                return self.work.reply(instruction)
            case "evaluate" if self.work:
                return Message(pb.Answer(figures=told_figures.as_message(self._figures(self.work, instruction))))
            case "training_sums" if self.work:
                return Message(pb.Answer(training_sums=pb.TrainingSums()), self.work.training_sums(instruction.tensors))
            case "own_model" if self.work:
                return Message(pb.Answer(figures=told_figures.as_message(_own_figures(self.work, instruction))))
            case "finish" if self.work:
                ending.keep_model(self.work, self.folder, instruction)
                return Message(pb.Answer(goodbye=pb.Goodbye()))
        raise MalformedError(f"{instruction.kind} out of turn")

    def _masked(self, instruction: Message[pb.Instruction]) -> Message[pb.Answer]:
        masker, work, draft, sum = self.masker, self.work, self._draft, instruction.message.sum
        if instruction.kind == "pool":
            masker.check(instruction, agreed.digest_of(draft.study, draft.survey))
            return self._pooled(instruction.message.pool, sum)
        if not work:
            raise MalformedError(f"{instruction.kind} out of turn")
        masker.check(instruction, self._agreed)
        if instruction.kind in ("ask", "own_model"):
            masker.check_round(instruction.message, draft.plan.sites, work.has_state(state_in(instruction.message)))
        if instruction.kind == "ask":
            return addends.masked_reply(masker, instruction, work, draft.plan.sites)
        if instruction.kind == "training_sums":
            return addends.masked_training_sums(masker, instruction, work)
        if instruction.kind == "own_model":
            return addends.masked_figures(masker, sum, _own_figures(work, instruction), work)
        return addends.masked_figures(masker, sum, self._figures(work, instruction), work)

    def _pooled(self, pool: pb.Pool, sum: pb.Sum) -> Message[pb.Answer]:
        """Answer a step of the census, or add the summary. Noise has already hidden what few rows have."""
        assert self._rows is not None
        masker, summary = self.masker, self._own_summary()
        if covers_statistics(self._config):
            if pool != pb.Pool():
                raise MalformedError("a census of noisy statistics")
        elif pool.step == pb.Pool.KEY:
            return addends.masked_census_key(masker, sum, pool)
        else:
            holdings = Holdings.of(summary, self._rows.pooling)
            if pool.step == pb.Pool.HOLDERS:
                return addends.masked_presence(masker, sum, pool, holdings.held())
            summary, left_out = holdings.shared(holders_by(pool.holders, masker.census_key(pool, sum)))
            self._warn_once_of(left_out)
        return addends.masked_summary(masker, sum, summary, self._told, terms.needs_mean_shares(self._config))

    def _warn_once_of(self, left_out: list[str]) -> None:
        """A sum may take several attempts."""
        if left_out != self._left_out:
            for warning in warnings_of(left_out):
                warn(warning)
        self._left_out = left_out

    def _figures(self, work: Work, instruction: Message[pb.Instruction]) -> told_figures.Figures:
        evaluate = instruction.message.evaluate
        evaluation, figures = work.figures(evaluate.round, instruction.tensors)
        if evaluate.again:
            return figures
        if evaluation.method != self.folder.scored_with:
            print(f"{'scores':<8} {evaluation.method}")
            self.folder.scored_with = evaluation.method
        metrics = evaluation.metrics
        if self._config.personal:
            order = pb.OwnModel(round=evaluate.round)
            metrics = metrics | OwnModel(work, order, instruction.message.state, instruction.tensors).metrics()
        self._show(work, evaluate.round, metrics, evaluation.network)
        return figures

    def _own_summary(self) -> Summary:
        assert self._summary is not None
        return summary_in(self._summary)

    def try_rows(self, known: Sequence[pb.Feature]) -> str:
        """For a dry run: what the site would find on being surveyed, were all sites laid out like it.

        `known` are the columns that the other sites have agreed on, if they have.
        """
        if self._validator:
            return f"{self._validator.rows:,} with a label"
        assert self._rows is not None
        told = summary_in(self._rows.summary(pb.Survey(layout=self._rows.layout)))
        columns = [{"name": each.name, "values": list(each.values)} for each in known]
        for finding in self._rows.findings(columns):
            warn(finding)
        train, validation, test = told.sizes
        sizes = f"{train:,} training, {validation:,} validation and {test:,} test rows"
        return f"{sizes}; labels {some(map(quoted, told.labels))}" if told.labels != [ALL_ROWS] else sizes

    def recall(self, agreement: pb.Agreement) -> None:
        """Get to work with no coordinator."""
        for step in ("study",) if agreement.study.HasField("validation") else ("study", "survey", "plan"):
            self.answer(Message(pb.Instruction(**{step: getattr(agreement, step)})))

    @property
    def has_begun(self) -> bool:
        """Whether the site is at work on a study or a validation."""
        return bool(self.work or self._validator)

    def conclude(self) -> None:
        if self._validator:
            self._validator.conclude()
            ending.finish(self.folder, self._screen)
        elif self.work:
            register(self.folder, self._state_dir)
            alone = partial(train_alone, self._config, self.work, self.folder) if self._compares else None
            ending.conclude(self.work, self.folder, alone, self._screen)

    def close(self) -> None:
        self.folder.close()

    def open(self, opening: Message[pb.Instruction]) -> pb.Answer:
        """Consent to a study, unless the site has done so already, and say how its rows are laid out."""
        study, bound = opening.message.study, self.folder.agreement
        if not (self._rows or self._validator) or study != self._draft.study:
            is_new = not (self._rows or self._validator)
            if bound and bound.study.id != study.id and self.folder.state == "finished" and is_new:
                raise NextStudyError
            self._insist(not bound or terms.extended(bound.study, study) == study)
            self._rows = self._summary = self.work = self._validator = self._account = None
            self._draft = pb.Agreement(format=agreed.format_for(study), kind=self.kind, study=study)
            (self._open_validation if study.HasField("validation") else self._open_study)(opening)
        if self._validator:
            return pb.Answer(layout=pb.Layout(), rows=self._validator.rows)
        assert self._rows is not None
        return pb.Answer(layout=self._rows.layout, rows=self._rows.count if covers_statistics(self._config) else 0)

    def _open_study(self, opening: Message[pb.Instruction]) -> None:
        study, own, bound = opening.message.study, self._own, self.folder.agreement
        earlier = self._earlier(opening)
        if earlier:
            own = own.replace(init=earlier.model or self.folder.start)
        config = consent.config_for(study, own, self.kind)
        config = load_class(TASKS, config.task, Task).for_study(config, has_begun=True)
        self._consent_to(config)
        if not bound:
            consent.check_data(config, own)
            consent.check_statistics(config, own)
        self._has_gap = bool(earlier and earlier.has_gap)
        if self._has_gap and config.keep_split:
            raise RefusalError(NO_EARLIER_ROWS)
        self._show_screen(disclosure(config, own, self.kind, self._insists.share_figures, opening.message.sites))
        spec = data_spec(config, self.folder.keep_apart() if covers_statistics(config) else "")
        if not bound:
            spec = spec.for_a_new_run()
        # The weights may be the coordinator's, but only what lies here knows the site's rows.
        seen = with_earlier_rows(replace(spec, dataset=own.dataset, init=self._own.init))
        spec = replace(seen, init=spec.init)
        if earlier:
            spec = replace(spec, earlier=[*seen.earlier, *earlier.rows], keeps_test_rows=True)
        self._rows = OwnRows(spec, self._site, own.drop_columns)
        if names := self._rows.pooling.show_layout():
            print(names, flush=True)

    def _open_validation(self, opening: Message[pb.Instruction]) -> None:
        study, own, folder = opening.message.study, self._own, self.folder
        agreed_to = consent.consent_to_validate(study, own, self.kind)
        config, earlier = agreed_to.config, self._earlier(opening)
        if not earlier:
            raise MalformedError("a validation without a model")
        self._consent_to(config)
        model = open_file(folder.start, agreed_to.model_settings, local_device(own.device))
        consent.check_label(config.label or label_column(model), own)
        shares_figures, sites = self._insists.share_figures, opening.message.sites
        self._show_screen(validation_disclosure(config, study.validation, model, shares_figures, sites))
        self._validator = Validator(
            folder.agreement or self._draft, agreed_to, model, earlier, folder, self.masker, self._account
        )

    def _earlier(self, opening: Message[pb.Instruction]) -> Earlier | None:
        """Keep the model that comes with the study, if one does, and find what the site has of its training."""
        if not opening.message.study.HasField("start"):
            return None
        own = self._own
        keep_received(opening, self.folder, allowed=(own.init, own.model))
        return earlier_at(self._site, opening.message.study.start, self.folder, self._state_dir, own.init, own.dataset)

    def _consent_to(self, config: Config) -> None:
        consent.check_masks(config, self._own, self._insists)
        if config.dp != "none":
            limit = self._insists.total_epsilon or self._own.epsilon or config.epsilon
            self._account = DataAccount(self._state_dir, self._own.dataset, self.folder.status["entry"], limit)
            if not self.folder.agreement:
                self._account.check(config.epsilon)
        self._config = config

    def _show_screen(self, screen: str) -> None:
        self._screen = screen
        print(screen, flush=True)

    def _survey(self, rows: OwnRows, survey: pb.Survey) -> pb.Summary:
        self._insist(not self.folder.agreement or self.folder.agreement.survey == survey)
        if not self._summary or survey != self._draft.survey:
            summary = rows.summary(survey)
            # A site that has told all its labels under an earlier release must tell the same again.
            if covers_statistics(self._config) and self.folder.digests.get("summary") != digest_of_counts(summary):
                summary = rows.without_rare_labels(summary)
            self._summary = self._as_before(summary)
            self._draft.survey.CopyFrom(survey)
            if self._account and covers_statistics(self._config):
                self._account.charge(self._config.statistics_epsilon, self._config.delta)
        return self._summary

    def _as_before(self, summary: pb.Summary) -> pb.Summary:
        told = digest_of_counts(summary)
        if covers_statistics(self._config) and not self.folder.agreement:
            if self.folder.digests.get("summary", told) != told:
                raise RefusalError(
                    "the site has spent --statistics-epsilon on other statistics than the study now asks for. Go back "
                    "to the settings and rows of then, or give join another --out, which spends an ε of its own."
                )
            self.folder.keep_digests(summary=told)
        self.folder.check_rows(summary=told)
        if self._told not in ("", told):
            raise RefusalError(
                "the study now asks for other statistics than the site has told, and the two together may give rows "
                "away. If the change was agreed on, run join again."
            )
        self._told = told
        return summary

    def _plan(self, rows: OwnRows, plan: pb.Plan) -> Work:
        folder, draft = self.folder, self._draft
        self._insist(not folder.agreement or folder.agreement.plan == plan)
        if self.work:
            return self.work
        self._check(plan, rows.pooling)
        draft.plan.CopyFrom(plan)
        self._agreed = agreed.digest_of(draft.study, draft.survey, plan)
        schema = agreed.schema_of(draft, data_spec(self._config))
        dataset = rows.dataset(schema)
        if self._has_gap:
            dataset = replace(dataset, may_flatter=True, warnings=(*dataset.warnings, MAY_FLATTER))
        differences = self._differences(plan, rows.pooling) if plan.HasField("pooled") else []
        folder.bind(draft, data=dataset.digest(), summary=self._told)
        self.work = Work(self._assemble(schema, dataset), dataset, self._site, folder, self._own.epsilon, self._account)
        folder.write_config(self.work.components.stored_settings())
        for warning in (*dataset.warnings, *differences, *_one_sided(self.work), *self.work.withheld()):
            warn(warning)
        sizes = f"{len(dataset.train):,} training, {len(dataset.validation or ()):,} validation"
        print(f"{'rows':<8} {sizes} and {len(dataset.test):,} test rows here, at one of {len(plan.sites):,} sites")
        if self._config.time_column:
            print(dataset.description)
        task = self.work.task
        print(f"{'task':<8} {shown(task.summary or type(task).__name__, 200)}\n{'out':<8} {folder.path}", flush=True)
        return self.work

    def _differences(self, plan: pb.Plan, pooling: Pooling) -> list[str]:
        own, total = self._own_summary(), summary_in(plan.pooled)
        if self._site not in plan.pooled_sites:
            return [NOT_POOLED, *against_the_others(self._site, own, total, pooling)]
        return against_the_others(self._site, own, without_own(total, own, len(plan.pooled_sites), pooling), pooling)

    def _assemble(self, schema: Schema, dataset: Dataset) -> Components:
        """Built on the schema, the task has the pooled positive share. `Work` then gives it the site's own rows."""
        config, plan, rows = terms.settings_of(self._draft, self._config), self._draft.plan, len(dataset.train)
        # Unless the plan tells their sizes, every client holds this site's rows as far as it knows.
        names, sizes = np.array(plan.sites), np.array(plan.sizes or [rows] * config.clients)
        sizes[names == self._site] = rows
        untold = np.zeros((len(sizes), len(dataset.classes)), np.int64)
        partition = SitePartition(np.arange(rows), np.zeros_like(sizes), sizes, names, told=untold)
        schema = replace(schema, classes=dataset.classes, multilabel=dataset.multilabel)
        return assemble_dealt(config, connect(config.device), schema.without_rows(), partition)

    def _check(self, plan: pb.Plan, pooling: Pooling) -> None:
        assert self._summary is not None
        told = {column.name for column in self._summary.columns}
        rows = agreed.counts_of(plan.classes).sum()
        is_told = all(each.name in told or pooling.is_feature(each.name) for each in plan.features)
        are_shares = len(plan.mean_shares) in (0, len(plan.classes)) and all(0 <= x <= 1 for x in plan.mean_shares)
        are_marks = not plan.labels or all(
            len(each.name) == len(plan.labels) and set(each.name) <= set(MARKS) for each in plan.classes
        )
        is_shape = (
            len(plan.shape) == len(self._summary.shape) and 0 < math.prod(plan.shape) <= agreed.MOST_VALUES_IN_A_ROW
        )
        are_sizes = len(plan.sizes) in (0, len(plan.sites)) and sum(plan.subgroups.values()) <= rows
        fits = is_told and are_shares and are_marks and is_shape and are_sizes
        if not (self._site in plan.sites and 0 < rows <= agreed.MOST_ROWS and fits):
            raise MalformedError("a plan that does not fit this site")

    def _insist(self, is_same: bool) -> None:
        if not is_same:
            raise RefusalError(
                "the site's folder belongs to a study with other settings or sites. Have the coordinator go on with "
                "that one, or give join another --out for the new one."
            )

    def _show(self, work: Work, round: int, metrics: dict[str, float], network: str = "") -> None:
        metrics = metrics | ({"epsilon": work.accountant.spent()} if work.accountant else {})
        rounds = self._config.rounds
        print(f"round {round:>{len(str(rounds))}}/{rounds}  {figures(metrics, network)}", flush=True)
        self.folder.evaluated(round, metrics)


def _own_figures(work: Work, instruction: Message[pb.Instruction]) -> told_figures.Figures:
    message = instruction.message
    return OwnModel(work, message.own_model, message.state, instruction.tensors).figures()


def _one_sided(work: Work) -> Iterator[str]:
    """Warn if the losses take all of the site's labels for one side, which may be a slip in how they are written."""
    held, sides = work.dataset.train.labels.unique().tolist(), work.task.told_apart()
    for side in ("positive", "negative"):
        if side in sides and set(held) <= set(sides[side]):
            labels = some(quoted(work.dataset.classes[label]) for label in held)
            yield f"all the training rows here ({labels}) count as {side}. If that is wrong, tell the coordinator."


def _kind_at_site(own: Config) -> str:
    kind = kind_of(own.dataset)
    if own.dataset in AT_SITES:
        raise InputError(f"--dataset {own.dataset} names no rows. Give this site's own file.")
    pooling_for(kind).check_site(own.dataset)
    return kind
