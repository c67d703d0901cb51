"""The words in which labels say yes, no or unknown."""

import re
from collections.abc import Sequence

from fedminimax.data.findings import UNKNOWN
from fedminimax.phrases import quoted, some

MARKS = {
    **dict.fromkeys(("1", "yes", "y", "true", "t", "positive", "pos", "present"), 1),
    **dict.fromkeys(("0", "no", "n", "false", "f", "negative", "neg", "absent"), 0),
    **dict.fromkeys(("-1", "unknown", "uncertain"), UNKNOWN),
}


def affirmative(classes: Sequence[str]) -> str:
    """Of two labels such as 0 and 1, −1 and 1, or no and yes, the one that says yes. Else empty."""
    words = [re.sub(r"^\+|\.0*$", "", name.lower()) for name in classes]
    marks = [0 if word == "-1" else MARKS.get(word) for word in words]
    return classes[marks.index(1)] if marks in ([0, 1], [1, 0]) else ""


def split_synonyms(classes: Sequence[str], positive: Sequence[int]) -> list[str]:
    """A warning if one label column writes an answer in two ways, as 1 and yes, and only one of them is positive."""
    marks = [MARKS.get(name.lower()) for name in classes]
    if marks.count(None) > len(marks) / 2:  # Among other letters, y and t are no answers.
        return []
    meant = {marks[index] for index in positive} - {None}
    left = [quoted(name) for index, name in enumerate(classes) if marks[index] in meant and index not in positive]
    if not left:
        return []
    chosen = some(quoted(classes[index]) for index in positive)
    return [f"{chosen} counts as positive, but {some(left)} as negative. If they mean the same, give --positive both."]
