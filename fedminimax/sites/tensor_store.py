"""Tensors that an end of a study keeps by name, through a reboot."""

from collections.abc import Collection, Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedminimax.config import migrations
from fedminimax.runs.storage.contents import SHELVED
from fedminimax.utils.files import make_durable, write_atomically, writing_to
from fedminimax.utils.outputs import named


class TensorStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names = {path.stem for path in named(folder, SHELVED)}
        self._last: tuple[str, Mapping[str, Tensor]] = ("", {})

    @property
    def names(self) -> Collection[str]:
        return self._names

    def read(self, name: str) -> Mapping[str, Tensor] | None:
        if name == self._last[0]:
            return self._last[1]
        try:
            with safe_open(path := self._path(name), "pt") as file:
                migrations.SITE_TENSORS.check(int(file.metadata()["fedminimax"]), path)
            return safetensors.torch.load(path.read_bytes())
        except (OSError, SafetensorError):
            return None

    def write(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        content = safetensors.torch.save(copies, {"fedminimax": str(migrations.SITE_TENSORS.number)})
        with writing_to(self._folder):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            write_atomically(self._path(name), content, locked=True, private=True)
            make_durable(self._folder)
        self._names.add(name)
        self._last = (name, copies)

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._names.difference(names):
            self._path(name).unlink(missing_ok=True)
        self._names.intersection_update(names)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"
