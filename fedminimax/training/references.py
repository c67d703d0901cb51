"""The models that an engineer would try first, on the pooled rows of the same split and encoding."""

from collections.abc import Iterator, Sequence
from typing import Any

from fedminimax.data import Dataset
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.tasks.scoring import positive_classes

FILE, HEADER = "references.csv", ["model", "auc", "average_precision"]


def references(dataset: Dataset, positive: Sequence[str | int], seed: int) -> Iterator[list[Any]]:
    """A row for each of scikit-learn's two, with its default settings."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    is_positive, train, test = positive_classes(dataset, positive).cpu(), dataset.train, dataset.test
    models = {
        "logistic regression": LogisticRegression(max_iter=1000),
        "boosted trees": HistGradientBoostingClassifier(random_state=seed % 2**32),
    }
    for name, model in models.items():
        model.fit(train.values.cpu().numpy(), is_positive[train.labels.cpu()].numpy())
        scores = BinaryScores(
            model.decision_function(test.values.cpu().numpy()), is_positive[test.labels.cpu()].numpy()
        )
        yield [name, *map(scores.compute().get, HEADER[1:])]
