"""A site's part in a validation: it scores all its rows with a frozen model, and tells sums."""

import json
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from fedminimax.config.model_files import LAST
from fedminimax.config.settings import NEW_ROW_SETTINGS
from fedminimax.data.dataset import Indices
from fedminimax.data.specs import ColumnSpec
from fedminimax.errors import InputError
from fedminimax.inference import evaluating
from fedminimax.inference.evaluating import PERIOD
from fedminimax.inference.evaluation_report import IN_DOUBT, LEARNT, NOT_LEARNT, TRAINING
from fedminimax.inference.labelled import LabelledRows, Question
from fedminimax.inference.slicing import Names, Slicer
from fedminimax.inference.subgroups import MOST_SUBGROUPS
from fedminimax.runs.storage.row_record import History
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.sites import agreement as agreed
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.figures import Figures, as_message
from fedminimax.sites.masks.census import holders_by
from fedminimax.sites.masks.figures import addend_of
from fedminimax.sites.masks.ring import Addend
from fedminimax.sites.site import addends
from fedminimax.sites.site.consent import Consent, RefusalError
from fedminimax.sites.site.data_account import DataAccount
from fedminimax.sites.site.earlier import Earlier
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.site.masker import Masker
from fedminimax.sites.validation import slices, terms
from fedminimax.sites.validation.sheet import FOR_NAMES, WHOLE, Sheet, part_of
from fedminimax.sites.wire import MalformedError, Message
from fedminimax.utils.digest import digest
from fedminimax.utils.meter import warn
from fedminimax.utils.text import quoted

# As in `evaluate`.
SPECIFICITY, RESAMPLES = 0.9, 2000


