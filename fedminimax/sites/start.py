"""The trained model that a study starts from or validates, as it travels from the coordinator to the sites."""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.runs.storage.row_record import lineage_of
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import read_agreement
from fedminimax.utils.digest import digest
from fedminimax.utils.text import in_bytes

# The name of the tensor that holds the file's bytes.
TENSOR = "start"
MOST_BYTES = 1 << 31


def start_of(model: Path) -> tuple[pb.Start, dict[str, Tensor]]:
    """Return what a study says of this model file, and the tensors that bring it."""
    if model.stat().st_size > MOST_BYTES:
        raise InputError(f"{model} is larger than the {in_bytes(MOST_BYTES)} that a site takes. Give a smaller model.")
    content = bytearray(model.read_bytes())
    start = pb.Start(sha256=hashlib.sha256(content).hexdigest())
    for path in lineage_of(str(model)):
        if agreement := read_agreement(path.parent):
            start.lineage.add(study=agreement.study.id, weights=weights_digest(path), sites=agreement.plan.sites)
    return start, {TENSOR: torch.frombuffer(content, dtype=torch.uint8)}


def weights_digest(model: Path) -> str:
    """It is the same for a coordinator's file and a site's, whose other facts differ."""
    weights = load_file(model)
    return digest(*(weights[name].double() for name in sorted(weights)))
