import pytest

from tests.support import FOR_ANY_TASK, SHARED, final_metrics, needs_fashion, needs_shared, without_repeats


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", without_repeats(FOR_ANY_TASK))
def test_defaults_learn_auc_on_label_sorted_digits(algorithm):
    assert final_metrics(algorithm=algorithm)["auc"] >= 0.96


@pytest.mark.parametrize("loss", ["cross_entropy", "squared_error"])
def test_classification_learns_ten_classes(loss):
    assert final_metrics(task="classify", algorithm="SCAFFOLD", loss=loss, rounds=100)["accuracy"] > 0.9


@pytest.mark.slow
@needs_fashion
def test_codasca_reaches_its_target_in_the_papers_setting():
    assert final_metrics(algorithm="CODASCA", dataset="fashion-mnist")["auc"] >= 0.96


@pytest.mark.slow
@needs_shared
def test_lenet_learns_mnist():
    assert final_metrics(algorithm="CODASCA", dataset="mnist", data_dir=SHARED, rounds=100)["auc"] > 0.95
