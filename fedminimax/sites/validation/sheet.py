"""The sums that a site tells in a validation: exact ones, or under --dp noisy ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fedminimax.data.dataset import Indices
from fedminimax.inference.drift import profile_of
from fedminimax.inference.measures import measure_for
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.statistic import LocalValues, Scored, Statistics, Values
from fedminimax.statistics.sums import VARIANCE, ExactSums, NoisySums, Sums

# The blocks for all the rows. That of a slicing is named by its place.
WHOLE, PROFILE = "whole", "profile"
ROWS = "rows"
# The releases of a private validation share their precision in these proportions. Each column takes the last two.
FOR_WHOLE, FOR_PROFILE, FOR_NAMES, FOR_SLICES = 6, 1, 1, 3


class Block(NamedTuple):
    """Parts that share no row, so that the noise of one release covers them all."""

    statistics: Statistics
    parts: Sequence[str]
    proportion: int


def part_of(whole: Mechanism, proportion: int, columns: int) -> Mechanism:
    """Return the mechanism for one release of a validation that slices its rows by so many columns."""
    return whole.part(proportion / (FOR_WHOLE + FOR_PROFILE + columns * (FOR_NAMES + FOR_SLICES)))


class Sheet:
    def __init__(self, model: SavedModel, slicings: Sequence[pb.Slicing], is_noisy: bool) -> None:
        self.measure, self.profile, self._is_noisy = measure_for(model), profile_of(model), is_noisy
        statistics = {**self.measure.statistics, ROWS: Mean(lambda scores, _: torch.ones(len(scores)))}
        self._blocks = {WHOLE: Block(statistics, [WHOLE], FOR_WHOLE)}
        for place, slicing in enumerate(slicings):
            self._blocks[str(place)] = Block(statistics, list(map(str, range(len(slicing.names)))), FOR_SLICES)
        if self.profile:
            self._blocks[PROFILE] = Block({PROFILE: self.profile}, [WHOLE], FOR_PROFILE)

    def blank(self) -> Sums:
        return _joined({name: self._form(name).blank() for name in self._blocks})

    def exact(self, rows: Scored, slices: Sequence[Sequence[Indices]], fewest_rows: int) -> Sums:
        """`slices` has the rows of each slice of each slicing. One with too few counts as empty."""
        sums = {}
        for name, block in self._blocks.items():
            form, parts = ExactSums(block.statistics, block.parts), self._local(name, rows, slices)
            kept = {
                part: form.without_few_rows(values, fewest_rows)
                for part, (count, values) in parts.items()
                if count >= fewest_rows
            }
            sums[name] = form.of_parts(kept)
        return _joined(sums)

    def noisy(self, rows: Scored, slices: Sequence[Sequence[Indices]], whole: Mechanism, columns: int) -> Sums:
        sums = {}
        for name, block in self._blocks.items():
            form, mechanism = NoisySums(block.statistics, block.parts), part_of(whole, block.proportion, columns)
            parts = self._local(name, rows, slices)
            exact = {**form.blank(), **{part: form.bounded(values) for part, (count, values) in parts.items() if count}}
            sums[name] = {part: mechanism.noisy(f"{name} {part}", exact[part]) for part in block.parts}
            sums[name][VARIANCE] = np.array([mechanism.deviation**2])
        return _joined(sums)

    def can_be(self, sums: Sums, rows: int, only: str = "") -> bool:
        """Whether so many rows can have these sums, or those of `only` one block."""
        for name in [only] if only else self._blocks:
            block = self._blocks[name]
            own, sizes = _of_block(name, sums), dict.fromkeys(block.parts, rows)
            if ROWS in block.statistics and not self._is_noisy:
                counts = {part: own[f"{part}/{ROWS}"][0] for part in block.parts}
                if not (min(counts.values(), default=0) >= 0 and sum(counts.values()) <= rows):
                    return False
                sizes = {part: round(count) for part, count in counts.items()}
            if not self._form(name).can_be(own, sizes):
                return False
        return True

    def values(self, sums: Sums, block: str | int, part: str | int = WHOLE) -> Values:
        return self._form(str(block)).values(_of_block(str(block), sums), str(part))

    def _form(self, name: str) -> ExactSums | NoisySums:
        block = self._blocks[name]
        return (NoisySums if self._is_noisy else ExactSums)(block.statistics, block.parts)

    def _local(self, name: str, rows: Scored, slices: Sequence[Sequence[Indices]]) -> dict[str, tuple[int, Values]]:
        block = self._blocks[name]
        whole = LocalValues(block.statistics, lambda: rows)
        if name in (WHOLE, PROFILE):
            return {WHOLE: (len(rows.outputs), whole)}
        return {part: (len(own), whole.select(own)) for part, own in zip(block.parts, slices[int(name)], strict=True)}


def _joined(blocks: Mapping[str, Sums]) -> Sums:
    return {f"{block}/{name}": total for block, sums in blocks.items() for name, total in sums.items()}


def _of_block(block: str, sums: Sums) -> Sums:
    return {name.removeprefix(f"{block}/"): total for name, total in sums.items() if name.startswith(f"{block}/")}
