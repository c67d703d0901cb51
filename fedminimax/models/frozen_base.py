"""A pretrained base that a run leaves frozen, and that its model files therefore need not hold.

A frozen weight is left out only if a pretrained model's file has its very values. Any other, such as a pooler that
`from_pretrained` drew at random, may never be had again.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fedminimax.errors import InputError
from fedminimax.models import hub
from fedminimax.models.adapters import under_keys_of
from fedminimax.utils.digest import digest

Weights = dict[str, Tensor]


class Pretrained(NamedTuple):
    """A model on the Hugging Face hub, or in a folder that `save_pretrained` wrote."""

    name: str
    # The hub's commit, if it is known.
    revision: str
    files: tuple[Path, ...]

    @classmethod
    def on_hub(cls, name: str, revision: str = "") -> "Pretrained":
        file = hub.fetch(name, revision=revision)
        return cls(name, hub.revision_of(file), (file,))


class Base(NamedTuple):
    """What a model file says of the weights that it leaves out."""

    name: str
    revision: str
    # Whether --init named it, so that it can be fetched. Otherwise the user's own code or module brings it.
    is_named: bool
    # The key of each weight in the network, with its key in the pretrained model's file.
    keys: dict[str, str]
    digest: str

    def weights(self, own: Mapping[str, Tensor], path: Path) -> Weights:
        """Return what the model file at `path` leaves out. `own` are the weights of a network that was just built."""
        return self._fetched() if self.is_named else self._taken_from(under_keys_of(self.keys, own), path)

    def _fetched(self) -> Weights:
        with safe_open(hub.fetch(self.name, revision=self.revision), "pt") as file:
            there = set(file.keys())
            weights = {own: file.get_tensor(key) for own, key in self.keys.items() if key in there}
        if not self._is_in(weights):
            raise InputError(
                f"the model was trained on other weights of {self.name} than the hub's cache holds for its revision "
                f"{self.revision}. Delete that model from the cache, so that it is fetched again."
            )
        return weights

    def _taken_from(self, weights: Mapping[str, Tensor], path: Path) -> Weights:
        if not self._is_in(weights):
            revision = f" at revision {self.revision}" if self.revision else ""
            raise InputError(
                f"{path} holds only what was trained on top of {self.name}, and the model that is given has another "
                f"base. Build it as it was for training, on {self.name}{revision} and in the same precision."
            )
        return {key: weights[key] for key in self.keys}

    def _is_in(self, weights: Mapping[str, Tensor]) -> bool:
        if not self.keys.keys() <= weights.keys():
            return False
        return digest(*(_digest_of(weights[key]) for key in sorted(self.keys))) == self.digest


def frozen_base(network: nn.Module, named: Pretrained | None, replaced: Collection[str]) -> Base | None:
    """Return the network's base, if that is most of it.

    `named` is the hub model that --init leads to. `replaced` are the keys that --init has overwritten, which building
    the network again would not bring back.
    """
    weights = {key: x for key, x in network.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    frozen = {key: x for key, x in weights.items() if isinstance(x, nn.Parameter) and not x.requires_grad}
    if not named:
        frozen = {key: weight for key, weight in frozen.items() if key not in replaced}

    def is_most(keys: Collection[str]) -> bool:
        return 2 * sum(weights[key].nbytes for key in keys) > sum(weight.nbytes for weight in weights.values())

    if not is_most(frozen):
        return None
    if not (sources := [named] if named else list(dict.fromkeys(_sources_of(network)))):
        return None
    stored: dict[str, str] = {}
    # Fetched weights are used as they are stored. A user's own code may convert them.
    for dtype in {None} if named else {weight.dtype for weight in frozen.values() if weight.is_floating_point()}:
        for file in (file for source in sources for file in source.files):
            stored |= _keys_by_digest(file, file.stat().st_mtime_ns, dtype)
    digests = {key: _digest_of(frozen[key]) for key in sorted(frozen)}
    keys = {key: stored[each] for key, each in digests.items() if each in stored}
    if not is_most(keys):
        return None
    names = " and ".join(source.name for source in sources)
    revisions = " and ".join(source.revision for source in sources if source.revision)
    return Base(names, revisions, named is not None, keys, digest(*(digests[key] for key in keys)))


def _sources_of(network: nn.Module) -> Iterator[Pretrained]:
    """Yield the models that Hugging Face's and timm's layers say they were loaded from, where those are at hand."""
    for layer in network.modules():
        name = vars(layer).get("name_or_path") or vars(layer).get("pretrained_cfg", {}).get("hf_hub_id")
        if not name:
            continue
        if Path(name).is_dir():
            # A model file may be shared, so it names no path.
            yield Pretrained(Path(name).resolve().name, "", tuple(sorted(Path(name).glob("*.safetensors"))))
        elif files := hub.cached_weights(name):
            yield Pretrained(name, hub.revision_of(files[0]), files)


@functools.lru_cache
def _keys_by_digest(path: Path, modified: int, dtype: torch.dtype | None) -> dict[str, str]:
    """A run saves many times, and reads its base only once. `modified` tells a file's versions apart."""
    with safe_open(path, "pt") as file:
        return {_digest_of(file.get_tensor(key).to(dtype=dtype)): key for key in file.keys()}  # noqa: SIM118


def _digest_of(weight: Tensor) -> str:
    """NumPy has no bf16, and float32 holds every value of a half-precision weight."""
    return digest(weight.float() if weight.element_size() < 4 else weight)
