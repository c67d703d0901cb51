"""`serve --validate`: a frozen model is judged on all the rows of the sites."""

import json
import secrets
from collections import defaultdict
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedminimax.config import Config
from fedminimax.config.model_files import model_of
from fedminimax.distributed.devices import CPU
from fedminimax.distributed.rank import Launch
from fedminimax.errors import InputError
from fedminimax.inference import evaluating
from fedminimax.inference.measures import Asked, measure_for
from fedminimax.inference.subgroups import slicings_named
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.runs.storage.folder import RunFolder, holds_a_run
from fedminimax.runs.storage.saved import SavedModel, open_model
from fedminimax.runs.storage.training_shares import training_shares
from fedminimax.sites import agreement as agreed
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator import journal
from fedminimax.sites.coordinator.client_manager import ClientManager, Rules
from fedminimax.sites.coordinator.client_proxy import AdjournedError, ClientProxy, Talk, instruction
from fedminimax.sites.coordinator.coordination import check_counts
from fedminimax.sites.coordinator.dispatcher import Dispatcher, Poll
from fedminimax.sites.coordinator.held_rows import CELLS
from fedminimax.sites.coordinator.listening import serving
from fedminimax.sites.coordinator.reception import Reception
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum
from fedminimax.sites.coordinator.sum_store import SumStore
from fedminimax.sites.coordinator.summary_sum import after_census
from fedminimax.sites.coordinator.validation_report import Heard, ReportSpec, evaluation_of
from fedminimax.sites.figures import Figures, figures_in
from fedminimax.sites.invitations import Address, Federation
from fedminimax.sites.masks import figures as masked
from fedminimax.sites.start import start_of
from fedminimax.sites.validation import slices, terms
from fedminimax.sites.validation.sheet import WHOLE, Sheet
from fedminimax.sites.wire import MalformedError, Message
from fedminimax.statistics.sums import Sums
from fedminimax.utils.meter import warn
from fedminimax.utils.text import some


class Request(NamedTuple):
    """The flags of `serve --validate` that are no settings of a run."""

    run: Path
    by: str
    specificity: float
    resamples: int


def validate(config: Config, request: Request, federation: Federation, address: Address, rules: Rules) -> None:
    terms.check(config)
    model = open_model(model_of(request.run) if holds_a_run(request.run) else request.run, CPU)
    model.check_sound()
    measure_for(model)
    lent = {name: model.settings[name] for name in terms.LENT if model.settings.get(name) and name not in config.given}
    if "secure_aggregation" not in config.given:
        lent["secure_aggregation"] = len(federation.sites) >= masks.FEWEST_SITES
    config = config.replace(**lent, out=config.out or "validation")
    check_counts(config.settled(clients_per_round=max(1, len(federation.sites))), len(federation.sites), rules.quorum)
    if Path(str(config.out)).resolve() == model.path.parent.resolve():
        raise InputError("--out is the folder of the model, which must stay as it is. Choose another --out.")
    manager = ClientManager(federation, rules)
    validation = Validation(config, request, model, manager)
    with closing(validation), serving(address, manager, validation.greet, validation.dispatcher, lambda: True):
        validation.run()
        manager.close(AdjournedError("the validation has finished, but this site missed its end"))


