"""How a study scores a GAN. The sites' scores are averaged, so all of them must use one feature network."""

from fedminimax.errors import InputError
from fedminimax.metrics.image_scores import FeatureSpec


def network_for_all(spec: FeatureSpec) -> str:
    """Return the --feature-network of a new study."""
    if spec.feature_network == "classifier":
        raise InputError(
            "each site would train a classifier of its own, and their scores would not compare. Leave "
            "--feature-network out, or give inception or dinov2."
        )
    if spec.feature_network != "auto":
        return spec.feature_network
    return "inception" if spec.inception_weights else "random"


def check_weights(spec: FeatureSpec) -> None:
    """Refuse a site's own copy of Inception's weights unless it is the file that the other sites have."""
    if spec.inception_weights and spec.feature_network in ("auto", "inception"):
        from fedminimax.metrics import inception  # It imports torch-fidelity, which takes seconds.

        if not inception.is_published(spec.inception_weights):
            raise InputError(
                f"all sites score with the same network, and --inception-weights is not {inception.FILE}. Give a copy "
                "of that file, or leave the flag out."
            )
