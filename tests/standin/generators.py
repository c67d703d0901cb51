"""The GPU's random generators, which are the processor's under another label."""

import torch

from tests.standin.memory import GPU

HostGenerator = torch.Generator
# The dispatcher hands a kernel another Python object for the same generator, so the GPU's are known by address.
# They are all kept, so that no address is used twice.
_of_the_gpu = {}


class GpuGenerator(HostGenerator):
    device = GPU

    def __init__(self):
        _of_the_gpu[self._cdata] = self


class _AnyGenerator(type(HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):
    """This takes the place of `torch.Generator`."""

    def __new__(cls, device="cpu"):
        return GpuGenerator() if torch.device(device).type == "cuda" else HostGenerator(device)


def is_of_the_gpu(generator):
    return generator._cdata in _of_the_gpu


default_generator = GpuGenerator()
