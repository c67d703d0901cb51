"""The sites that are connected."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_proxy import AdjournedError, ClientProxy, DismissedError
from fedminimax.sites.coordinator.journal import Journal
from fedminimax.sites.invitations import REGISTER, Federation

SECONDS_BETWEEN_LOOKS = 0.25


class Rules(NamedTuple):
    # How many answers a phase needs; 0 is all that were asked for.
    quorum: int
    # Seconds: how long a phase, and the start, wait for the sites beyond the quorum.
    deadline: float
    join_time: float
    # Whether a finished study waits that long for sites that have had its model, too.
    hands_out_again: bool = False


class ClientManager:
    """The training thread and the sites' threads all use it."""

    def __init__(self, federation: Federation, rules: Rules) -> None:
        self.rules, self.journal = rules, Journal()
        self.changed = threading.Event()
        self._federation, self._register_version = federation, (0, 0)
        self._lock = threading.RLock()
        self._lines: dict[str, ClientProxy] = {}
        self._replaced: dict[str, ClientProxy] = {}
        self._ending: Exception | None = None
        self._members: dict[str, pb.Member] = {}
        # For `fedminimax status`: the run's folder, and the time and round of each site's last reply, and its ε.
        self.folder = ""
        self.news: dict[str, dict[str, float]] = {}

    def invited(self) -> dict[str, str]:
        """Each site's fingerprint, as the register now stands. A site that was revoked meanwhile is turned away."""
        with self._lock, suppress(OSError, InputError):
            found = (self._federation.folder / REGISTER).stat()
            if (version := (found.st_ino, found.st_mtime_ns)) != self._register_version:
                before, self._federation = self._federation, Federation.read(self._federation.folder)
                self._register_version = version
                for name, proxy in self.proxies().items():
                    if before.sites.get(name) != self._federation.sites.get(name):
                        self.dismiss(proxy, "the invitation is revoked.")
        return self._federation.sites

    def federation(self) -> Federation:
        self.invited()
        return self._federation

    def enlist(self, member: pb.Member) -> None:
        with self._lock:
            self._members[member.name] = member

    def roster(self) -> list[pb.Member]:
        """Each site that has told its key, also if it has left since."""
        with self._lock:
            return [self._members[name] for name in sorted(self._members)]

    def note_news(self, name: str, **news: float) -> None:
        self.news[name] = self.news.get(name, {}) | news

    def proxies(self) -> dict[str, ClientProxy]:
        with self._lock:
            return dict(self._lines)

    def wait(self) -> None:
        """Until something may have changed."""
        self.changed.wait(SECONDS_BETWEEN_LOOKS)
        self.changed.clear()

    def wake_all(self) -> None:
        for proxy in self.proxies().values():
            proxy.wake()

    def dismiss(self, proxy: ClientProxy, reason: str, quietly: bool = False) -> DismissedError:
        if self._remove(proxy) and not quietly:
            self.journal.note(proxy.name, "is turned away", reason)
        proxy.end(error := DismissedError(reason))
        return error

    def close(self, ending: AdjournedError | DismissedError) -> None:
        """Tell every site why the coordinator ends, also one that is only now connecting."""
        with self._lock:
            self._ending = ending
            for proxy in self.proxies().values():
                self._remove(proxy)
                proxy.end(ending)

    @contextmanager
    def connecting(self, proxy: ClientProxy) -> Iterator[None]:
        """After a reboot, a site's old connection may still seem alive. The newer one counts."""
        with self._lock:
            if self._ending:
                raise self._ending
            if older := self._lines.get(proxy.name):
                self.dismiss(older, "another process has joined with this invitation.", quietly=True)
                # The older one is told why once it listens. No site may tie up more threads than that.
                if oldest := self._replaced.get(proxy.name):
                    oldest.cut()
                self._replaced[proxy.name] = older
            self._lines[proxy.name] = proxy
        try:
            yield
        finally:
            proxy.release()
            # A site that only looks whether this is still its earlier study has not joined.
            if self._remove(proxy) and (proxy.layout or proxy.all_rows):
                self.journal.note(proxy.name, "has left", warning=False)

    def _remove(self, proxy: ClientProxy) -> bool:
        with self._lock:
            if found := self._lines.get(proxy.name) is proxy:
                del self._lines[proxy.name]
        self.changed.set()
        return found
