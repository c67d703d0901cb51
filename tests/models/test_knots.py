import numpy as np
import pytest
import torch

from fedminimax.models.tabular import Knots


@pytest.mark.parametrize("numbers", [[0, 1, 2, 3, 4], [0, 2, 3], [4, 1, 2]])
def test_each_number_is_embedded_wherever_it_stands_among_the_inputs(numbers):
    x = torch.rand(2, 7, 5, generator=torch.Generator().manual_seed(0)) * 6 - 3
    weights = Knots(numbers, 4)(x)[..., 5:].unflatten(-1, (len(numbers), 4))
    # Linear interpolation between the knots' own positions gives the number back.
    np.testing.assert_allclose(weights @ torch.linspace(-3, 3, 4), x[..., numbers], atol=1e-5)
