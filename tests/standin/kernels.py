"""A kernel in place of each of CUDA's. It checks the rules, and runs the processor's kernel on the same bytes."""

import functools

import torch
from torch import Tensor

from tests.standin.generators import default_generator
from tests.standin.graphs import Call
from tests.standin.memory import CPU, follow, layout_of, on_gpu, on_host
from tests.standin.rules import Rules
from tests.standin.state import state

# These touch no bytes, and neither do views.
LEFT_AS_THEY_ARE = {"set_", "is_set_to", "record_stream", "is_pinned", "_pin_memory"}
# These have one kernel for all devices, which would reach CUDA without going through the dispatcher again.
ALSO_REPLACED = ("copy_", "_to_copy", "convolution", "convolution_backward", "_index_put_impl_")


def replace_kernels(library):
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name.removeprefix("aten::") for name in registered if name.startswith("aten::")]
    for full_name in dict.fromkeys([*names, *ALSO_REPLACED]):
        name, _, overload = full_name.partition(".")
        operation = getattr(getattr(torch.ops.aten, name), overload or "default")
        if not (operation.is_view or name in LEFT_AS_THEY_ARE):
            library.impl(operation, functools.partial(_dispatch, operation), "CUDA", allow_override=True)


def _dispatch(operation, /, *positional, **named):
    state.is_initialised = True
    # Modes, vmap and autocast have had their turn, and a real kernel would not meet them again.
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
    ):
        return _kernel_of(operation)(positional, named)


class Kernel:
    def __init__(self, operation):
        self._rules = Rules(operation)
        self._run = _dropout if self._rules.name == "native_dropout" else operation
        arguments = operation._schema.arguments
        self._names = [each.name for each in arguments]
        # The dispatcher unwraps the number of `x % 3` for Python, and most operations will not take it back as it is.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self._rules.name)
        self._tensors = [] if takes_numbers else [each.name for each in arguments if str(each.type) == "Tensor"]

    def __call__(self, positional, named):
        given = dict(zip(self._names, positional, strict=False)) | named
        self._rules.check(given)

        views = Views()
        arguments = self._completed({key: views.lowered(value) for key, value in given.items()})
        targets = [pair for key in self._rules.written for pair in views.pairs_in(arguments.get(key))]
        layouts = [layout_of(view) for _, view in targets]

        call = Call(self._run, [arguments.pop(key) for key in self._names[: len(positional)]], arguments)
        result = call.run()
        if state.tape is not None:
            state.tape.append((call, None if self._rules.written else result))

        for (target, view), layout in zip(targets, layouts, strict=True):
            if layout_of(view) != layout:
                follow(target, view)
        if self._rules.ends_on_gpu(given):
            return views.lifted(result)
        return given["self"] if self._rules.name == "copy_" else result

    def _completed(self, arguments):
        for key in self._tensors:
            if isinstance(number := arguments.get(key), int | float):
                tensor = next(each for each in arguments.values() if isinstance(each, Tensor))
                arguments[key] = torch.tensor(number, dtype=torch.result_type(tensor, number))
        if "generator" in self._names and arguments.get("generator") is None:
            arguments["generator"] = default_generator
        if "pin_memory" in arguments:
            arguments["pin_memory"] = False
        return arguments


_kernel_of = functools.cache(Kernel)


class Views:
    """Takes one call's arguments down to the host, and its results back up."""

    def __init__(self):
        # For each view's id, the GPU's tensor and the view.
        self._pairs = {}

    def lowered(self, value):
        if isinstance(value, Tensor):
            if not value.is_cuda:
                return value.detach()
            view = on_host(value)
            self._pairs[id(view)] = value, view
            return view
        if isinstance(value, list | tuple):
            return [self.lowered(each) for each in value]
        return CPU if isinstance(value, torch.device) and value.type == "cuda" else value

    def pairs_in(self, value):
        values = value if isinstance(value, list) else [value]
        return [self._pairs[id(each)] for each in values if id(each) in self._pairs]

    def lifted(self, value):
        if isinstance(value, Tensor):
            return self._pairs[id(value)][0] if id(value) in self._pairs else on_gpu(value)
        if isinstance(value, list | tuple):
            lifted = map(self.lifted, value)
            return list(lifted) if isinstance(value, list) else tuple(lifted)
        return value


def _dropout(x, p, train):
    """As on a GPU, these are not the masks that `bernoulli_` draws."""
    p = 0 if train is False else p
    mask = torch.rand(x.shape, generator=default_generator) >= p
    return x * mask / (1 - p), mask
