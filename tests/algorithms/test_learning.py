"""Short runs that must learn. benchmarks/defaults.py plays every default run to its end."""

import pytest

from tests.support import FOR_ANY_TASK, SHARED, final_metrics, metrics_along_the_way, needs_fashion, needs_shared


def reaches(auc, every=10, **settings):
    return any(metrics["auc"] >= auc for metrics in metrics_along_the_way(every, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", FOR_ANY_TASK)
def test_defaults_learn_auc_on_label_sorted_digits(algorithm):
    assert reaches(0.96, algorithm=algorithm)


def test_the_default_run_keeps_what_it_has_learnt():
    assert final_metrics()["auc"] >= 0.96


@pytest.mark.parametrize("loss", ["cross_entropy", "squared_error"])
def test_classification_learns_ten_classes(loss):
    assert final_metrics(task="classify", algorithm="SCAFFOLD", loss=loss, rounds=100)["accuracy"] > 0.9


@pytest.mark.slow
@needs_fashion
def test_codasca_reaches_its_target_in_the_papers_setting():
    assert reaches(0.96, every=25, algorithm="CODASCA", dataset="fashion-mnist")


@pytest.mark.slow
@needs_shared
def test_lenet_learns_mnist():
    assert reaches(0.95, every=25, algorithm="CODASCA", dataset="mnist", data_dir=SHARED, rounds=100)
