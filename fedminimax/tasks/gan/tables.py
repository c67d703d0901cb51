"""A generator of a table's rows. Each cell is one of its column's codes, and the label is a column like any other.

A chain descends the rows' negative log-likelihood. Any other model is a GAN. Its generator gives logits, from which a
code is drawn for each cell by the straight-through Gumbel-softmax, and its discriminator sees the features of real and
of drawn codes alike.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedminimax.config.catalog import CHAIN
from fedminimax.data import Samples
from fedminimax.data.dataset import NO_CODE
from fedminimax.data.labels import UNKNOWN
from fedminimax.data.tabular.codes.writing import names_of_codes
from fedminimax.data.tabular.table import find_column
from fedminimax.errors import InputError
from fedminimax.models.building import ModelSpec
from fedminimax.models.chain import TableChain
from fedminimax.models.codebook import Codebook
from fedminimax.models.row_sampler import ROWS_PER_PASS, RowSampler
from fedminimax.statistics.cells import Indices
from fedminimax.statistics.statistic import Floats
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.gan.adversarial import AdversarialGame
from fedminimax.tasks.gan.counted import CountedMedium
from fedminimax.tasks.gan.likeness import COARSE, FINE, Axis, Binned
from fedminimax.tasks.gan.utility import MOST_CLASSES, Utility
from fedminimax.tasks.task import Losses, Point, Task
from fedminimax.utils.text import quoted, some

# A row is a near copy if no more than this share of its cells have another code.
NEAR = 0.1
TEMPERATURE = 0.5
# Beside the mean over all columns, the label's loss has this weight. That moves no optimum, and teaches it sooner.
LABEL_WEIGHT = 0.4
OTHERS = "(others)"
# A bin is named by both its ends if they have no more characters than this.
SHORT_ENDS = 14

Column = Mapping[str, Any]


class TableMedium(CountedMedium):
    norm = 0

    def __init__(self, task: Task) -> None:
        config, encoding = task.config, task.dataset.encoding
        assert encoding is not None
        if config.conditional:
            raise InputError(
                "a table's generator makes the label too. Leave --conditional out, and give sample --hold."
            )
        self.codebook = book = Codebook(encoding, task.device)
        super().__init__(task, len(book.columns))
        self.sampler = RowSampler.built(ModelSpec.of(config), book)
        self.model, self.has_likelihood = self.sampler.model, config.model == CHAIN
        self.game = AdversarialGame.of(config, classes=0)
        self.radius = NEAR * len(book.columns)
        self._bins = [[_bins_of(column, count) for column in book.columns] for count in (FINE, COARSE)]
        self.utility = self._utility()
        self._label_weight = LABEL_WEIGHT * (self.utility is not None)
        how = "column by column" if self.has_likelihood else f"{config.loss.replace('_', '-')} loss"
        task.summary = f"{len(book.columns):,} columns, {how}"
        if self.utility:
            task.summary += f"; judged by how well its rows teach {quoted(encoding['label'])}"
        if constant := [quoted(column["name"]) for column in book.columns if len(column["shares"]) == 1]:
            task.summary += f"; every row will have the same {some(constant)}"

    def losses(self, point: Point, batch: Batch) -> Losses:
        book, features = self.codebook, self.codebook.features(batch.inputs).to(batch.inputs.dtype)
        if self.has_likelihood:
            outputs = self._for_all_columns(point.run("generator", features))
            sharpness = point["sharpness"][:, None] if book.estimates_levels else torch.zeros(len(book.columns))
            losses = self._losses(outputs, point["offsets"][:, None], sharpness, batch.inputs)
            errors = book.level_errors(outputs, features, batch.inputs) / len(book.columns)
            return Losses(losses.mean(-1) + self._label_weight * losses[..., -1] + errors)
        outputs = self.game.generated(point, batch).split(book.widths, -1)
        gumbels = -(-batch.uniform("codes", sum(book.sizes)).clamp(min=1e-10).log()).log()
        fakes = []
        for step, noise in enumerate(gumbels.split(book.sizes, -1)):
            soft = ((book.logits(step, outputs[step]) + noise) / TEMPERATURE).softmax(-1)
            hard = torch.zeros_like(soft).scatter_(-1, soft.argmax(-1, keepdim=True), 1)
            fakes.append(book.mixed(step, hard + soft - soft.detach()))
        return self.game.losses(point, batch, features, torch.cat(fakes, -1))

    def _for_all_columns(self, outputs: Tensor) -> Tensor:
        return functional.pad(outputs, (self.codebook.widths[0], 0))

    def _losses(self, outputs: Tensor, offsets: Tensor, sharpness: Tensor, codes: Tensor) -> Tensor:
        """Return each cell's negative log-likelihood, in the chain's order. That of a cell without a code is 0."""
        book, cells, losses = self.codebook, codes.long().unbind(-1), []
        by_column = zip(outputs.split(book.widths, -1), book.offsets(offsets), sharpness.split(1, -1), strict=True)
        for step, own in enumerate(by_column):
            logits, targets = book.chain_logits(step, *own).flatten(0, -2), cells[book.order[step]].flatten()
            losses.append(functional.cross_entropy(logits, targets, ignore_index=NO_CODE, reduction="none"))
        return torch.stack(losses, -1).view(codes.shape)

    @torch.no_grad()
    def held_out_losses(self, rows: Tensor) -> Tensor:
        chain, losses = self.model, []
        if not isinstance(chain, TableChain):
            return super().held_out_losses(rows)
        for codes in rows.to(self.task.device).split(ROWS_PER_PASS):
            outputs = self._for_all_columns(chain.generator(self.codebook.features(codes)))
            losses.append(self._losses(outputs, chain.offsets, chain.sharpness, codes).mean(1))
        return torch.cat(losses).cpu()

    def for_copies(self, rows: Tensor) -> Tensor:
        """Where time splits the rows, no held-out row has a training row's time, so that would show no chance."""
        typed, names = self.task.config.time_column, [column["name"] for column in self.codebook.columns]
        time = typed and find_column(typed, (self.task.dataset.encoding or {})["names"], "--time-column")
        return rows[:, [name != time for name in names]]

    def draw(self, count: int, seed: int) -> tuple[Tensor, Indices]:
        codes = self.sampler.codes(count, seed)
        return codes, self._labels(codes)

    def read(self, samples: Samples) -> tuple[Tensor, Indices]:
        codes = samples.values.long().cpu()
        return codes, self._labels(codes)

    def binned(self, rows: Tensor) -> Binned:
        return Binned(*(np.stack(list(map(np.take, each, rows.T.numpy())), 1) for each in self._bins))

    def axes(self) -> list[Axis]:
        return [
            Axis(column["name"], _names_of_bins(column, fine), _names_of_bins(column, coarse))
            for column, fine, coarse in zip(self.codebook.columns, *self._bins, strict=True)
        ]

    def for_trees(self, rows: Tensor) -> Floats:
        columns, codes = self.codebook.columns, rows.numpy()
        gaps = [len(each["lows"]) if "lows" in each else NO_CODE for each in columns]
        cells = np.where((codes == NO_CODE) | (codes == gaps), np.nan, codes)
        return np.delete(cells, self.codebook.order[-1], axis=1)

    def facts(self) -> dict[str, Any]:
        return {"generates": "table"}

    def _labels(self, codes: Tensor) -> Indices:
        column, labels = self.codebook.columns[self.codebook.order[-1]], codes[:, self.codebook.order[-1]].numpy()
        return np.where(
            (labels != NO_CODE) & (labels < len(column["shares"]) - column["flag_missing"]), labels, UNKNOWN
        )

    def _utility(self) -> Utility | None:
        book = self.codebook
        if book.label is None or len(book.columns) < 2:
            return None
        label = book.columns[book.label]
        shares = np.array(label["shares"][: len(label["shares"]) - label["flag_missing"]])
        categories = tuple(each["kind"] == "category" for each in book.columns if each is not label)
        if len(shares) < 2:
            return None
        if len(shares) == 2:
            return Utility("auc", categories=categories)
        if label["kind"] == "category" or (len(shares) <= MOST_CLASSES and label["lows"] == label["highs"]):
            return Utility("accuracy", categories=categories)
        return Utility("r2", tuple((shares.cumsum() - shares / 2) / shares.sum()), categories)


