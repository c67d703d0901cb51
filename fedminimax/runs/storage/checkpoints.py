"""Saving and restoring a run's state. Every rank makes the same calls.

Rank 0 writes the server's state and the manifest, and each rank the rows of the clients that it owns. A rank that
cannot see the run folder keeps its shards on its own disk, and rank 0 holds copies for it.
"""

import tempfile
from pathlib import Path

import torch

from fedminimax.compute.store import ClientStore
from fedminimax.config.code_digests import changed_parts
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.runs.storage import checkpoint_files as files
from fedminimax.runs.storage.checkpoint_files import History, Manifest, Tree
from fedminimax.runs.storage.resume import past_the_end, refuse_changes
from fedminimax.utils.files import Sealed, make_durable, write_sealed, writing_to

CHANGES = {
    "data": "the data has changed since its last checkpoint. Restore the data",
    "clients": "the rows are now dealt to other clients, as another release of NumPy may do. Restore that release",
    "model": "the model's parameters or the algorithm's state have changed since its last checkpoint. Restore the code",
}


class Checkpoints:
    def __init__(
        self, run: Path, sees_run: bool, identity: Tree, store: ClientStore, communicator: Communicator
    ) -> None:
        self._run, self._folder = run, run / "checkpoint"
        self._identity, self._store, self._communicator = identity, store, communicator
        self._sees_run = sees_run
        self._remote_ranks = [rank for rank, sees in enumerate(communicator.gather_json(sees_run)) if not sees]
        self._own_disk = None if sees_run else tempfile.TemporaryDirectory(prefix="fedminimax-")
        store.folder = Path(self._own_disk.name) if self._own_disk else self._folder
        self._saved: set[Sealed] = set()
        self._history = History(self._folder)
        self.warnings: list[str] = []

    def save(self, round: int, state: Tree) -> None:
        communicator = self._communicator
        with communicator.failing_together(), writing_to(self._store.folder):
            shards = self._store.flush()
            for shard in shards:
                if self._sees_run and not shard.pinned:
                    make_durable(self._folder / shard.file.name)
                    shard.pinned = True
        mine = [shard.file for shard in shards]
        by_rank = [[Sealed(*file) for file in theirs] for theirs in communicator.gather_json(mine)]
        self._carry(
            [(file, rank, 0) for rank in self._remote_ranks for file in by_rank[rank] if file not in self._saved]
        )
        self._saved = {file for theirs in by_rank for file in theirs}
        with communicator.failing_together(), writing_to(self._folder):
            if communicator.is_leader:
                self._commit(round, state)

    def restore(self, rounds: int) -> Tree | None:
        """The state in the newest whole checkpoint, with the store filled to match. None if there is no checkpoint."""
        communicator = self._communicator
        names = communicator.json_from_leader(lambda: [path.name for path in files.manifests(self._folder)])
        for index, name in enumerate(names):
            if manifest := self._whole(name):
                self._check(manifest, rounds)
                if index:
                    self.warnings.append(f"the checkpoint {names[0]} is damaged. Going back to round {manifest.round}.")
                return self._load(manifest, [self._folder / name for name in names[index:]])
        if names:
            raise InputError(
                f"every checkpoint in {self._folder} is damaged. Restore one from a backup, "
                "or add --overwrite to start afresh."
            )
        return None

    def close(self) -> None:
        self._store.close()
        if self._own_disk:
            self._own_disk.cleanup()

    def _commit(self, round: int, state: Tree) -> None:
        self._folder.mkdir(exist_ok=True)
        numbers, tensors = files.packed({name: part for name, part in state.items() if name != "metrics"})
        try:
            server = write_sealed(self._folder / f"server-{round:06}.safetensors", [tensors])
            make_durable(self._folder / server.name)
            metrics = self._history.save(state["metrics"])
            Manifest(round, self._identity, numbers, server, sorted(self._saved), metrics).write(self._folder)
        finally:
            files.prune(self._folder, files.manifests(self._folder)[: files.KEPT])

    def _whole(self, name: str) -> Manifest | None:
        communicator = self._communicator
        fields = communicator.json_from_leader(
            lambda: (found := files.read_manifest(self._folder / name)) and vars(found)
        )
        if not fields:
            return None
        manifest = Manifest.of(fields)
        readers = [rank for rank in range(communicator.world_size) if rank not in self._remote_ranks]
        share = manifest.files[readers.index(communicator.rank) :: len(readers)] if self._sees_run else []
        whole = all(file.is_whole_in(self._folder) for file in share)
        if communicator.is_leader and manifest.metrics:
            whole &= self._history.is_whole(manifest.metrics)
        return manifest if all(communicator.gather_json(whole)) else None

    def _check(self, manifest: Manifest, rounds: int) -> None:
        with self._communicator.failing_together():
            refuse_changes(self._run, manifest.identity["settings"], self._identity["settings"])
            for part, change in CHANGES.items():
                if manifest.identity[part] != self._identity[part]:
                    raise InputError(f"cannot resume {self._run}: {change}, or add --overwrite to start afresh.")
            if manifest.identity.get("base", "") not in ("", self._identity["base"]):
                raise InputError(
                    f"cannot resume {self._run}: the frozen base has other weights than at its last checkpoint. "
                    "Restore the pretrained model, or add --overwrite to start afresh."
                )
            if changed := changed_parts(manifest.identity["code"], self._identity["code"]):
                raise InputError(
                    f"cannot resume {self._run}: the code of --{changed[0]} has changed since its last checkpoint. "
                    "Restore the code, choose another --out, or add --overwrite to start afresh."
                )
            # The privacy noise goes by these, so it stays the same when files move.
            self._identity |= {part: manifest.identity[part] for part in ("first_settings", "first_code")}
            if manifest.round > rounds:
                raise past_the_end(self._run, manifest.round, rounds)

    def _load(self, manifest: Manifest, kept: list[Path]) -> Tree:
        communicator = self._communicator
        content = b""
        with communicator.failing_together(), writing_to(self._folder):
            if communicator.is_leader:
                files.prune(self._folder, kept)
                content = (self._folder / manifest.server.name).read_bytes()
        tensor = torch.frombuffer(bytearray(content or manifest.server.size), dtype=torch.uint8)
        self._carry([(file, 0, rank) for rank in self._remote_ranks for file in manifest.shards])
        self._saved = set(manifest.shards)
        rank, ranks = communicator.rank, communicator.world_size
        self._store.adopt(manifest.shards, lambda client: client % ranks == rank, pinned=self._sees_run)
        state = files.unpacked(manifest.state, communicator.from_leader(tensor).numpy().tobytes(), communicator.device)
        if metrics := manifest.metrics:
            state["metrics"] = communicator.json_from_leader(lambda: self._history.restore(metrics))
        return state | {"settings": manifest.identity["settings"]}

    def _carry(self, journeys: list[tuple[Sealed, int, int]]) -> None:
        """Copy each file from one rank's disk to another's."""
        communicator, folder = self._communicator, self._store.folder
        for file, source, target in journeys:
            if communicator.rank == source:
                content = torch.frombuffer(bytearray((folder / file.name).read_bytes()), dtype=torch.uint8)
                communicator.exchange({target: content}, {})
            elif communicator.rank == target:
                content = torch.empty(file.size, dtype=torch.uint8)
                communicator.exchange({}, {source: content})
            with communicator.failing_together(), writing_to(folder):
                if communicator.rank == target:
                    folder.mkdir(exist_ok=True)
                    write_sealed(folder / file.name, [content.numpy().data])
                    make_durable(folder / file.name)