class Validation:
    def __init__(self, config: Config, request: Request, model: SavedModel, manager: ClientManager) -> None:
        self._config, self._request, self._model, self._manager = config, request, model, manager
        self.dispatcher, self._is_noisy = Dispatcher(manager), config.dp != "none"
        start, tensors = start_of(model.path)
        study = self._study(start)
        out = Path(str(config.out))
        earlier = None if config.overwrite else agreed.read_agreement(out)
        _check_same(earlier, study, out, config.overwrite)
        self._outputs = evaluating.checked_folder(out, [])
        self._folder = RunFolder(FolderSpec.of(config), Launch())
        if config.overwrite:
            self._folder.clear()
        study.id = secrets.token_hex(16)
        self._agreement = earlier or pb.Agreement(format=agreed.format_for(study), study=study)
        study = self._agreement.study
        self._reception, self._sums = Reception(manager, tensors), SecureSum(self.dispatcher)
        self._sums.agreement = agreed.digest_of(study, pb.Survey())
        self._sums.store = SumStore(self._folder.path, study.id)
        self._is_finished = self._folder.found.get("state") == "finished" and (out / evaluating.WHOLE).exists()
        # On disk before any site is bound by it.
        self._folder.adopt(journal.FILE)
        self._save()
        manager.folder = str(self._folder.path)
        manager.journal.keep_in(self._folder.path)

    def _study(self, start: pb.Start) -> pb.Study:
        config, names = self._config, (self._model.encoding or {}).get("names", ())
        study = terms.study_of(config, self._model.settings)
        study.start.CopyFrom(start)
        asked = study.validation
        for column, cuts in slicings_named(self._request.by, names, may_be_new=True):
            asked.by.extend(slices.ways_to_slice(column, cuts, self._model))
        if config.time_column:
            ((asked.time_column, _),) = slicings_named(config.time_column, names, may_be_new=True)
        # Whether a row was learnt from may depend on other rows, which ε does not allow for.
        asked.counts_learnt_rows = bool(start.lineage) and not self._is_noisy
        asked.training_shares = json.dumps(training_shares(self._model.path), sort_keys=True)
        return study

    def close(self) -> None:
        self._folder.close()

    def greet(self, proxy: ClientProxy) -> Talk[None]:
        reception, has_masks = self._reception, self._config.secure_aggregation
        reception.hear(proxy)
        rows = (yield from reception.open(proxy, self._agreement.study, has_masks)).rows
        if not 0 < rows <= agreed.MOST_ROWS:
            raise MalformedError("an impossible number of rows")
        if has_masks:
            reception.enlist(proxy, rows)
        proxy.all_rows = rows
        self._manager.changed.set()

    def run(self) -> None:
        folder, say = self._folder, self._manager.journal.say
        was_finished = self._is_finished
        if was_finished:
            say(f"{folder.path} has finished.")
        else:
            try:
                self._judge()
            except BaseException as error:
                with suppress(InputError):  # The disk may be full.
                    folder.write_status(error)
                raise
        evaluation = json.loads((folder.path / evaluating.WHOLE).read_bytes())
        for warning in evaluation["warnings"]:
            warn(warning)
        print(evaluating.describe(evaluation))
        print(f"The figures are in {folder.path}. For a reviewer's page: fedminimax card {folder.path}", flush=True)
        self._dismiss(list(evaluation["sites"]), waiting=was_finished)

    def _judge(self) -> None:
        agreement, asked = self._agreement, self._agreement.study.validation
        if self._is_noisy:
            self._manager.journal.say(
                terms.forecast(self._config, len(self._manager.invited()), len(slices.columns_of(asked)))
            )
        self._reception.announce()
        present = self._reception.gather(lambda proxy: proxy.all_rows, lambda _: {})
        rows = {name: proxy.all_rows for name, proxy in present.items()}
        if not agreement.HasField("validate"):
            named = self._named(sorted(rows)) if slices.offered(asked) else {}
            slicings, warnings = slices.chosen(asked, named, sum(rows.values()))
            agreement.validate.CopyFrom(pb.Validate(slicings=slicings))
            agreement.warnings.extend(warnings)
            self._save()
        sheet = Sheet(self._model, agreement.validate.slicings, self._is_noisy)
        hear = self._hear_masked if self._config.secure_aggregation else self._hear
        heard = hear(sheet, sorted(rows))
        request = self._request
        resampling = Asked(request.specificity, request.resamples, self._config.seed)
        evaluation = evaluation_of(
            self._model, ReportSpec.of(self._config), agreement, sheet, heard, resampling, self._manager.invited()
        )
        evaluating.write(evaluation, self._outputs)
        self._is_finished = True
        self._save()

    def _named(self, sites: list[str]) -> slices.Named:
        """Return the rows of each slice that the sites name."""
        if self._config.secure_aggregation:
            question = Question(masks.SUMMARY, 0, sites, {}, lambda _: {"pool": pb.Pool()}, kind="slices", cells=CELLS)
            total = self._sums.total(question if self._is_noisy else after_census(self._sums, question))
            counts = [(key, rows) for key, (rows, *_) in total.addend.entries.items()]
        else:
            poll = Poll(masks.SUMMARY, {site: instruction(pool=pb.Pool()) for site in sites}, _slices_in)
            counts = [each for own in self.dispatcher.gather(poll).answers.values() for each in own]
        named: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(int))
        for (place, name), rows in counts:
            named[int(place)][str(name)] += rows
        return named

    def _hear(self, sheet: Sheet, sites: list[str]) -> Heard:
        instructions = {site: instruction(validate=self._agreement.validate) for site in sites}
        poll = self.dispatcher.gather(Poll(masks.VALIDATION, instructions, partial(_figures_in, sheet)))
        if not poll.answers:
            raise InputError(f"no site has answered in the validation. {poll.why_too_few}")
        own = dict(sorted(poll.answers.items()))
        total = {name: sum((each.sums[name] for each in own.values()), blank) for name, blank in sheet.blank().items()}
        rows = {site: each.sizes["test"] for site, each in own.items()}
        return Heard(total, rows, {site: each.sums for site, each in own.items()}, sum(rows.values()))

    def _hear_masked(self, sheet: Sheet, sites: list[str]) -> Heard:
        body, blank = {"validate": self._agreement.validate}, sheet.blank()
        question = Question(masks.VALIDATION, 0, sites, {}, lambda _: body, masked.like(blank), "figures", CELLS)
        total = self._sums.total(question)
        figures = masked.figures_in(total.addend, blank)
        roster = {each.name: each.rows for each in self._manager.roster()}
        if not sheet.can_be(figures.sums, figures.sizes["test"]):
            raise InputError("the sites' figures add up to none that rows can have. Check their releases.")
        own: dict[str, Sums] = {}
        whole = {name: like for name, like in blank.items() if name.startswith(f"{WHOLE}/")}
        for site, answer in total.answers.items():
            with suppress(MalformedError):  # A site that does not share its figures sends none.
                sums = {**blank, **figures_in(answer.figures, whole, {}).sums}
                own |= {site: sums} if sheet.can_be(sums, answer.figures.rows.test, only=WHOLE) else {}
        return Heard(figures.sums, {site: roster.get(site) for site in total.answers}, own, figures.sizes["test"])

    def _dismiss(self, sites: list[str], waiting: bool) -> None:
        """Tell the sites that it is over. With `waiting`, also those that connect in --join-time."""
        manager, delivered = self._manager, self._agreement.delivered
        lacking = [name for name in sites if name not in delivered and name in manager.invited()]

        def offer(names: set[str]) -> Poll[bool]:
            return Poll(
                "the end of the validation", {name: instruction(finish=pb.Finish()) for name in names}, lambda *_: True
            )

        answered = set[str]()
        if waiting:
            answered |= {*self.dispatcher.gather(offer({*lacking}), len(lacking), manager.rules.join_time).answers}
        answered |= {*self.dispatcher.gather(offer(manager.proxies().keys() - answered), quorum=0).answers}
        delivered.update(dict.fromkeys(answered, 0))
        self._save()
        if left := [name for name in lacking if name not in answered]:
            manager.journal.say(
                f"{some(left)} missed the end, and waits. Serve again with the same flags.", warning=True
            )

    def _save(self) -> None:
        self._folder.write(agreed.FILE, agreed.as_json(self._agreement))
        self._folder.write_status("finished" if self._is_finished else "running", validates=str(self._model.path))


