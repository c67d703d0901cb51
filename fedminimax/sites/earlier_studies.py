"""The migration of an agreement that an earlier release stored. Both ends apply it, so they still agree."""

import json
import math

from fedminimax.data.labels import affirmative
from fedminimax.sites import protocol_pb2 as pb


def upgrade(agreement: pb.Agreement) -> None:
    """Name the positive label of a study that began when that was the rarer one, even of no and yes.

    Such a study has no `scaling`. The file's format does not tell, since a later release may have written it again.
    """
    settings, classes = agreement.study.settings, agreement.plan.classes
    if "scaling" in settings or json.loads(settings.get("positive", "[]")):
        return
    is_auc = json.dumps("auc") in (settings.get("task"), settings.get("base_task"))
    if (is_auc or agreement.kind == "table") and affirmative([label.name for label in classes]):
        rarer = min(reversed(classes), key=lambda label: label.train or math.inf)
        settings["positive"] = json.dumps([rarer.name])
