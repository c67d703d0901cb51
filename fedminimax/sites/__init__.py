"""Training across real sites: `coordinator` is one end, `site` the other, and `protocol.proto` what lies between."""

import importlib.util
import os

from fedminimax.errors import InputError
from fedminimax.utils.requirements import check_versions

check_versions("sites")
if not all(map(importlib.util.find_spec, ("cryptography", "grpc"))):
    raise InputError('real sites need gRPC and cryptography. Run: pip install "fedminimax[sites]"')
# gRPC would print a line of its own for every refused handshake and every try to reconnect.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
