"""Running many clients' copies of one network in a single pass.

Small networks spend their time in dispatch, not arithmetic. Here dense layers become one batched matrix product, and
convolutions one grouped convolution. A network is traced once, and each of its operations replaced by a fused form.
One that has no such form is vmapped, which costs more for each operation.
"""

from fedminimax.compute.fusion.mapped import Mapped, mapped
from fedminimax.compute.fusion.program import Fused, fuse
from fedminimax.compute.fusion.tracing import NotFusableError

__all__ = ["Fused", "Mapped", "NotFusableError", "fuse", "mapped"]
