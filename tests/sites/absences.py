"""Changes to a study's coordinator, by which a site is away in just the rounds that a test names."""

from dataclasses import replace

from fedminimax.sites.coordinator.held_rows import RowsAtSites
from fedminimax.sites.coordinator.secure_sum import SecureSum
from fedminimax.training.trainer import Trainer


def leaving_out(site, rounds):
    """No masked sum of these rounds has the site."""
    total = SecureSum.total

    def without(self, question):
        if question.round in rounds and question.kind in ("figures", "own", "training sums"):
            question = replace(question, sites=[name for name in question.sites if name != site])
        return total(self, question)

    SecureSum.total = without


def scoring(scores):
    """The validation AUC of each round is the given one, whatever was learnt."""
    evaluate = RowsAtSites.evaluate_all

    def scored(self):
        evaluation = evaluate(self)
        return replace(evaluation, metrics=evaluation.metrics | {"val_auc": scores[self._server.round]})

    RowsAtSites.evaluate_all = scored
    Trainer._merit = lambda self, evaluation, personal: evaluation.metrics["val_auc"]
