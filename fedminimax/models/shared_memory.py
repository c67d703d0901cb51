"""Parameters that are tied only by their memory, as after `b.weight.data = a.weight.data`.

A run keeps each parameter in a place of its own, so it would untie them.
"""

from collections import defaultdict

from torch import nn

# The attribute of a parameter that names all those which had its memory.
SHARED_BY = "_shared_by"


def note_shared_memory(original: nn.Module, network: nn.Module) -> None:
    """`network` is the original or a copy of it, which no longer shows what was shared."""
    holders: dict[int, dict[str, nn.Parameter]] = defaultdict(dict)
    for (name, weight), own in zip(original.named_parameters(), network.parameters(), strict=True):
        if not nn.parameter.is_lazy(weight) and weight.data_ptr():
            holders[weight.data_ptr()][name] = own
    for weights in holders.values():
        for weight in weights.values() if len(weights) > 1 else ():
            vars(weight)[SHARED_BY] = list(weights)


def sharing_memory(weight: nn.Parameter) -> list[str]:
    """Return the names of the parameters that had this one's memory, or none if it alone had."""
    return list(vars(weight).get(SHARED_BY, ()))
