"""Receiving the sites: the first exchange with each, and the wait until enough of them are here."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from fedminimax.config.data_kinds import AT_SITES
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_manager import ClientManager
from fedminimax.sites.coordinator.client_proxy import ClientProxy, Talk, instruction
from fedminimax.sites.coordinator.dispatcher import SECONDS_BEFORE_TELLING
from fedminimax.sites.wire import MalformedError
from fedminimax.utils.text import counted, some
from fedminimax.version import __version__

Proxies = dict[str, ClientProxy]


class Reception:
    def __init__(self, manager: ClientManager, start: Mapping[str, Tensor]) -> None:
        """`start` has the file of the model that a study starts from or validates, if there is one."""
        self._manager, self._start = manager, start
        self._keys: dict[str, bytes] = {}
        self._last_call = math.inf

    def announce(self) -> None:
        invited = self._manager.invited()
        self._manager.journal.say(f"Waiting for {counted(len(invited), 'site')}: {some(sorted(invited))}.")

    def hear(self, proxy: ClientProxy) -> None:
        proxy.greeting = proxy.hello()
        if proxy.kind not in AT_SITES.values():
            raise MalformedError("an unknown kind of data")

    def open(
        self, proxy: ClientProxy, study: pb.Study, has_masks: bool, known: Sequence[pb.Feature] = ()
    ) -> Talk[pb.Answer]:
        """Put the study to a site, and return its answer. `known` are the columns that the others have agreed on."""
        manager, name, hello = self._manager, proxy.name, proxy.greeting
        if has_masks:
            is_new = len(hello.key) == len(hello.connection_key) == masks.KEY_BYTES
            self.require(proxy, "" if is_new else f"{name} runs a release with weaker masks, or none. Upgrade it.")
            self._keys = self._keys | {name: hello.key}
        invited = manager.invited()
        keys = [pb.Member(name=site, key=self._keys.get(site)) for site in invited if has_masks]
        start = self._start if study.HasField("start") else {}
        opening = instruction(start, study=study, release=__version__, roster=keys, sites=len(invited), known=known)
        answer = (yield from proxy.call(opening)).message
        manager.journal.note(name, "has joined", f"{len(manager.proxies())} of {len(invited)} are here", warning=False)
        return answer

    def enlist(self, proxy: ClientProxy, rows: int) -> None:
        """Put a site on the roster of the masked sums."""
        hello = proxy.greeting
        member = pb.Member(name=proxy.name, key=hello.key, rows=rows, shares_figures=hello.shares_figures)
        self._manager.enlist(member)
        proxy.member = member

    def require(self, proxy: ClientProxy, mismatch: str) -> None:
        if mismatch:
            raise self._manager.dismiss(proxy, mismatch)

    def gather(self, told: Callable[[ClientProxy], object], mismatches: Callable[[Proxies], dict[str, str]]) -> Proxies:
        """The sites that have told something, once there are enough and they agree. The others may try again."""
        manager, rules, tell_at = self._manager, self._manager.rules, math.inf
        missing: list[str] = []
        while True:
            invited, connected, now = manager.invited(), manager.proxies(), time.monotonic()
            proxies = {name: connected[name] for name in sorted(connected) if told(connected[name])}
            if proxies and len(proxies) >= (rules.quorum or len(invited)):
                self._last_call = min(self._last_call, now + rules.join_time)
                awaited = (
                    invited if now < self._last_call else connected if now < self._last_call + rules.deadline else {}
                )
                if awaited.keys() <= proxies.keys():
                    if not (found := mismatches(proxies)):
                        return proxies
                    for name, mismatch in found.items():
                        manager.dismiss(proxies[name], mismatch)
            if (absent := sorted(invited.keys() - proxies.keys())) != missing:
                missing, tell_at = absent, now + SECONDS_BEFORE_TELLING
            if proxies and missing and now >= tell_at:
                hint = "" if rules.quorum else " To start with fewer sites, give --quorum and --join-time."
                manager.journal.say(f"Still waiting for {some(missing)}.{hint}")
                tell_at = math.inf
            manager.wait()
