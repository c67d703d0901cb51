"""The rows of a private simulation. They answer a task as a site of a private study would."""

import numpy as np

from fedminimax.compute.game import Game
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.runs.storage.contents import TRAINING_RELEASES
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.runs.storage.private_part import released
from fedminimax.statistics.sums import Sums
from fedminimax.tasks.evaluator import LocalRows, training_form
from fedminimax.utils.digest import digest


class PrivateRows(LocalRows):
    def __init__(self, game: Game, private: RunFolder | None, privacy: PrivacySpec) -> None:
        """Only the first rank has the `private` folder, so it alone draws the noise."""
        super().__init__(game.task)
        self._game, self._private, self._privacy = game, private, privacy

    def noisy_training_sums(self) -> Sums:
        z, buffers = self._game.read()
        model, form, exact = digest(z, *buffers.values()), training_form(self._task), self.bounded_training_sums()

        def with_noise() -> dict[str, list[float]]:
            assert self._private is not None
            sums = released(self._private, model, form, exact, self._privacy.for_correction(), TRAINING_RELEASES)
            return {name: total.tolist() for name, total in sums.items()}

        return {name: np.array(total) for name, total in self._task.communicator.json_from_leader(with_noise).items()}
