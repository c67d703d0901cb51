"""A site's folder. It is a run's folder, so `predict` and `export` work on it."""

import hashlib
import json
import math
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from fedminimax.config.model_files import LAST, OWN_THRESHOLD
from fedminimax.config.privacy import PRIVATE
from fedminimax.distributed.rank import Launch
from fedminimax.errors import BusyError, InputError
from fedminimax.runs.storage.contents import ACCOUNTS, SENT, FolderSpec
from fedminimax.runs.storage.folder import RunFolder, state_of
from fedminimax.runs.storage.private_part import key_in, mark, open_private_part
from fedminimax.runs.storage.resume import status_of
from fedminimax.sites import agreement as agreed
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.wire import VERSION, Message, bytes_of
from fedminimax.utils.files import writing_to

SECONDS_BETWEEN_NOTES = 10
START = "start"


class SiteFolder:
    def __init__(self, spec: FolderSpec, site: str) -> None:
        self.path = Path(spec.out)
        found = status_of(self.path)
        # A damaged status names no site, but a site's folder is still known by its log.
        owner = found.get("site") or (site if SENT in found.get("files", ()) else None)
        if found and owner != site:
            whose = f"the site {owner}" if owner else "a run"
            raise InputError(f"{self.path} is the folder of {whose}. Choose another --out.")
        try:
            self._run = RunFolder(spec, Launch())
        except BusyError:  # Another folder would forget the site's variates and its spent ε.
            raise InputError(f"another run is writing to {self.path}: this site has already joined.") from None
        self.write = self._run.write
        self.write_config = self._run.write_config
        # Where exact figures go. In a private study that is a folder apart.
        self.private = open_private_part(self._run) if self._run.has_part(PRIVATE) else self._run
        self.digests = {name: value for name, value in self.private.found.items() if name in ("data", "summary")}
        self.status: dict[str, Any] = {name: found[name] for name in ("round", "concluding") if name in found}
        # It names this folder's record in the account of its data.
        self.status |= {"site": site, "entry": found.get("entry") or secrets.token_hex(16)}
        # How the site's figures were measured. It may count rows, so it goes only where exact figures do.
        self.scored_with = ""
        # What the site has found wrong with the model on its own rows, which is exact too.
        self.findings: list[str] = self.private.found.get("findings", [])
        self.state = found.get("state", "running")
        # A model that was delivered with the study's threshold alone goes on predicting so, if it is fetched again.
        has_own = any((folder / OWN_THRESHOLD).exists() for folder in (self.path, self.path / PRIVATE))
        is_as_shared = self.state == "finished" and not has_own
        self.round_without_own_threshold = found.get("round") if is_as_shared else None
        self.agreement = agreed.read_agreement(self.path)
        self._last_row = math.inf
        self._noted = -math.inf
        if "site" not in found:
            self.note("running")
        self._run.adopt(SENT, *ACCOUNTS)
        with writing_to(self.path):
            self._sent = (self.path / SENT).open("a", encoding="utf-8")

    def note(self, state: str | BaseException, **status: Any) -> None:
        self.status = self.status | status
        self._noted = time.monotonic()
        if self.private is not self._run:
            self._run.write_status(state_of(state), **self.status)
        scored_with = self.scored_with or self.private.found.get("scored_with")
        self.private.write_status(state, **self.status, **self.digests, scored_with=scored_with, findings=self.findings)

    def keep_apart(self) -> str:
        """Open a private study's private part, before any row is read. Return the key of its statistics' noise."""
        if self.private is self._run:
            self.private = open_private_part(self._run)
            self.note("running")
        mark(self.private)
        key = key_in(self.private.path)
        self.private.keep_secret(key)
        return key

    @property
    def start(self) -> Path:
        """The model that the coordinator has sent, to start from or to validate."""
        return self.path / START / LAST

    def keep_start(self, content: bytes) -> None:
        with writing_to(self.path):
            subfolder = self._run.add_subfolder(START)
            subfolder.folder.mkdir(exist_ok=True)
            subfolder.write(LAST, content, locked=True)

    def keep_digests(self, **digests: str) -> None:
        self.digests |= digests
        self.note("running")

    def check_rows(self, **digests: str) -> None:
        if any(self.digests.get(name, digest) != digest for name, digest in digests.items()):
            raise InputError(
                f"the rows have changed since {self.path} joined its study. Give the same file and flags as then."
            )

    def bind(self, agreement: pb.Agreement, **digests: str) -> None:
        """Tie the folder to this study and to these rows for good."""
        self.check_rows(**digests)
        self.agreement = agreement
        self.write(agreed.FILE, agreed.as_json(agreement))
        self.keep_digests(**digests)

    def log(self, answer: Message[pb.Answer], instruction: Message[pb.Instruction] | None) -> None:
        """Log an answer before it is sent: its message in full, and its tensors' shapes and checksum."""
        entry: dict[str, Any] = {"format": VERSION, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
        if instruction and instruction.kind in ("ask", "evaluate", "training_sums", "own_model", "finish"):
            entry["round"] = getattr(instruction.message, instruction.kind).round + (instruction.kind == "ask")
        entry["bytes"] = answer.message.ByteSize() + sum(tensor.nbytes for tensor in answer.tensors.values())
        entry |= json_format.MessageToDict(answer.message, preserving_proto_field_name=True)
        if answer.tensors:
            checksum = hashlib.sha256()
            for tensor in answer.tensors.values():
                checksum.update(bytes_of(tensor))
            entry["tensors"] = {
                name: list(tensor.shape[not answer.message.sealed :]) for name, tensor in answer.tensors.items()
            }
            entry["sha256"] = checksum.hexdigest()
        with writing_to(self.path):
            print(json.dumps(entry), file=self._sent, flush=True)

    def evaluated(self, round: int, metrics: dict[str, float]) -> None:
        """Add a row of metrics, in the place of any rows that a restarted coordinator has undone."""
        path = self.private.path / "metrics.csv"
        line = ",".join(map(str, [round, *metrics.values()])) + "\n"
        with writing_to(self.path):
            if round > self._last_row:
                with path.open("a") as file:
                    file.write(line)
            else:
                header = ",".join(["round", *metrics]) + "\n"
                self.private.write(path.name, "".join([header, *_rows_before(round, path), line]).encode())
        self._last_row = round
        self.status["round"] = round
        if self.status.pop("concluding", False) or time.monotonic() > self._noted + SECONDS_BETWEEN_NOTES:
            self.note("running")

    def close(self) -> None:
        self._sent.close()
        for folder in {self.private, self._run}:
            folder.close()


def _rows_before(round: int, path: Path) -> Iterator[str]:
    rows = path.read_text().splitlines(keepends=True) if path.exists() else []
    for row in rows:
        first_cell = row.partition(",")[0]
        if first_cell.isdigit() and int(first_cell) < round:
            yield row
