"""Two views of the same host memory: one that is labelled as the GPU's, and one for the processor's kernels."""

import torch

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


def on_host(x):
    storage = x.untyped_storage().host_storage
    return torch.empty(0, dtype=x.dtype, device=CPU).set_(storage, x.storage_offset(), x.shape, x.stride())


def on_gpu(x):
    layout = {"dtype": x.dtype, "size": x.shape, "stride": x.stride(), "storage_offset": x.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, _labelled(x.untyped_storage()))


def layout_of(x):
    return x.data_ptr(), x.shape, x.stride()


def follow(x, view):
    """Make `x` lie where its view on the host does, after a kernel has resized that view."""
    x.set_(_labelled(view.untyped_storage()), view.storage_offset(), view.shape, view.stride())


def _labelled(storage):
    labelled = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), GPU, storage.nbytes())
    labelled.host_storage = storage  # This also keeps the bytes alive.
    return labelled
