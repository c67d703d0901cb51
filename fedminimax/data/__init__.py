"""Readers, and the partitioners that deal their rows to clients."""

from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.partition import Partition, deal
from fedminimax.data.reading import read_dataset

__all__ = ["Dataset", "Partition", "Samples", "deal", "read_dataset"]
