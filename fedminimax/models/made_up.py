"""Inputs that rest on no data, for a network that may insist on inputs of some form."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError
from fedminimax.models.outputs import probe
from fedminimax.utils.inputs import Part, packed, unpacked

# The attribute in which a user's module may hold inputs that it accepts.
OWN_INPUTS = "made_up_inputs"
ADVICE = (
    "The trial rows are made up, since no real one may be used here. If the model needs rows of some form, set its "
    f"attribute {OWN_INPUTS} to two such rows, which must hold no private data"
)
SPECIAL_TOKENS = ("eos_token_id", "bos_token_id", "pad_token_id")


def candidates(network: nn.Module, plain: Tensor, parts: Sequence[Part]) -> list[Tensor]:
    """Return the pairs of rows to try, in order. `plain` is the pair that suits most networks."""
    pairs = (_own_inputs(network, plain, parts), sentences(network, plain, parts), plain)
    return [pair for pair in pairs if pair is not None]


def accepted(networks: Iterable[nn.Module], plain: Tensor, parts: Sequence[Part]) -> Tensor:
    """Return the rows for the first of these networks that has a choice of them. Nothing is run for the others."""
    for network in networks:
        if len(pairs := candidates(network, plain, parts)) > 1:
            for pair in pairs:
                with suppress(Exception):
                    probe(network, pair)
                    return pair
            return pairs[0]  # A user's task may call its network in another way.
    return plain


def sentences(network: nn.Module, plain: Tensor, parts: Sequence[Part]) -> Tensor | None:
    """Return two rows in the form that a tokeniser gives, if the network holds a Hugging Face model of text.

    Model files hold outputs on these rows, so they must stay as they are. The two differ in every input that allows it.
    """
    configs = (getattr(layer, "config", None) for layer in network.modules())
    if (config := next((each for each in configs if hasattr(each, "vocab_size")), None)) is None:
        return None
    if not parts:
        return _tokens(config, plain) if plain.dim() == 2 else None
    named = unpacked(plain, parts)
    for name, values in named.items():
        if "mask" in name:
            values.fill_(1).view(-1)[-1] = 0
        elif "type" in name:
            values.mul_(getattr(config, "type_vocab_size", 0) > 1)
        elif values.dim() == 2 and values.dtype == torch.int64:
            named[name] = _tokens(config, values)
    return packed(named)


def _tokens(config: Any, like: Tensor) -> Tensor:
    """Each row repeats two words of its own, and ends in the token by which T5 and BART find a sentence's end."""
    ends, *others = (_as_list(getattr(config, name, None)) for name in SPECIAL_TOKENS)
    special = set(ends).union(*others)
    words = [token for token in range(len(special) + 4) if token not in special][:4]
    tokens = like.new_tensor(words).view(2, 2)[:, torch.arange(like.shape[1]) % 2]
    if ends:
        tokens[:, -1] = ends[0]
    return tokens


def _as_list(tokens: int | Sequence[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def _own_inputs(network: nn.Module, plain: Tensor, parts: Sequence[Part]) -> Tensor | None:
    if (given := getattr(network, OWN_INPUTS, None)) is None:
        return None
    if not parts:
        pair = _pair_like(plain, given, OWN_INPUTS)
    else:
        named = given if isinstance(given, Mapping) else {}
        wanted = unpacked(plain, parts).items()
        pair = packed({name: _pair_like(like, named.get(name), f"{OWN_INPUTS}[{name!r}]") for name, like in wanted})
    # A private run finds the buffers that learn from rows by comparing what two rows do to them.
    if torch.equal(pair[0], pair[1]):
        raise InputError(f"the two rows of the model's {OWN_INPUTS} are the same. Give two that differ.")
    return pair


def _pair_like(like: Tensor, given: object, name: str) -> Tensor:
    if not (isinstance(given, Tensor) and given.shape == like.shape):
        raise InputError(f"the model's {name} must hold two rows. Give a tensor of shape {tuple(like.shape)}.")
    return given.detach().to(like)
