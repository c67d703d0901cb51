"""What CUDA asks of a kernel's arguments, and when it makes the host wait."""

import warnings

import torch
from torch import Tensor

from tests.standin.generators import HostGenerator, is_of_the_gpu
from tests.standin.state import note, refuse, transfer

COPIES = {"copy_", "_to_copy"}
INDEXING = {"index", "_index_put_impl_"}
# The host reads a value or a size that these have computed.
READING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd", "linalg_eig"),
}
# These and the pointwise operations take a tensor of the processor, if it has no dimensions.
TAKING_SCALARS = {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_"}
FOR_FLOATS_ONLY = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "mv", "addmv", "addmv_", "dot", "convolution"}
# The beginnings of their names, as the documentation of `torch.use_deterministic_algorithms` lists them.
UNREPEATABLE = (
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "fractional_max_pool", "max_unpool"),
    *("upsample_linear1d_backward", "upsample_bilinear2d_backward", "_upsample_bilinear2d_aa_backward"),
    *("upsample_bicubic2d_backward", "_upsample_bicubic2d_aa_backward", "upsample_trilinear3d_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward"),
    *("nll_loss2d_forward", "_ctc_loss_backward", "grid_sampler_2d_backward", "grid_sampler_3d_backward"),
    *("put_", "histc"),
)


class Rules:
    """The rules for one operation."""

    def __init__(self, operation):
        schema = operation._schema
        self.name = schema.name.removeprefix("aten::")
        self.written = {each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write}
        self._takes_scalars = self.name in TAKING_SCALARS or _is_pointwise(self.name)

    def check(self, arguments):
        """Refuse a call that a GPU would refuse. `arguments` has each argument by its name."""
        if self.name in COPIES:
            self._check_copy(arguments)
            return
        for key, value in arguments.items():
            if key == "indices" and self.name in INDEXING:
                self._check_indices(arguments)
            else:
                self._check_placement(key, value)
        if self.name in READING or (self.name == "repeat_interleave" and arguments.get("output_size") is None):
            transfer(f"reading the result of {self.name}")
        if self.name in FOR_FLOATS_ONLY:
            first = next(iter(arguments.values()))
            if not (first.is_floating_point() or first.is_complex()):
                refuse(f'"{self.name}_cuda" not implemented for {first.dtype}')
        if self._is_unrepeatable(arguments) and torch.are_deterministic_algorithms_enabled():
            note(fault := f"{self.name}_cuda does not have a deterministic implementation")
            warnings.warn(fault, stacklevel=1)

    def ends_on_gpu(self, arguments):
        if self.name == "_to_copy":
            return (arguments.get("device") or arguments["self"].device).type == "cuda"
        return self.name != "copy_" or arguments["self"].is_cuda

    def _check_copy(self, arguments):
        source = arguments["src" if self.name == "copy_" else "self"]
        if not source.numel():
            return
        if source.is_cuda and not self.ends_on_gpu(arguments):
            transfer("a copy to the host")
        elif source.is_cpu and self.ends_on_gpu(arguments):
            transfer("a copy to the GPU", waits=not arguments.get("non_blocking"))

    def _check_indices(self, arguments):
        indices, values = arguments["indices"], arguments.get("values")
        # PyTorch turns `x[mask] = number` into a `masked_fill_`, which need not count the mask.
        is_fill = len(indices) == 1 and values is not None and values.is_cpu and values.numel() == 1
        for index in indices:
            if index is None:
                continue
            if index.is_cpu:
                transfer("uploading an index")
            elif index.dtype in (torch.bool, torch.uint8) and not is_fill:
                transfer("counting a mask")

    def _check_placement(self, key, value):
        if isinstance(value, Tensor):
            is_number = value.dim() == 0 and self._takes_scalars and key not in self.written
            if not (value.is_cuda or is_number):
                refuse(f"Expected all tensors to be on the same device, but {key} of {self.name} is on {value.device}")
        elif isinstance(value, list | tuple):
            for each in value:
                self._check_placement(key, each)
        elif type(value) is HostGenerator and not is_of_the_gpu(value):
            refuse("Expected a 'cuda' device type for generator but found 'cpu'")

    def _is_unrepeatable(self, arguments):
        if self.name == "bincount":
            return arguments.get("weights") is not None
        if self.name in ("median", "nanmedian"):
            return "dim" in arguments
        return self.name.startswith(UNREPEATABLE)


def _is_pointwise(name):
    """Not every overload of a pointwise operation has the tag, so its namesakes are asked too."""
    packets = filter(None, (getattr(torch.ops.aten, each, None) for each in (name, name.rstrip("_"))))
    return any(torch.Tag.pointwise in getattr(packet, each).tags for packet in packets for each in packet.overloads())
