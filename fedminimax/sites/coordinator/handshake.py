"""Greeting each site that connects, and reaching the agreement with those that are there at the start."""

import math
import time
from collections.abc import Callable

from fedminimax.config import Config
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.privacy import covers_statistics
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.agreement import FORMAT
from fedminimax.sites.coordinator import matching, planning
from fedminimax.sites.coordinator.client_manager import Hub
from fedminimax.sites.coordinator.client_proxy import Line, Talk, order
from fedminimax.sites.coordinator.dispatcher import SECONDS_BEFORE_TELLING
from fedminimax.sites.wire import MalformedError
from fedminimax.utils.text import counted, some

Lines = dict[str, Line]


class Reception:
    def __init__(self, hub: Hub, config: Config, agreement: pb.Agreement | None) -> None:
        """`agreement` is that of a run that goes on."""
        self._hub, self.config = hub, config
        # Replaced as it grows and never changed, since the sites' threads read it.
        self._agreement, self._is_resumed = agreement, agreement is not None
        self._model = ""
        self._last_call = math.inf

    @property
    def has_begun(self) -> bool:
        """Whether there is a study on disk, which a restart would go on with."""
        return self._is_resumed or bool(self._model)

    def agree(self) -> pb.Agreement:
        """Wait for the sites, and settle the kind of data, the columns, the classes and the encoding."""
        if not self._agreement:
            invited = self._hub.invited()
            self._hub.journal.say(f"Waiting for {counted(len(invited), 'site')}: {some(sorted(invited))}.")
            draft = self._draft(self._gather(lambda line: line.layout, self._layout_mismatches))[1]
            self.config, self._agreement = self._config_for(draft.kind), draft
            self._hub.wake_all()
            lines = self._gather(lambda line: line.summary, lambda lines: matching.kind_mismatches(_summaries(lines)))
            self._agreement = planning.with_plan(draft, list(self._hub.invited()), _summaries(lines), self.config)
            differences = planning.column_warnings(self._agreement, _summaries(lines))
            for warning in (*planning.label_warnings(self._agreement), *differences):
                self._hub.journal.say(warning, warning=True)
        return self._agreement

    def admit(self, model: str) -> None:
        """From now on the sites get the plan, and must arrive at a model with this digest."""
        self._model = model
        self._hub.wake_all()

    def greet(self, line: Line) -> Talk[None]:
        """In the site's thread. A site that comes late, or comes back, takes the same steps without waiting."""
        hub, name, kind = self._hub, line.name, line.hello().kind
        if kind not in AT_SITES.values():
            raise MalformedError("an unknown kind of data")
        line.kind, agreed = kind, self._agreement
        if agreed:
            self._require(line, self._why_not(line, agreed))
        study = terms.extended(agreed.study, self.config) if agreed else terms.study_of(self._config_for(kind))
        layout = (yield from line.call(order(study=study))).message.layout
        matching.check_layout(kind, layout)
        line.layout = layout
        hub.journal.note(name, "has joined", f"{len(hub.lines())} of {len(hub.invited())} are here", warning=False)
        hub.changed.set()

        agreed = line.wait_for(lambda: self._agreement)
        survey, config = agreed.survey, self.config
        self._require(line, self._why_not(line, agreed))
        self._require(line, matching.layout_mismatch(name, layout, "the study", survey, config))
        summary = (yield from line.call(order(survey=survey))).message.summary
        names = matching.purposes_in(survey, config).candidates if kind == "table" else ()
        matching.check_summary(summary, names, covers_statistics(config))
        line.summary = summary
        hub.changed.set()

        agreed = line.wait_for(lambda: self._agreement if self._model else None)
        self._require(line, self._why_not(line, agreed) or planning.plan_mismatch(name, summary, agreed))
        if (yield from line.call(order(plan=agreed.plan))).message.ready.model != self._model:
            raise hub.dismiss(
                line, f"{name} builds another model than the coordinator. Use the same code, --init and releases."
            )

    def _require(self, line: Line, mismatch: str) -> None:
        if mismatch:
            raise self._hub.dismiss(line, mismatch)

    def _why_not(self, line: Line, agreed: pb.Agreement) -> str:
        if agreed.plan.sites and line.name not in agreed.plan.sites:
            return f"{line.name} was invited after the study began. It can take part in the next one."
        return _other_kind(line, "the study", agreed.kind)

    def _config_for(self, kind: str) -> Config:
        return self.config.replace(dataset=f"{kind}-at-sites")

    def _draft(self, lines: Lines) -> tuple[str, pb.Agreement]:
        """A site whose data is laid out as that of most, and the agreement so far."""
        kind = lines[matching.commonest({name: line.kind for name, line in lines.items()})].kind
        layouts = {name: line.layout for name, line in lines.items() if line.layout and line.kind == kind}
        config = self._config_for(kind)
        usual, survey = matching.usual_survey(kind, layouts, config)
        return usual, pb.Agreement(format=FORMAT, kind=kind, study=terms.study_of(config), survey=survey)

    def _layout_mismatches(self, lines: Lines) -> dict[str, str]:
        usual, draft = self._draft(lines)
        config = self._config_for(draft.kind)
        found = {
            name: _other_kind(line, usual, draft.kind)
            or matching.layout_mismatch(name, line.layout, usual, draft.survey, config)
            for name, line in lines.items()
            if line.layout
        }
        return {name: mismatch for name, mismatch in found.items() if mismatch}

    def _gather(self, told: Callable[[Line], object], mismatches: Callable[[Lines], dict[str, str]]) -> Lines:
        """The sites that have told something, once there are enough and they agree. The others may try again."""
        hub, rules, tell_at = self._hub, self._hub.rules, math.inf
        missing: list[str] = []
        while True:
            invited, connected, now = hub.invited(), hub.lines(), time.monotonic()
            lines = {name: connected[name] for name in sorted(connected) if told(connected[name])}
            if lines and len(lines) >= (rules.quorum or len(invited)):
                self._last_call = min(self._last_call, now + rules.join_time)
                awaited = (
                    invited if now < self._last_call else connected if now < self._last_call + rules.deadline else {}
                )
                if awaited.keys() <= lines.keys():
                    if not (found := mismatches(lines)):
                        return lines
                    for name, mismatch in found.items():
                        hub.dismiss(lines[name], mismatch)
            if (absent := sorted(invited.keys() - lines.keys())) != missing:
                missing, tell_at = absent, now + SECONDS_BEFORE_TELLING
            if lines and missing and now >= tell_at:
                hint = "" if rules.quorum else " To start with fewer sites, give --quorum and --join-time."
                hub.journal.say(f"Still waiting for {some(missing)}.{hint}")
                tell_at = math.inf
            hub.wait()


def _summaries(lines: Lines) -> dict[str, pb.Summary]:
    return {name: line.summary for name, line in lines.items() if line.summary}


def _other_kind(line: Line, usual: str, kind: str) -> str:
    return f"{line.name} has {line.kind} data, and {usual} has {kind} data. Check its --dataset." * (line.kind != kind)