class Validator:
    def __init__(
        self,
        agreement: pb.Agreement,
        consent: Consent,
        model: SavedModel,
        earlier: Earlier,
        folder: SiteFolder,
        masker: Masker,
        account: DataAccount | None,
    ) -> None:
        """Read and score the site's rows. A private validation has an `account`."""
        self._agreement, self._asked, self._model = agreement, agreement.study.validation, model
        self._config, self._own, self._model_settings = consent
        self._earlier, self._folder, self._masker, self._account = earlier, folder, masker, account
        self._noise = terms.mechanism_of(self._config, folder.keep_apart()) if account else None
        self._rows = LabelledRows(self._model, Path(self._own.dataset), self._question())
        self._slicer = Slicer(self._rows, self._asked.time_column)
        self._is_labelled = self._rows.predictions.labelled
        self.rows = int(self._is_labelled.sum())
        if self.rows < self._config.fewest_rows:
            raise InputError(f"the site has {self.rows} labelled rows, and needs {self._config.fewest_rows}. Add rows.")
        for slicing in slices.offered(self._asked):
            self._names_under(slicing)  # What cannot be read is found before anything leaves.
        for warning in dict.fromkeys([*self._rows.warnings, *self._rows.reversals(), *self._left_out()]):
            warn(warning)

    def answer(self, instruction: Message[pb.Instruction]) -> Message[pb.Answer]:
        message, has_masks = instruction.message, self._config.secure_aggregation
        if has_masks and message.roster:
            self._masker.meet(message.roster, self.rows)
        if has_masks and instruction.kind in ("pool", "validate"):
            self._masker.check(instruction, agreed.digest_of(self._agreement.study, pb.Survey()))
        match instruction.kind:
            case "pool":
                return self._slices(message.pool, message.sum)
            case "validate":
                return self._figures(message.validate, message.sum)
            case "unmask" if has_masks:
                return Message(pb.Answer(seeds=self._masker.unmask(message.unmask)))
            case "finish":
                self._folder.bind(self._agreement, data=self._digest)
                self._folder.note("running", concluding=True)
                return Message(pb.Answer(goodbye=pb.Goodbye()))
        raise MalformedError(f"{instruction.kind} out of turn")

    def conclude(self) -> None:
        """Keep the model, and the site's own figures. None of this leaves."""
        folder = self._folder
        # The site's own copy also remembers how its file is written.
        folder.write(LAST, (self._earlier.model or folder.start).read_bytes())
        folder.write_config(self._model_settings)
        self._rows.model = replace(self._model, path=folder.path / LAST)
        evaluation = evaluating.evaluation_of(self._rows, self._own_slices())
        print(f"This site's own figures:\n{evaluating.describe(evaluation)}")
        written = evaluating.write(evaluation, evaluating.checked_folder(folder.private.path, []))
        folder.findings = self._rows.reversals()
        print(f"Wrote {', '.join(written)} to {folder.private.path}", flush=True)

    def _question(self) -> Question:
        config, own = self._config, self._own
        flags = {name: getattr(own, name) for name in NEW_ROW_SETTINGS if name in own.given}
        if config.missing or own.missing:
            flags["missing"] = (*config.missing, *own.missing)
        positive = config.positive if "positive" in config.given else ()
        time_format = own.time_format if "time_format" in own.given else config.time_format
        columns = ColumnSpec.of(config, positive=positive, time_column="", group_column="", time_format=time_format)
        asked = {"by": "", "rows": "all", "specificity": SPECIFICITY, "resamples": RESAMPLES, "against": None}
        history = History(self._earlier.rows, [])
        return Question.of(config, **asked, columns=columns, flags=flags, hidden=own.drop_columns, history=history)

    def _left_out(self) -> list[str]:
        names = [*(each.column for each in self._asked.by), *filter(None, [self._asked.time_column])]
        lacking = [name for name in names if not self._slicer.column(name)]
        found = [f"the rows have no column {quoted(name)} to be sliced by." for name in lacking]
        if self._own.test_data:
            found.append("--test-data is ignored: a validation scores the rows of --dataset.")
        return found

    @cached_property
    def _is_learnt(self) -> np.ndarray:
        return self._rows.learnt()[self._is_labelled]

    def _names_under(self, slicing: pb.Slicing) -> Names:
        """Return the slice of each labelled row."""
        if slicing.column == PERIOD:
            return self._slicer.by_period(slicing.unit)
        if slicing.column == TRAINING:
            others = IN_DOUBT if self._earlier.has_gap else NOT_LEARNT
            return np.where(self._is_learnt, LEARNT, others)
        return self._slicer.by_column(slicing.column, list(slicing.cuts))

    def _members(self, slicing: pb.Slicing) -> list[Indices]:
        names = self._names_under(slicing)
        return [np.flatnonzero(names == name) for name in slicing.names]

    def _own_slices(self) -> evaluating.Parts:
        """Return the slices of the study, and those by training even where the study has none."""
        slicings = [each for each in self._agreement.validate.slicings if each.column != TRAINING]
        if self._is_learnt.any():
            names = self._names_under(pb.Slicing(column=TRAINING))
            slicings.append(pb.Slicing(column=TRAINING, names=sorted(set(names))))
        places, parts = np.flatnonzero(self._is_labelled), {}
        for slicing in slicings:
            for name, members in zip(slicing.names, self._members(slicing), strict=True):
                parts[slicing.column, name] = np.isin(np.arange(len(self._is_labelled)), places[members])
        return parts

    def _named(self) -> dict[tuple[int, str], int]:
        """Return the rows of each slice that may be named, by its slicing's place and its name."""
        offered, found = slices.offered(self._asked), dict[tuple[int, str], int]()
        for place, slicing in enumerate(offered):
            counts = Counter(name for name in self._names_under(slicing).tolist() if name)
            if self._noise:
                alike = sum(each.column == slicing.column for each in offered)
                mechanism = part_of(self._noise, FOR_NAMES, len(slices.columns_of(self._asked))).part(1 / alike)
                counts = Counter({name: round(rows) for name, rows in mechanism.common(str(place), counts, 1).items()})
            common = counts.most_common(MOST_SUBGROUPS + 1)
            found |= {(place, name): rows for name, rows in common if self._noise or rows >= self._config.fewest_rows}
        return found

    def _slices(self, pool: pb.Pool, sum: pb.Sum) -> Message[pb.Answer]:
        """Name the slices. Under masks, a census leaves out those of this site alone, unless noise does that work."""
        self._bind()
        named, masker = self._named(), self._masker
        if not self._config.secure_aggregation:
            return Message(pb.Answer(summary=pb.Summary(subgroups={json.dumps(key): n for key, n in named.items()})))
        if pool.step == pb.Pool.KEY:
            return addends.masked_census_key(masker, sum, pool)
        if pool.step == pb.Pool.HOLDERS:
            return addends.masked_presence(masker, sum, pool, named)
        if not self._noise:
            holders = holders_by(pool.holders, masker.census_key(pool, sum))
            named = {key: rows for key, rows in named.items() if holders(key)}
        addend = Addend(entries={key: (rows,) for key, rows in named.items()})
        return masker.masked(pb.Answer(summary=pb.Summary()), addend, 1, sum)

    def _figures(self, request: pb.Validate, sum: pb.Sum) -> Message[pb.Answer]:
        if not slices.is_allowed(self._asked, request.slicings):
            raise MalformedError("a request for other slices than the validation has")
        if self._agreement.HasField("validate") and self._agreement.validate != request:
            raise RefusalError(
                "the site has told its figures for other slices, and the two together may give rows away."
            )
        self._agreement.validate.CopyFrom(request)
        self._bind()
        sheet = Sheet(self._model, request.slicings, bool(self._noise))
        members = list(map(self._members, request.slicings))
        inputs = self._rows.inputs.values[torch.from_numpy(self._is_labelled)]
        rows = sheet.measure.scored(self._rows.predictions.of(self._is_labelled), inputs)
        if self._noise:
            sums = sheet.noisy(rows, members, self._noise, len(slices.columns_of(self._asked)))
        else:
            sums = sheet.exact(rows, members, self._config.fewest_rows)
        figures = Figures({"test": self.rows, "validation": 0}, sums)
        if not self._config.secure_aggregation:
            return Message(pb.Answer(figures=as_message(figures)))
        whole = {name: total for name, total in sums.items() if name.startswith(f"{WHOLE}/")}
        clear = as_message(replace(figures, sums=whole)) if self._masker.may_share_figures(sum) else pb.Figures()
        return self._masker.masked(pb.Answer(figures=clear), addend_of(figures, ()), 1, sum)

    @cached_property
    def _digest(self) -> str:
        """Of all that the site's answers depend on."""
        rows = self._rows
        asked = ["\0".join(self._names_under(each)) for each in slices.offered(self._asked)]
        return digest(rows.inputs.values, torch.from_numpy(rows.predictions.truth), *asked)

    def _bind(self) -> None:
        """Before anything of the rows leaves."""
        if self._account:
            self._account.charge(self._config.epsilon, self._config.delta)
        self._folder.bind(self._agreement, data=self._digest)
