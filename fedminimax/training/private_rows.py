"""The rows of a private simulation. They answer a task as a site of a private study would."""

import numpy as np

from fedminimax.compute.game import Game
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.runs.storage.contents import TRAINING_RELEASES
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.runs.storage.private_part import released
from fedminimax.tasks.correction import Ask
from fedminimax.tasks.evaluator import LocalRows
from fedminimax.training.access import Answers, TrainingRelease, answers_in
from fedminimax.utils.digest import digest


class PrivateRows(LocalRows):
    def __init__(self, game: Game, private: RunFolder | None, privacy: PrivacySpec) -> None:
        """Only the first rank has the `private` folder, so it alone draws the noise."""
        super().__init__(game.task)
        self._game, self._private, self._privacy = game, private, privacy

    def training_rows(self, is_last: bool) -> Ask | None:
        if not (is_last and answers_in(self._task.config) is Answers.NOISY):
            return None
        z, buffers = self._game.read()
        model, release = digest(z, *buffers.values()), TrainingRelease(self._task.correction)
        exact, mechanism = release.before_noise(), self._privacy.for_correction()

        def with_noise() -> dict[str, list[float]]:
            assert self._private is not None
            sums = released(self._private, model, release.form, exact, mechanism, TRAINING_RELEASES)
            return {name: total.tolist() for name, total in sums.items()}

        noisy = self._task.communicator.json_from_leader(with_noise)
        return release.answers_from({name: np.array(total) for name, total in noisy.items()})
