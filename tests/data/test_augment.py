import numpy as np
import torch
from torch.nn.functional import pad

from fedminimax.data.images.augment import crop_and_flip
from tests.support import build, play


def test_every_crop_of_the_padded_image_and_its_mirror_occurs_and_nothing_else():
    image = torch.arange(2 * 8 * 16.0).view(2, 8, 16)
    padded = pad(image, (2, 2, 1, 1), mode="replicate")
    crops = [padded[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    expected = {tuple(crop.flatten().tolist()) for crop in crops + [crop.flip(-1) for crop in crops]}
    results = crop_and_flip(image.expand(2, 300, -1, -1, -1), [np.random.default_rng(seed) for seed in (0, 1)])
    assert set(map(tuple, results.flatten(0, 1).flatten(1).tolist())) == expected


def test_the_flag_reaches_training():
    assert not torch.equal(*(play(build(rounds=1, augment=augment)).z for augment in (False, True)))
