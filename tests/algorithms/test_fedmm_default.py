from fedminimax import Config


def test_fedmms_published_mu_is_that_of_its_authors_code():
    """In github.com/yshen22/FedMM at ff4f2d8, train.py passes lambda1=2, and never reads its own flag, which is 1."""
    assert Config(algorithm="FedMM", recipe="published").prox == 2
