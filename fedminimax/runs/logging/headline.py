"""A model's final test figures, and the one by which it is compared with its baselines."""

import math
from collections.abc import Mapping
from typing import Any

from fedminimax.metrics.memorisation import FEWEST_HELD_OUT

Json = Mapping[str, Any]


def headline_of(metrics: Mapping[str, float], report: Json) -> dict[str, float]:
    """Return the figures on the test set, the task's main one first."""
    figures = {name: value for name, value in metrics.items() if not name.startswith("val_")}
    reported = report.get("test", {}) | report.get("test_images", {})
    for name in ("auc", "average_precision", "f1", "test_fid"):
        if name in reported:
            figures.setdefault(name, math.nan if reported[name] is None else reported[name])
    return figures


def compared_metric(headline: Mapping[str, float], report: Json) -> str:
    """Return the name of the figure in the headline that tells which of two models is better."""
    if "test_images" in report:  # The usual FID is against training images, which differ between the models.
        return "test_fid"
    if "likeness" in report:  # A site's own generator is nearest to that site's rows, however little it has learnt.
        return next((name for name in headline if name.startswith("utility")), next(iter(headline)))
    return "auc" if "test" in report and "groups" not in report else next(iter(headline))


def compared_title(headline: Mapping[str, float], report: Json) -> str:
    """Return that name, with how the figure was scored where it means nothing without that."""
    method = report.get("test_images", {}).get("scored_with")
    return compared_metric(headline, report) + (f" (by {method})" if method else "")


def why_no_comparison(report: Json) -> str:
    """Return a sentence if no baseline is worth training, since its figure could not be had."""
    images = report.get("test_images")
    if not images or "test_fid" in images:
        return ""
    return f"No baseline is trained: comparing generators takes {FEWEST_HELD_OUT} test images, not {images['rows']}."