def _check_same(earlier: pb.Agreement | None, study: pb.Study, out: Path, overwrite: bool) -> None:
    """Refuse a folder that holds anything but this very validation."""
    if earlier and earlier.study.HasField("validation"):
        if _as_asked(earlier.study) != _as_asked(study):
            raise InputError(
                f"{out} holds a validation of another model, or with other flags. Repeat its command, choose another "
                "--out, or add --overwrite to replace it."
            )
    elif holds_a_run(out) and not overwrite:
        raise InputError(f"{out} holds a run. Choose another --out.")


def _as_asked(study: pb.Study) -> tuple[object, ...]:
    """Return what the command has said. All else follows from the model, and stays as the sites were first told."""
    return study.start.sha256, dict(study.settings), list(study.validation.by), study.validation.time_column


def _slices_in(_: ClientProxy, answer: Message[pb.Answer]) -> list[tuple[tuple[int | str, ...], int]]:
    try:
        told = [(json.loads(key), rows) for key, rows in answer.message.summary.subgroups.items()]
        return [((int(place), str(name)), rows) for (place, name), rows in told]
    except (ValueError, TypeError, RecursionError, OverflowError):
        raise MalformedError("slices without names") from None


def _figures_in(sheet: Sheet, proxy: ClientProxy, answer: Message[pb.Answer]) -> Figures:
    figures = figures_in(answer.message.figures, sheet.blank(), {"test": proxy.all_rows})
    if not sheet.can_be(figures.sums, proxy.all_rows):
        raise MalformedError("sums that do not hold its rows")
    return figures
