"""Greeting each site that connects, and reaching the agreement with those that are there at the start."""

import math
import secrets
import time
from collections.abc import Callable
from functools import cache, partial

from fedminimax.config import migrations
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.data.schema import Summary
from fedminimax.data.summaries.differences import kind_mismatches
from fedminimax.data.summaries.pooling import commonest, pooling_for
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import checked_layout_in, digest_of, pooling_of
from fedminimax.sites.coordinator import planning
from fedminimax.sites.coordinator.client_proxy import ClientProxy, Talk, instruction
from fedminimax.sites.coordinator.dispatcher import SECONDS_BEFORE_TELLING, Dispatcher
from fedminimax.sites.coordinator.kept_summary import KeptSummary, forget_summary
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum
from fedminimax.sites.coordinator.summary_sum import after_census, pooled_plan
from fedminimax.sites.summaries import checked_summary_in
from fedminimax.sites.terms import Terms, extended
from fedminimax.sites.wire import MalformedError
from fedminimax.utils.text import counted, some
from fedminimax.version import __version__

Proxies = dict[str, ClientProxy]

CELLS_FOR_A_COLUMN = 64


class Handshake:
    def __init__(self, dispatcher: Dispatcher, terms: Callable[[str], Terms], agreement: pb.Agreement | None) -> None:
        """`terms` gives those for a kind of data. `agreement` is that of a run that goes on."""
        self._dispatcher, self._manager, self._terms = dispatcher, dispatcher.manager, cache(terms)
        self.sums, self._id = SecureSum(dispatcher), secrets.token_hex(16)
        # Replaced as it grows and never changed, since the sites' threads read it.
        self._agreement, self._is_resumed = agreement, agreement is not None
        self._model = ""
        self._last_call = math.inf
        self._keys: dict[str, bytes] = {}
        self._outlines: dict[str, Summary] = {}

    @property
    def has_begun(self) -> bool:
        """Whether there is a study on disk, which a restart would go on with."""
        return self._is_resumed or bool(self._model)

    def agree(self, check: Callable[[pb.Agreement], None]) -> pb.Agreement:
        """Wait for the sites, and settle the kind of data, the columns, the classes and the encoding.

        `check` may refuse the study once the data's layout is known, before any site has told its summary.
        """
        if not self._agreement:
            invited = self._manager.invited()
            self._manager.journal.say(f"Waiting for {counted(len(invited), 'site')}: {some(sorted(invited))}.")
            proxies = self._gather(lambda proxy: proxy.layout, self._layout_mismatches)
            draft = self._draft(proxies)[1]
            check(draft)
            layouts = {name: proxy.layout for name, proxy in proxies.items() if proxy.layout}
            for warning in pooling_of(draft, self._terms(draft.kind).data).layout_warnings(layouts):
                self._manager.journal.say(warning, warning=True)
            self._agreement = draft
            self._manager.wake_all()
            proxies = self._gather(lambda proxy: proxy.summary, lambda told: kind_mismatches(_summaries(told)))
            sites, terms = list(self._manager.invited()), self._terms(draft.kind)
            if terms.has_masks:
                self._agreement, warnings = self._pooled(draft, proxies, terms), list[str]()
            else:
                self._agreement, warnings = planning.with_plan(draft, sites, _summaries(proxies), terms)
            for warning in warnings:
                self._manager.journal.say(warning, warning=True)
        return self._agreement

    def admit(self, model: str) -> None:
        """From now on the sites get the plan, and must arrive at a model with this digest."""
        agreed = self._agreement
        assert agreed is not None
        study = extended(agreed.study, self._terms(agreed.kind).study)
        self.sums.agreement = digest_of(study, agreed.survey, agreed.plan)
        if not self._is_resumed:
            forget_summary(self._manager.federation().folder)
        self._model = model
        self._manager.wake_all()

    def greet(self, proxy: ClientProxy) -> Talk[None]:
        """In the site's thread. A site that comes late, or comes back, takes the same steps without waiting."""
        proxy.greeting = hello = proxy.hello()
        manager, name, kind = self._manager, proxy.name, hello.kind
        if kind not in AT_SITES.values():
            raise MalformedError("an unknown kind of data")
        agreed = self._agreement
        if agreed:
            self._require(proxy, self._why_not(proxy, agreed))
        terms = self._terms(kind)
        if terms.has_masks:
            is_new = len(hello.key) == len(hello.connection_key) == masks.KEY_BYTES
            self._require(proxy, "" if is_new else f"{name} runs a release with weaker masks, or none. Upgrade it.")
            self._keys = self._keys | {name: hello.key}
        study = extended(agreed.study, terms.study) if agreed else self._study(terms)
        keys = [pb.Member(name=site, key=self._keys.get(site)) for site in manager.invited() if terms.has_masks]
        opening = instruction(study=study, release=__version__, roster=keys)
        proxy.layout = layout = checked_layout_in((yield from proxy.call(opening)).message.layout, kind)
        manager.journal.note(
            name, "has joined", f"{len(manager.proxies())} of {len(manager.invited())} are here", warning=False
        )
        manager.changed.set()

        agreed = proxy.wait_for(lambda: self._agreement)
        self._require(proxy, self._why_not(proxy, agreed))
        pooling = pooling_of(agreed, terms.data)
        self._require(proxy, pooling.mismatch(name, layout, "the study"))
        told = (yield from proxy.call(instruction(survey=agreed.survey))).message.summary
        summary = checked_summary_in(told, pooling, is_outline=terms.has_masks)
        if terms.has_masks:
            member = pb.Member(name=name, key=hello.key, rows=summary.sizes[0], shares_figures=hello.shares_figures)
            manager.enlist(member)
            self._outlines[name] = summary
            proxy.member = member
        proxy.summary = summary
        manager.changed.set()

        agreed = yield from self._dispatcher.serve_until(proxy, lambda: self._agreement if self._model else None)
        self._require(proxy, self._why_not(proxy, agreed))
        self._require(proxy, planning.plan_mismatch(name, summary, agreed.plan, agreed.founders.get(name), pooling))
        if (yield from proxy.call(instruction(plan=agreed.plan))).message.ready.model != self._model:
            raise manager.dismiss(
                proxy, f"{name} builds another model than the coordinator. Use the same code, --init and releases."
            )

    def _study(self, terms: Terms) -> pb.Study:
        return pb.Study(settings=terms.study.settings, given=terms.study.given, id=self._id)

    def _pooled(self, draft: pb.Agreement, proxies: Proxies, terms: Terms) -> pb.Agreement:
        """With the plan that the sum of the sites' summaries gives."""
        # Sites whose summaries were added up before a restart can be added up only with the same others.
        before = max((list(proxy.greeting.pooled_with) for proxy in proxies.values()), key=len)
        outlines = {name: self._outlines[name] for name in proxies}
        add_up = partial(self._add_up, draft, before, proxies, terms)
        return pooled_plan(draft, terms, self._manager, outlines, before, add_up)

    def _add_up(self, draft: pb.Agreement, before: list[str], proxies: Proxies, terms: Terms) -> KeptSummary:
        columns = len(draft.survey.layout.names) + len(pooling_of(draft, terms.data).input_names)
        cells = CELLS_FOR_A_COLUMN * max(4, columns) * (1 if terms.has_census else 8)
        asked, body = before or list(proxies), {"pool": pb.Pool()}
        question = Question(masks.SUMMARY, 0, asked, {}, lambda _: body, kind="summary", cells=cells, members=before)
        self.sums.agreement = digest_of(draft.study, draft.survey)
        total = self.sums.total(after_census(self.sums, question) if terms.has_census else question)
        self.sums.sizes.clear()
        outlines = {name: self._outlines[name] for name in total.answers}
        return KeptSummary.of(terms, outlines, total.addend.entries)

    def _require(self, proxy: ClientProxy, mismatch: str) -> None:
        if mismatch:
            raise self._manager.dismiss(proxy, mismatch)

    def _why_not(self, proxy: ClientProxy, agreed: pb.Agreement) -> str:
        if agreed.plan.sites and proxy.name not in agreed.plan.sites:
            return f"{proxy.name} was invited after the study began. It can take part in the next one."
        return _other_kind(proxy, "the study", agreed.kind)

    def _draft(self, proxies: Proxies) -> tuple[str, pb.Agreement]:
        """A site whose data is laid out as that of most, and the agreement so far."""
        kind = proxies[commonest({name: proxy.kind for name, proxy in proxies.items()})].kind
        layouts = {name: proxy.layout for name, proxy in proxies.items() if proxy.layout and proxy.kind == kind}
        terms = self._terms(kind)
        usual, found = pooling_for(kind).survey_of(layouts, terms.data)
        survey = pb.Survey(layout=vars(found.layout), elsewhere=found.elsewhere)
        return usual, pb.Agreement(
            format=migrations.AGREEMENT.number, kind=kind, study=self._study(terms), survey=survey
        )

    def _layout_mismatches(self, proxies: Proxies) -> dict[str, str]:
        usual, draft = self._draft(proxies)
        pooling = pooling_of(draft, self._terms(draft.kind).data)
        found = {
            name: _other_kind(proxy, usual, draft.kind) or pooling.mismatch(name, proxy.layout, usual)
            for name, proxy in proxies.items()
            if proxy.layout
        }
        return {name: mismatch for name, mismatch in found.items() if mismatch}

    def _gather(
        self, told: Callable[[ClientProxy], object], mismatches: Callable[[Proxies], dict[str, str]]
    ) -> Proxies:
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


def _summaries(proxies: Proxies) -> dict[str, Summary]:
    return {name: proxy.summary for name, proxy in proxies.items() if proxy.summary}


def _other_kind(proxy: ClientProxy, usual: str, kind: str) -> str:
    if proxy.kind == kind:
        return ""
    return f"{proxy.name} has {proxy.kind} data, and {usual} has {kind} data. Check its --dataset."
