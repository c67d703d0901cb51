"""From a classifier's outputs to what the user is told. `predict` runs this, and `export` traces it."""

from torch import Tensor

from fedminimax.runs.storage.saved import SavedDecision, SavedModel
from fedminimax.tasks.scoring import logit


def answers(model: SavedModel, outputs: Tensor) -> dict[str, Tensor]:
    """`prediction` is an index into `prediction_names`. Of several labels, each has its own `score_LABEL` and so on."""
    if model.multilabel:
        labels = zip(model.multilabel.items(), outputs.unbind(-1), strict=True)
        return {f"{key}_{name}": x for (name, own), score in labels for key, x in _decided(score, own).items()}
    if model.outcomes > 2:
        probabilities = outputs[:, : model.outcomes].softmax(-1)
        return {"prediction": probabilities.argmax(-1), "score": probabilities.amax(-1), "probabilities": probabilities}
    return _decided(logit(outputs), model.decision)


def _decided(score: Tensor, decision: SavedDecision | None) -> dict[str, Tensor]:
    """The score is the log-odds, because probabilities saturate and tie."""
    if decision is None:
        return {"score": score}
    probability = (decision.slope * score + decision.intercept).sigmoid()
    return {"score": score, "probability": probability, "prediction": (probability >= decision.threshold).long()}


def prediction_names(model: SavedModel) -> list[str]:
    """For two sides, the negative comes first. A side of several labels is named after what it is not."""
    if model.outcomes > 2 or model.decision is None:
        return list(model.classes)
    positive = [str(label) for label in model.decision.positive]
    match [label for label in model.classes if label not in positive], positive:
        case [no], [yes]:
            return [no, yes]
        case _, [yes]:
            return [f"not {yes}", yes]
        case [no], _:
            return [no, f"not {no}"]
    return ["negative", "positive"]


def clear_of(names: list[str], ours: list[str]) -> dict[str, str]:
    """New names for columns that clash with ours. Spreadsheets and databases ignore case, so this does too."""
    reserved = {name.lower() for name in ours}
    taken, renamed = reserved | {name.lower() for name in names}, {}
    for name in (name for name in names if name.lower() in reserved):
        renamed[name] = name
        while renamed[name].lower() in taken:
            renamed[name] = f"input_{renamed[name]}"
        taken.add(renamed[name].lower())
    return renamed
