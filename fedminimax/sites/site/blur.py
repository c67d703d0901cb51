"""Secret factors on the rows' losses, for the masked gradients whose sum could be solved for each site's counts.

Some coordinates of a gradient are counts of rows, as the AUC loss's are of the positives. A sum over the sites hides
those only if every row has the same weight in it. Otherwise few sets of whole numbers give that sum, often only one.
Several steps mix their counts with other terms, so this concerns a single gradient: over all rows, or over one batch.
It also concerns every batch that is enriched with positives, whose weights would give their exact share.
"""

import numpy as np
import torch

from fedminimax.data.dataset import Indices
from fedminimax.federation.group import Blur
from fedminimax.federation.sampling import Weighting

# Factors in this range move a count by three tenths of its sampling error, and add a twelfth to a mean's variance.
LOWEST, HIGHEST = 0.5, 1.5


def blur_for(weighting: Weighting, sizes: Indices, site: int, batch_size: int, secret: np.random.Generator) -> Blur:
    """`sizes` are the training rows of all the study's sites, and `site` is this one's place among them."""
    factors = secret.uniform(LOWEST, HIGHEST, sizes[site])
    return Blur(
        torch.from_numpy(factors / factors.mean()).float(),
        over_all_rows=not weighting.follows(sizes),
        in_a_single_step=not weighting.follows(np.minimum(sizes, batch_size)),
    )
