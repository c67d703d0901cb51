"""A site's own account of ε. It counts what the site has really sent, whatever the coordinator counts.

Every computation gets noise of its own, from a key that is never stored. A request that comes again, as after a
restart, gets the stored reply and costs nothing.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fedminimax.config import migrations
from fedminimax.errors import InputError
from fedminimax.privacy.accounting import Releases
from fedminimax.privacy.budget import Budget
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.privacy.secret import Secret
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.site.data_account import DataAccount
from fedminimax.sites.tensor_store import TensorStore
from fedminimax.utils.files import make_durable, write_atomically, writing_to

FILE = "privacy.json"


class Computed(NamedTuple):
    # The reply's tensors, and the site's new state if it has one.
    tensors: Mapping[str, Tensor]
    gradients: int
    reports: dict[str, float]
    releases: Releases


class PrivacyAccountant:
    def __init__(
        self, folder: Path, budget: Budget, client: int, spec: PrivacySpec, allowed: float, of_data: DataAccount
    ) -> None:
        """`spec` is the study's. `allowed` is the site's own --epsilon, or 0 if it gave none."""
        self._path, self._seed, self._budget, self._client = folder / FILE, spec.privacy_seed, budget, client
        wanted, self._of_data, self._delta = spec.epsilon, of_data, spec.delta
        self._replies = TensorStore(folder / "replies")
        blank: dict[str, Any] = {"format": migrations.ACCOUNT.number, "counts": {}, "replies": {}, "latest": [-1, []]}
        self._account = self._read() or blank | {"epsilon": wanted, "multipliers": budget.multipliers}
        # The limit is the one with which the site joined, and only the site can raise it.
        self._account["epsilon"] = self._limit = allowed or self._account["epsilon"]
        if wanted > self._limit:
            raise RefusalError(
                f"the study now wants ε = {wanted:g}, and the site joined at {self._limit:g}. "
                f"To allow it, give join --epsilon {wanted:g}."
            )
        budget.multipliers = self._account["multipliers"]
        of_data.charge(self.spent(), spec.delta)
        self._write()

    def spent(self, more: Releases | None = None) -> float:
        return self._budget.cost(self._client, self._counts(more or {}))

    def release(self, ask: pb.Ask, request: str, compute: Callable[[], Computed]) -> Computed:
        """`request` is a digest of all that the computation depends on."""
        account = self._account
        if (known := account["replies"].get(request)) and (stored := self._replies.read(request)) is not None:
            return Computed(stored, known["gradients"], known["reports"], {})
        self._budget.secret = Secret(self._seed if self._is_first_at(ask) else "")
        computed = compute()
        if self.spent(computed.releases) > self._limit:
            raise RefusalError(
                f"this site has spent ε = {self.spent():.3g}, and the reply would take it past its {self._limit:g}. "
                "To go on, give join a larger --epsilon."
            )
        self._of_data.charge(self.spent(computed.releases), self._delta)
        # The reply counts once the account names it, and is sent only then.
        self._replies.write(request, computed.tensors)
        account["counts"] = self._counts(computed.releases)
        account["replies"] = {
            name: each for name, each in account["replies"].items() if each["round"] >= ask.kept_round
        }
        account["replies"][request] = {"round": ask.round, "gradients": computed.gradients, "reports": computed.reports}
        self._write()
        self._replies.keep_only(account["replies"])
        return computed

    def _is_first_at(self, ask: pb.Ask) -> bool:
        """Seeded noise goes by the round and phase, so it may serve each of them once."""
        round, phases = self._account["latest"]
        if ask.round < round or (ask.round == round and ask.phase in phases):
            return False
        self._account["latest"] = [ask.round, [*phases, ask.phase] if ask.round == round else [ask.phase]]
        return True

    def _counts(self, more: Releases) -> dict[int, int]:
        return Counter({int(kind): count for kind, count in self._account["counts"].items()}) + Counter(more)

    def _read(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        try:
            account = json.loads(self._path.read_bytes())
            version = account["format"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self._path} is damaged, so the ε that was spent is unknown. Restore it.") from None
        return {"format": version} | migrations.ACCOUNT.read(account, self._path)

    def _write(self) -> None:
        with writing_to(self._path.parent):
            write_atomically(self._path, json.dumps(self._account).encode(), locked=True)
            make_durable(self._path.parent)
