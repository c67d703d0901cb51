"""Greeting each site that connects, and reaching the agreement with those that are there at the start."""

import secrets
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from fedminimax.config.catalog import is_hub_name
from fedminimax.config.privacy import covers_statistics
from fedminimax.data.schema import Summary
from fedminimax.data.summaries.differences import kind_mismatches
from fedminimax.data.summaries.pooling import commonest, pooling_for
from fedminimax.errors import InputError
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import checked_layout_in, digest_of, format_for, pooling_of
from fedminimax.sites.coordinator import planning
from fedminimax.sites.coordinator.client_proxy import ClientProxy, Talk, instruction
from fedminimax.sites.coordinator.dispatcher import Dispatcher
from fedminimax.sites.coordinator.kept_summary import KeptSummary, forget_summary
from fedminimax.sites.coordinator.reception import Proxies, Reception
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum
from fedminimax.sites.coordinator.summary_sum import after_census, pooled_plan
from fedminimax.sites.start import start_of
from fedminimax.sites.summaries import checked_summary_in
from fedminimax.sites.terms import Terms, extended
from fedminimax.training import forecast

CELLS_FOR_A_COLUMN = 64


class Handshake:
    def __init__(
        self, dispatcher: Dispatcher, terms: Callable[[str], Terms], agreement: pb.Agreement | None, init: str = ""
    ) -> None:
        """`terms` gives those for a kind of data. `agreement` is that of a run that goes on.

        A file that `init` names is sent to the sites.
        """
        self._dispatcher, self._manager, self._terms = dispatcher, dispatcher.manager, cache(terms)
        self.sums, self._id = SecureSum(dispatcher), secrets.token_hex(16)
        # Replaced as it grows and never changed, since the sites' threads read it.
        self._agreement, self._is_resumed = agreement, agreement is not None
        self._model = ""
        self._start: pb.Start | None = None
        tensors: dict[str, Tensor] = {}
        if init and not is_hub_name(init):
            self._start, tensors = start_of(Path(init))
        if agreement and self._start and agreement.study.start.sha256 not in ("", self._start.sha256):
            raise InputError(f"{init} has changed since this study started from it. Restore it.")
        self._reception = Reception(self._manager, tensors)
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
            self._reception.announce()
            proxies = self._reception.gather(lambda proxy: proxy.layout, self._layout_mismatches)
            draft = self._draft(proxies)[1]
            check(draft)
            layouts = {name: proxy.layout for name, proxy in proxies.items() if proxy.layout}
            of_layouts = pooling_of(draft, self._terms(draft.kind).data).layout_warnings(layouts)
            privacy, rows = self._terms(draft.kind).data.privacy, [proxy.all_rows for proxy in proxies.values()]
            if covers_statistics(privacy) and all(rows):
                self._manager.journal.say(forecast.for_rows(privacy, len(rows), sum(rows)))
            self._agreement = draft
            self._manager.wake_all()
            proxies = self._reception.gather(
                lambda proxy: proxy.summary, lambda told: kind_mismatches(_summaries(told))
            )
            sites, terms = list(self._manager.invited()), self._terms(draft.kind)
            if terms.has_masks:
                self._agreement, warnings = self._pooled(draft, proxies, terms), list[str]()
            else:
                self._agreement, warnings = planning.with_plan(draft, sites, _summaries(proxies), terms)
            self._agreement.warnings.extend([*of_layouts, *warnings])
            for warning in self._agreement.warnings:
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
        manager, reception, name = self._manager, self._reception, proxy.name
        reception.hear(proxy)
        agreed = self._agreement
        if agreed:
            reception.require(proxy, self._why_not(proxy, agreed))
        terms = self._terms(proxy.kind)
        study = extended(agreed.study, terms.study) if agreed else self._study(terms)
        answer = yield from reception.open(proxy, study, terms.has_masks, agreed.plan.features if agreed else ())
        proxy.all_rows = answer.rows
        proxy.layout = layout = checked_layout_in(answer.layout, proxy.kind)
        manager.changed.set()

        agreed = proxy.wait_for(lambda: self._agreement)
        reception.require(proxy, self._why_not(proxy, agreed))
        pooling = pooling_of(agreed, terms.data)
        reception.require(proxy, pooling.mismatch(name, layout, "the study"))
        told = (yield from proxy.call(instruction(survey=agreed.survey))).message.summary
        summary = checked_summary_in(told, pooling, is_outline=terms.has_masks)
        if terms.has_masks:
            self._outlines[name] = summary
            reception.enlist(proxy, summary.sizes[0])
        proxy.summary = summary
        manager.changed.set()

        agreed = yield from self._dispatcher.serve_until(proxy, lambda: self._agreement if self._model else None)
        reception.require(proxy, self._why_not(proxy, agreed))
        reception.require(proxy, planning.plan_mismatch(name, summary, agreed.plan, agreed.founders.get(name), pooling))
        if (yield from proxy.call(instruction(plan=agreed.plan))).message.ready.model != self._model:
            raise manager.dismiss(
                proxy, f"{name} builds another model than the coordinator. Use the same code, --init and releases."
            )

    def _study(self, terms: Terms) -> pb.Study:
        return pb.Study(settings=terms.study.settings, given=terms.study.given, id=self._id, start=self._start)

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
        study = self._study(terms)
        return usual, pb.Agreement(format=format_for(study), kind=kind, study=study, survey=survey)

    def _layout_mismatches(self, proxies: Proxies) -> dict[str, str]:
        usual, draft = self._draft(proxies)
        pooling = pooling_of(draft, self._terms(draft.kind).data)
        found = {
            name: _other_kind(proxy, usual, draft.kind) or pooling.mismatch(name, proxy.layout, usual)
            for name, proxy in proxies.items()
            if proxy.layout
        }
        return {name: mismatch for name, mismatch in found.items() if mismatch}


def _summaries(proxies: Proxies) -> dict[str, Summary]:
    return {name: proxy.summary for name, proxy in proxies.items() if proxy.summary}


def _other_kind(proxy: ClientProxy, usual: str, kind: str) -> str:
    if proxy.kind == kind:
        return ""
    return f"{proxy.name} has {proxy.kind} data, and {usual} has {kind} data. Check its --dataset."
