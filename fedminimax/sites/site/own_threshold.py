"""The shared model as a site calibrates it on its own rows. None of this leaves the site."""

import json
from collections.abc import Sequence
from typing import Any

from fedminimax.config import migrations
from fedminimax.config.model_files import OWN_THRESHOLD
from fedminimax.metrics.binary import Decision
from fedminimax.runs.storage.private_part import keep_apart
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.site.work import Work
from fedminimax.statistics.statistic import HeldOut
from fedminimax.tasks.evaluator import report_of


def keep_own_threshold(work: Work, folder: SiteFolder, pooled: Sequence[Decision | None], round: int) -> dict[str, Any]:
    """Fit and save the site's decisions for the model that its task holds, and return their part of the report."""
    task, held_out = work.task, work.rows.held_out()
    own = task.decisions_at_site(pooled, held_out.validation)
    if not held_out.validation or not any(own) or round == folder.round_without_own_threshold:
        return {}
    facts = {"format": migrations.OWN_THRESHOLD.number, "round": round, **task.facts_of(own)}
    content = json.dumps(facts, indent=2).encode() + b"\n"
    if task.config.dp == "none":
        folder.write(OWN_THRESHOLD, content)
    else:
        keep_apart(folder.private, OWN_THRESHOLD, content)
    report = report_of(task, HeldOut(held_out.test), own)
    kept = {name: report[name] for name in ("test", "threshold", "labels") if name in report}
    return {"own_threshold": {"fitted_on": held_out.validation.rows, **kept}}
