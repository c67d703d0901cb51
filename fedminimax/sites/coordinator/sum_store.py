"""Masked sums, stored before they are opened.

Once some sites have helped to open a sum, they refuse the same question among other sites. A restarted coordinator
therefore does not ask it again. It has the stored sum opened, which needs no more than two thirds of its members.
"""

from pathlib import Path

import torch

from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.masks.ring import Packed
from fedminimax.sites.tensor_store import TensorStore
from fedminimax.utils.digest import digest

FOLDER = "sums"


class SumStore:
    """A file's name has 8 digits of the study, 8 of the round, and 16 of the question."""

    def __init__(self, run: Path, study: str) -> None:
        self._tensors, self._study = TensorStore(run / FOLDER), digest(study)[:8]

    def read(self, question: str) -> tuple[pb.Pending, Packed] | None:
        ending = digest(question)[:16]
        names = sorted(name for name in self._tensors.names if name.startswith(self._study) and name.endswith(ending))
        if not (stored := names and self._tensors.read(names[-1])):
            return None
        copies = {name: tensor.clone() for name, tensor in stored.items()}
        return pb.Pending.FromString(stored["pending"].numpy().tobytes()), Packed.read(copies)

    def write(self, round: int, pending: pb.Pending, packed: Packed) -> None:
        content = torch.frombuffer(bytearray(pending.SerializeToString()), dtype=torch.uint8)
        name = f"{self._study}{round:08x}{digest(pending.sum.question)[:16]}"
        self._tensors.write(name, {"pending": content, **packed.tensors()})

    def keep_from(self, round: int, also: int | None) -> None:
        own = {name: int(name[8:16], 16) for name in self._tensors.names if name.startswith(self._study)}
        self._tensors.keep_only([name for name, made in own.items() if made >= round or made == also])
