import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics

from fedminimax.metrics.binary import roc_curve

tied_or_not = st.integers(-2, 2).map(float) | st.floats(-1e6, 1e6)


@given(st.lists(st.tuples(tied_or_not, st.booleans()), min_size=2, max_size=60))
def test_agrees_with_scikit_learn_ties_included(samples):
    scores, positive = map(np.array, zip(*samples, strict=True))
    assume(0 < positive.sum() < len(positive))
    roc = roc_curve(torch.from_numpy(scores), torch.from_numpy(positive))
    assert roc.auc == pytest.approx(metrics.roc_auc_score(positive, scores), abs=1e-12)
    curve = metrics.roc_curve(positive, scores, drop_intermediate=False)[:2]
    np.testing.assert_allclose(np.stack([roc.false_positive_rate, roc.true_positive_rate]), curve)
