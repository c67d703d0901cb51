"""A run whose parts, such as folds, are runs in its subfolders."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from fedminimax.config import Config
from fedminimax.errors import DiskError, InputError
from fedminimax.runs.logging.summary import table
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.runs.storage.resume import status_of
from fedminimax.training.launch import Claim, Job
from fedminimax.training.origins import as_begun
from fedminimax.utils.text import csv_file


class Parent:
    """Only rank 0 writes or talks."""

    def __init__(self, job: Job, claim: Claim, is_quiet: bool) -> None:
        self._job = job
        self.path, self.folder, self._is_quiet = claim.path, claim.folder, is_quiet
        self.out_of_time = False
        self._current = self.path

    def part(self, config: Config, name: str, **changes: Any) -> Config:
        """Return the settings with which a part begins or goes on. `config` is that of the whole."""
        self._current = self.path / name
        if self.folder:
            self.folder.add_part(name)
            self.folder.amend_status("running")
        origins = self._job.communicator.json_from_leader(lambda: self.folder and self.folder.origins)
        part = as_begun(config, origins).replace(out=self._current, overwrite=False, charts=False, **changes)
        return self._job.carried_on(part)

    def position(self) -> dict[str, Any]:
        """Where the latest part stands."""
        return {"part": self._current.name, "part_round": status_of(self._current).get("round")}

    def say(self, text: str) -> None:
        if self.folder and not self._is_quiet:
            print(text, flush=True)

    def publish(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Show a table, and keep it as a CSV file."""
        self.say(table(header, rows))
        if self.folder:
            self.folder.write(name, csv_file([header, *rows]))


@contextmanager
def as_parent(job: Job, config: Config, quiet: bool = False) -> Iterator[Parent]:
    """Holds the folder, and keeps its state true of the whole."""
    with job.claiming(config) as claim:
        parent, folder = Parent(job, claim, config.quiet), claim.folder
        settings = folder.read_config() if folder else {}
        if folder:
            folder.keep_delivered()
            folder.amend_status("running")
        try:
            yield parent
        except BaseException as error:
            if folder:
                with suppress(InputError):
                    _record(error, parent, folder, settings)
                if isinstance(error, KeyboardInterrupt) and not quiet:
                    _say_how_to_go_on(parent)
            raise
        if folder:
            folder.amend_status("interrupted" if parent.out_of_time else "finished", **parent.position())
            if parent.out_of_time and not quiet:
                _say_how_to_go_on(parent)


def _record(error: BaseException, parent: Parent, folder: RunFolder, settings: dict[str, Any]) -> None:
    if isinstance(error, InputError) and not isinstance(error, DiskError) and settings:
        # A refused command leaves the run as it was.
        folder.write_config(settings)
        folder.amend_status(folder.found.get("state", "failed"))
    else:
        folder.amend_status(error, **parent.position())


def _say_how_to_go_on(parent: Parent) -> None:
    print(f"Stopped. To go on: fedminimax --out {shlex.quote(str(parent.path))}", file=sys.stderr)
