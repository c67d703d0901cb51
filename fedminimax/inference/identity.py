"""Which model an evaluation has judged. A folder's name does not tell, since its run may go on or be overwritten."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedminimax.config.model_files import model_of
from fedminimax.errors import InputError
from fedminimax.runs.storage.saved import own_models_in, read_model_file
from fedminimax.utils.digest import digest

# The facts of a model file that its predictions depend on.
PREDICTING = ("encoding", "decision", "findings")


def model_digest(path: Path) -> str:
    """Return a name for what the model file predicts. It stays the same when the run writes that model again."""
    weights, facts = read_model_file(path)
    settled = json.dumps([facts.get(name) for name in PREDICTING], sort_keys=True)
    return digest(settled, *(weights[name].double() for name in sorted(weights)))


def check_evaluation(judged: Mapping[str, Any], folder: Path, run: Path) -> list[str]:
    """Refuse the evaluation in `folder` unless it is of the model that `run` delivers, and return any warnings."""
    if judged.get("client") is not None:
        raise InputError(
            f"{folder} is of the own model of {judged['client']}, and a card is of the shared one. Evaluate "
            f"{model_of(run)} without --client, and give that folder."
        )
    fix = f"Evaluate {model_of(run) if own_models_in(run) else run}, and give that folder."
    if "model_digest" in judged:
        if judged["model_digest"] != model_digest(model_of(run)):
            raise InputError(f"{folder} is of another model than {run} now delivers. {fix}")
        return []
    if Path(judged["model"]).parent.resolve().name != run.resolve().name:
        raise InputError(f"{folder} is of the model {judged['model']}. {fix}")
    return ["this evaluation does not name its model's weights, so it may be of an earlier round. Evaluate anew."]
