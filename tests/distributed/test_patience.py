"""Ranks wait for the one that reads the data. Threads stand in for them, with a timeout of their own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fedminimax import Config, InputError
from fedminimax.distributed import communicator
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import LostRankError
from fedminimax.training.build import read_data
from fedminimax.training.shared_dataset import read_once_per_node
from fedminimax.utils.meter import Meter
from tests.support import write_clients

TIMEOUT = 1


class Rank(Communicator):
    def __init__(self, rank, barrier, table):
        self.rank, self.world_size, self.device = rank, barrier.parties, torch.device("cpu")
        self._barrier, self._table = barrier, table

    def gathered(self, tensor):
        self._table[self.rank] = tensor
        try:
            self._barrier.wait()
            tensors = [self._table[rank] for rank in range(self.world_size)]
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise LostRankError from None
        return tensors

    def sum(self, tensor):
        return torch.stack(self.gathered(tensor)).sum(0)

    def concatenate(self, rows):
        return torch.cat(self.gathered(rows))

    def exchange(self, outgoing, incoming): ...


@pytest.fixture
def on_three_ranks(monkeypatch):
    monkeypatch.setattr(communicator, "SECONDS_BETWEEN_SIGNS", 0.02)

    def run(read):
        barrier, table = threading.Barrier(3, timeout=TIMEOUT), {}
        with ThreadPoolExecutor(3) as pool:
            return [pool.submit(read_once_per_node, read, Rank(rank, barrier, table)) for rank in range(3)]

    return run


def slowly(result, is_advancing=True):
    def read():
        with Meter("Reading", 30) as meter:
            for _ in range(30):
                time.sleep(TIMEOUT / 20)
                if is_advancing:
                    meter.update(1)
        if isinstance(result, Exception):
            raise result
        return result

    return read


def test_they_wait_past_the_timeout_while_it_gets_further(on_three_ranks):
    dataset = read_data(Config(dataset=write_clients()))
    assert [rank.result().digest() for rank in on_three_ranks(slowly(dataset))] == [dataset.digest()] * 3


def test_they_all_hear_why_it_failed_in_the_end(on_three_ranks):
    assert [str(rank.exception()) for rank in on_three_ranks(slowly(InputError("damaged")))] == ["damaged"] * 3


def test_they_give_up_on_one_that_stands_still(on_three_ranks):
    ranks = on_three_ranks(slowly(read_data(Config(dataset=write_clients())), is_advancing=False))
    assert [type(rank.exception()) for rank in ranks] == [LostRankError] * 3
