"""Running many clients' copies of one network in a single pass.

Small networks spend their time in dispatch, not arithmetic. Here dense layers become one batched matrix product, and
convolutions one grouped convolution. A network is traced once, and each of its operations replaced by a fused form.
"""

from fedminimax.compute.fusion.program import Fused, fuse

__all__ = ["Fused", "fuse"]
