"""What a site remembers of its masked sums through a reboot: the others' keys, and what it has helped to open."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fedminimax.config import migrations
from fedminimax.errors import InputError
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.utils.files import make_durable, writing_to

FILE = "masks.jsonl"


class Opening(NamedTuple):
    members: tuple[str, ...]
    # As `masks.whole_request` gives it. It is empty where an earlier release did not record it.
    request: str
    exponents: tuple[int, ...]

    @classmethod
    def of(cls, sum: pb.Sum) -> "Opening":
        return cls(tuple(sum.members), masks.whole_request(sum), tuple(sum.exponents))


class Openings:
    """Each entry is on disk before anything that rests on it leaves the site."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        # Each site's long-term key, as it was first seen.
        self.keys: dict[str, bytes] = {}
        self._by_question: dict[str, list[Opening]] = {}
        # Most questions have the same members, so each list of them is held once.
        self._sets: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._read()

    def of(self, question: str) -> list[Opening]:
        return self._by_question.get(question, [])

    def keep_keys(self, keys: Mapping[str, bytes]) -> None:
        self._keep({"keys": {name: key.hex() for name, key in keys.items() if self.keys.get(name) != key}})

    def keep(self, sum: pb.Sum) -> None:
        if (opening := Opening.of(sum)) not in self.of(sum.question):
            self._keep({"question": sum.question, **opening._asdict()})

    def _keep(self, entry: dict[str, Any]) -> None:
        with writing_to(self._path.parent):
            is_new = not self._path.exists()
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps({"format": migrations.MASKS.number, **entry}), file=file)
            make_durable(self._path)
            if is_new:
                make_durable(self._path.parent)
        self._note(entry)

    def _note(self, entry: Mapping[str, Any]) -> None:
        self.keys |= {name: bytes.fromhex(key) for name, key in entry.get("keys", {}).items()}
        if members := tuple(entry.get("members", ())):
            members = self._sets.setdefault(members, members)
            opening = Opening(members, entry.get("request", ""), tuple(entry.get("exponents", ())))
            self._by_question.setdefault(entry["question"], []).append(opening)

    def _read(self) -> None:
        if not self._path.exists():
            return
        *lines, unfinished = self._path.read_bytes().split(b"\n")
        try:
            for line in lines:
                self._note(migrations.MASKS.read(json.loads(line), self._path))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._path} is damaged, so it is unknown which sums were opened. Restore it.") from None
        with writing_to(self._path.parent), self._path.open("ab") as file:
            file.truncate(file.tell() - len(unfinished))  # A crash cut it short, so nothing rests on it.
