"""Putting the stand-in into this process. Run as a program, it checks whether this release of PyTorch allows that."""

import atexit
import contextlib
import ctypes
import functools
import warnings
from types import SimpleNamespace

import torch
from torch import Tensor

from tests.standin.generators import Generator, default_generator
from tests.standin.graphs import Graph
from tests.standin.kernels import replace_kernels
from tests.standin.recurrent import replace_recurrent_layers
from tests.standin.state import refuse, state

PROPERTIES = SimpleNamespace(name="stand-in", uuid="stand-in", total_memory=16 << 30, major=9, minor=0)
# The virtual table of ATen/detail/AcceleratorHooksInterface.h: the entries before its start, two slots, and more
# entries than it has.
HEADER, IS_BUILT, HAS_PRIMARY_CONTEXT, ENTRIES = 2, 2, 4, 80


class Stream:
    """Every kernel has ended when it returns, so there is nothing to wait for."""

    def wait_stream(self, other):
        pass


@functools.cache
def install():
    """Return what must stay alive for the stand-in to work, which the cache then holds."""
    if not torch.version.cuda or torch.cuda.is_available():
        raise RuntimeError("the stand-in needs a CUDA build of PyTorch that sees no GPU")
    torch._C._ensureCUDADeviceGuardSet()
    table = _claim_a_context()
    # These two hold for this thread only. The first sends `torch.tensor(..., device=)` through the dispatcher, and the
    # second keeps backward passes in the thread.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    _replace_the_cuda_module()
    _replace_tensor_methods()
    torch.Generator = Generator
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that its kernels are overridden.
        replace_kernels(library)
        replace_recurrent_layers(library)
    return table, library


def _claim_a_context():
    """Autograd asks CUDAHooks::hasPrimaryContext, which raises without a driver. isBuilt answers in its place."""
    get_cuda_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_cuda_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, width = get_cuda_hooks(), ctypes.sizeof(ctypes.c_void_p)
    original = ctypes.string_at(hooks[0] - HEADER * width, ENTRIES * width)
    table = (ctypes.c_void_p * ENTRIES).from_buffer_copy(original)
    table[HEADER + HAS_PRIMARY_CONTEXT] = table[HEADER + IS_BUILT]
    # C++ destroys the hooks through their table, after Python has freed this one.
    atexit.register(hooks.__setitem__, 0, hooks[0])
    hooks[0] = ctypes.addressof(table) + HEADER * width
    return table


def _replace_the_cuda_module():
    def initialise():
        state.is_initialised = True

    def set_sync_debug_mode(mode):
        state.forbids_waiting = mode == "error"

    vars(torch.cuda).update(
        # The device.
        _lazy_init=initialise,
        init=initialise,
        is_initialized=lambda: state.is_initialised,
        is_available=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_device_properties=lambda *_: PROPERTIES,
        memory_allocated=lambda *_: 0,
        # Its generator.
        default_generators=(default_generator,),
        get_rng_state=lambda *_: default_generator.get_state(),
        set_rng_state=lambda saved, *_: default_generator.set_state(saved),
        manual_seed_all=default_generator.manual_seed,
        # Streams.
        Stream=Stream,
        current_stream=lambda *_: Stream(),
        stream=lambda _: contextlib.nullcontext(),
        synchronize=lambda *_: None,
        set_sync_debug_mode=set_sync_debug_mode,
        # Graphs.
        CUDAGraph=Graph,
        graph_pool_handle=lambda: None,
        is_current_stream_capturing=lambda: state.tape is not None,
    )
    # PyTorch would ask the driver which of its fused kernels for attention the GPU has.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _replace_tensor_methods():
    """PyTorch's own would allocate memory through the driver."""
    usual_deepcopy = Tensor.__deepcopy__

    def deepcopy(x, memo):
        if not (x.is_cuda and x.is_leaf):
            return usual_deepcopy(x, memo)
        return memo.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))

    def pin_memory(x):
        if x.is_cuda:
            refuse("cannot pin a CUDA tensor")
        return x.clone()

    Tensor.__deepcopy__, Tensor.pin_memory = deepcopy, pin_memory


def check():
    """Differentiate x² on the stand-in. Where PyTorch's internals have moved, this may even crash the process."""
    install()
    x = torch.tensor([1.0, 2.0], device="cuda", requires_grad=True)
    x.square().sum().backward()
    if not (x.grad.is_cuda and x.grad.tolist() == [2, 4]):
        raise RuntimeError(f"the stand-in gives the gradient {x.grad}")


if __name__ == "__main__":
    check()
