"""Synthetic rows, judged by scikit-learn's boosted trees from their files alone."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split


def judged(made: pd.DataFrame, train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float]:
    """Return the AUC of trees that learn the label from the `made` rows, and of trees that tell them from `train`."""
    return utility(made, test), detection(made, train)


def utility(rows: pd.DataFrame, test: pd.DataFrame) -> float:
    both = _typed(pd.concat([rows, test], ignore_index=True)[test.columns])
    inputs, is_positive = both.iloc[:, :-1], both.iloc[:, -1] == test.iloc[:, -1].value_counts().idxmin()
    if is_positive[: len(rows)].nunique() < 2:
        return 0.5
    return _auc(inputs[: len(rows)], inputs[len(rows) :], is_positive[: len(rows)], is_positive[len(rows) :])


def detection(made: pd.DataFrame, real: pd.DataFrame) -> float:
    both = _typed(pd.concat([made, real], ignore_index=True))
    is_made = np.arange(len(both)) < len(made)
    return _auc(*train_test_split(both, is_made, test_size=0.3, random_state=0, stratify=is_made))


def _auc(inputs: pd.DataFrame, test_inputs: pd.DataFrame, labels: np.ndarray, test_labels: np.ndarray) -> float:
    trees = HistGradientBoostingClassifier(random_state=0).fit(inputs, labels)
    return float(roc_auc_score(test_labels, trees.decision_function(test_inputs)))


def _typed(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
