import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch_fidelity.metric_prc import prc_features_to_metric

from fedminimax import Config
from fedminimax.distributed.communicator import Communicator
from fedminimax.metrics import manifolds
from fedminimax.metrics.image_scores import ImageFeatures, Images, Scorer


class Threads(Communicator):
    """Ranks that are threads of one process."""

    def __init__(self, rank, board, barrier):
        self.rank, self.world_size, self.device = rank, len(board), torch.device("cpu")
        self._board, self._barrier = board, barrier

    def _gather(self, tensor):
        self._board[self.rank] = tensor
        self._barrier.wait()
        gathered = list(self._board)
        self._barrier.wait()
        return gathered

    def sum(self, tensor):
        return sum(self._gather(tensor))

    def concatenate(self, rows):
        return torch.cat(self._gather(rows))

    def exchange(self, outgoing, incoming):
        raise NotImplementedError


class Identity:
    """A feature network whose features are its inputs."""

    name = digest = "identity"
    classes = ()

    def __call__(self, images):
        return ImageFeatures(images.at(slice(None)), images.at(slice(None)).clone())


@pytest.mark.parametrize("ranks", [1, 3])
def test_ranks_share_the_distances_in_tiles_and_get_torch_fidelitys_figures(ranks, monkeypatch):
    generator, side = torch.Generator().manual_seed(0), 64
    # Whole numbers have exact distances, so that ties and duplicates fall the same way.
    generated, real = (
        torch.randint(high, (count, 4), generator=generator).float() for high, count in ((6, 300), (8, 194))
    )
    expected = prc_features_to_metric(generated, real, verbose=False)
    tiles, cdist = {}, torch.cdist

    def noted(rows, columns):
        tiles.setdefault(threading.get_ident(), []).append(len(rows) * len(columns))
        return cdist(rows, columns)

    def score(communicator):
        scorer = Scorer(Identity(), real, "real", Config().cache_dir, communicator)
        return scorer.score(Images.of(generated), kid_subsets=1).metrics

    monkeypatch.setattr(manifolds, "TILE_SIDE", side)
    monkeypatch.setattr(torch, "cdist", noted)
    for _ in ("computed", "from rank 0's cache"):
        tiles.clear()
        board, barrier = [None] * ranks, threading.Barrier(ranks, timeout=120)
        with ThreadPoolExecutor(ranks) as pool:
            for metrics in pool.map(score, [Threads(rank, board, barrier) for rank in range(ranks)]):
                assert 0 < metrics["recall"] < 1
                assert all(metrics[name] == pytest.approx(expected[name]) for name in ("precision", "recall"))
        pairs = 300**2 + 194**2 + 300 * 194
        assert [sum(own) for own in tiles.values()] == pytest.approx([pairs / ranks] * ranks, rel=0.01)
        assert max(map(max, tiles.values())) == side**2
