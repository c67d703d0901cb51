"""The migration of a study that an earlier release began. Both ends apply it, so they still agree."""

import json
import math
from collections.abc import Mapping

from fedminimax.data.labels import affirmative


def settings_as_begun(settings: Mapping[str, str], kind: str, training_rows: Mapping[str, int]) -> dict[str, str]:
    """Name the positive label of a study that began when that was the rarer one, even of no and yes.

    Settings are JSON texts, and the rows are by class. Such a study has no `scaling`. Its file's format does not tell,
    since a later release may have written it again.
    """
    if "scaling" in settings or json.loads(settings.get("positive", "[]")):
        return {}
    is_auc = json.dumps("auc") in (settings.get("task"), settings.get("base_task"))
    if not ((is_auc or kind == "table") and affirmative(list(training_rows))):
        return {}
    rarer = min(reversed(list(training_rows)), key=lambda label: training_rows[label] or math.inf)
    return {"positive": json.dumps([rarer])}