def _bins_of(column: Column, most: int) -> Indices:
    """Return the bin of each code, and last that of a cell without a code.

    Numbers are binned in their order, in about equal shares. The commonest categories have a bin each.
    """
    shares = np.array(column["shares"])
    values = len(shares) - column["flag_missing"]
    if column["kind"] == "category":
        bins = np.argsort(np.argsort(-shares, kind="stable")).clip(max=most - 1)
        return np.append(bins, min(len(shares), most - 1))
    room = most - column["flag_missing"]
    bins = np.arange(values)
    if values > room:
        spans = shares[:values].clip(max=1 / room)
        bins = np.unique((room * (spans.cumsum() - spans / 2) / spans.sum()).astype(np.int64), return_inverse=True)[1]
    gap = min(bins.max(initial=-1) + 1, most - 1)
    return np.append(bins, [gap] * (1 + column["flag_missing"]))


def _names_of_bins(column: Column, bins: Indices) -> Sequence[str]:
    ends, names = names_of_codes(dict(column)), []
    for number in range(bins[:-1].max() + 1):
        own = np.flatnonzero(bins[:-1] == number)
        first, last = own[0], own[-1]
        if "lows" in column and last < len(column["lows"]):  # A range may reach past the single values beside it.
            first, last = min(own, key=column["lows"].__getitem__), max(own, key=column["highs"].__getitem__)
        low, high = ends[first][0], ends[last][1]
        if low == high or column["kind"] == "category":
            names.append(low if low == high else OTHERS)
        else:
            names.append(f"{low} to {high}" if len(low + high) <= SHORT_ENDS else f"from {low}")
    return names
