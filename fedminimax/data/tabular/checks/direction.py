"""Sites whose label points the other way: what goes with a positive row elsewhere goes with a negative one there."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.data.labels import UNKNOWN
from fedminimax.data.tabular.checks.numbers import Sites
from fedminimax.utils.text import quoted

FEWEST_OF_A_SIDE = 5
# In standard errors, for a single site. More sites give chance more tries.
LEAST_Z = 3.0
# In deviations of the score, between a site's two sides. It is that of an AUC of 0.36.
LEAST_GAP = 0.5
VALUES_PER_PASS = 1 << 22


def reversed_sites(label: str, marks: Indices, inputs: Tensor, sites: Sites) -> Iterator[str]:
    """`marks` are 1, 0 or UNKNOWN. Each site's rows are scored by what the other sites' rows teach."""
    known, owners = marks != UNKNOWN, sites.of_rows
    rows, positives = np.maximum(sites.count(known), 1), sites.count(marks == 1)
    shares, smaller_side = positives / rows, np.minimum(positives, sites.count(marks == 0))
    if np.count_nonzero(smaller_side) < 2:
        return
    residuals = np.where(known, marks - shares[owners], 0)
    size = max(1, VALUES_PER_PASS // inputs.shape[1])
    passes = list(zip(inputs.split(size), torch.from_numpy(owners).split(size), strict=True))
    # How each input varies with the label, within each site.
    leanings = inputs.new_zeros(len(sites), inputs.shape[1])
    for (part, own), weights in zip(passes, torch.from_numpy(residuals).to(inputs).split(size), strict=True):
        leanings.index_add_(0, own, part * weights[:, None])
    # A large reversed site would otherwise cancel the others, and make them look reversed.
    leanings *= _orientations(leanings, smaller_side)[:, None]
    pooled = leanings.sum(0)
    scores = torch.cat([(part * (pooled - leanings[own])).sum(1) for part, own in passes]).double().numpy()

    scores = np.where(known, scores - (np.bincount(owners, scores * known) / rows)[owners], 0)
    deviations, variances = np.sqrt(np.bincount(owners, scores**2) / rows), shares * (1 - shares)
    with np.errstate(divide="ignore", invalid="ignore"):
        gaps = np.bincount(owners, scores * residuals) / (rows * variances * deviations)
        is_sure = gaps * np.sqrt(rows * variances) < -math.sqrt(LEAST_Z**2 + 2 * math.log(len(sites)))
    if (found := is_sure & (gaps < -LEAST_GAP) & (smaller_side >= FEWEST_OF_A_SIDE)).any():
        yield (
            f"the label {quoted(label)} seems reversed at {sites.listed(found)}: rows that would be positive elsewhere "
            "are negative there. Check how each site codes it, and write it alike."
        )


def _orientations(leanings: Tensor, evidence: Indices) -> Tensor:
    """1 for the sites that lean as most do along the principal axis, and −1 for the others."""
    balanced = leanings / torch.from_numpy(np.sqrt(np.maximum(evidence, 1))).to(leanings)[:, None]
    axis = balanced[balanced.norm(dim=1).argmax()]
    for _ in range(10):
        axis = torch.nn.functional.normalize(balanced.T @ (balanced @ axis), dim=0)
    signs = (balanced @ axis).sign()
    # A site's vote grows slowly with its rows, so that neither one large site nor a few tiny ones decide.
    return signs if signs.numpy() @ np.log1p(evidence) >= 0 else -signs
