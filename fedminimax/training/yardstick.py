"""Which of a run's evaluations compare with its latest. Scores by different feature networks do not."""

from dataclasses import dataclass, replace

from fedminimax.tasks.task import Evaluation


@dataclass
class Yardstick:
    # How the latest evaluation was scored, and the first round that its network scored.
    method: str = ""
    since: int = 0

    def note(self, round: int, evaluation: Evaluation) -> bool:
        """Return whether the network has changed, as it may with another release or on another machine."""
        has_changed = not evaluation.compares_with(self.method)
        if has_changed:
            self.since = round
        self.method = evaluation.method or self.method
        return has_changed

    def qualified(self, evaluation: Evaluation) -> Evaluation:
        """Return the evaluation with a method that is true of the whole run."""
        if not (self.since and evaluation.method):
            return evaluation
        return replace(evaluation, method=f"{evaluation.method} (before round {self.since}, another network)")
