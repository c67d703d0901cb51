"""How sites agree on the features of their LIBSVM files. Each names only those that enough of its rows have."""

import re
from collections.abc import Mapping, Sequence

from fedminimax.data.schema import Layout, Summary
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries.pooling import Pooling, check_some_are_kept
from fedminimax.data.summaries.summariser import Summariser
from fedminimax.data.tabular.encoding import FORMATS, Encoding, scalings_of
from fedminimax.data.tabular.features import Fitted
from fedminimax.data.tabular.robust import LIMIT
from fedminimax.errors import InputError

UNSCALED = {"mean": 0.0, "scale": 1.0}


class LibsvmPooling(Pooling):
    has_columns = True

    @classmethod
    def can_have(cls, layout: Layout) -> bool:
        return layout == Layout()

    def is_feature(self, name: str) -> bool:
        return bool(re.fullmatch(r"\d{1,10}", name))

    def fit(self, summaries: Mapping[str, Summary]) -> Fitted:
        summariser = self.spec.summariser
        _check_same_base({site: list(map(int, summariser.names_in(own))) for site, own in summaries.items()})
        fitted = fit_features(list(summaries.values()), summariser)
        check_some_are_kept(fitted, summariser)
        return fitted

    def columns_of_init(self, own: list[Encoding]) -> list[Encoding]:
        start = self.spec.encoding_of_init("libsvm")
        if not start or start["indices"] == [int(column["name"]) for column in own]:
            return []
        return [
            {"name": str(index), "kind": "number", **scaling.stored()}
            for index, scaling in zip(start["indices"], scalings_of(start), strict=True)
        ]

    def encoding(self, columns: list[Encoding], label: str, image: str) -> tuple[Encoding | None, tuple[int, ...]]:
        if not columns:
            return None, ()
        encoding = encoding_of({column["name"]: column for column in columns}, self.spec)
        return encoding, (sum(scaling.width for scaling in scalings_of(encoding)),)


def fit_features(summaries: Sequence[Summary], summariser: Summariser) -> Fitted:
    """Return the encoding of each feature that any of these sites names."""
    names = sorted({name for own in summaries for name in summariser.names_in(own)}, key=int)
    return {name: summariser.fit(name, summaries, "number") for name in names}


def encoding_of(fitted: Fitted, spec: DataSpec) -> Encoding:
    """Return the encoding of a study, which cannot know the range of its sites' indices."""
    kept = {int(name): column for name, column in fitted.items() if not isinstance(column, str)}
    if not spec.standardise:
        kept = dict.fromkeys(kept, UNSCALED)
    encoding = {"kind": "libsvm", "format": FORMATS[scaling_in(spec)], "first": 0, "last": max(kept, default=0)}
    return {**encoding, **joined(kept, scaling_in(spec)), **spec.summariser.noted}


def joined(fitted: Mapping[int, Encoding], scaling: str) -> Encoding:
    """Return the scalings of single features in the form that the file's encoding has."""
    names = ("mean", "scale", "knee", "spikes") if scaling == "robust" else ("mean", "scale")
    own = {name: [each[name] for each in fitted.values()] for name in names}
    return {"indices": list(fitted), **({"limit": LIMIT} if scaling == "robust" else {}), **own}


def scaling_in(spec: DataSpec) -> str:
    """Values that are kept as they are need nothing of format 2."""
    return spec.summary.scaling if spec.standardise else "standard"


def _check_same_base(indices: Mapping[str, Sequence[int]]) -> None:
    """Refuse sites of which one counts its features from 0, and another seems to count the same ones from 1."""
    from_zero = {site: max(own) for site, own in indices.items() if 0 in own}
    for site, last in from_zero.items():
        for other, own in indices.items():
            if other not in from_zero and max(own, default=0) == last + 1:
                raise InputError(f"{site} counts its features from 0, and {other} from 1. Write them the same way.")
