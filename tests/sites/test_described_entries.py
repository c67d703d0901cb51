"""The consent screen describes every kind of entry that a site's summary has."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config
from fedminimax.data.summaries.entries import entries_of, shares_of
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.site.disclosure import disclosure
from fedminimax.sites.site.rows import OwnRows
from fedminimax.sites.summaries import summary_in
from fedminimax.sites.terms import needs_mean_shares
from fedminimax.training.build import data_spec

PRIVATE = {"dp": "example", "epsilon": 8, "privacy_seed": "known"}


@pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["exact", "private"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("table", {"weighting": "equal"}),
        ("table", {"scaling": "standard"}),
        ("table", {"task": "regress", "label": "age"}),
        ("table", {"task": "fair", "fair_groups": "ward"}),
        ("table", {"task": "constrained", "protected": "ward"}),
        ("libsvm", {}),
        ("npz", {"task": "regress"}),
        ("npz", {}),
    ],
)
def test_no_kind_of_entry_is_sent_that_the_screen_does_not_describe(kind, settings, privacy):
    rng = np.random.default_rng(0)
    age, ill = rng.normal(50, 10, 400), rng.integers(2, size=400)
    columns = {"age": age, "visits": rng.integers(3, size=400), "ward": rng.choice(["a", "b"], 400), "ill": ill}
    pl.DataFrame(columns).write_csv("table.csv")
    Path("libsvm.libsvm").write_text("".join(f"{y} 1:{x} 2:{y}\n" for x, y in zip(age, ill, strict=True)))
    np.savez("npz.npz", x=age[:, None], y=age if settings else ill)
    dataset = "table.csv" if kind == "table" else f"{kind}.{kind}"
    config = Config(dataset=f"{kind}-at-sites", secure_aggregation=True, **settings, **privacy)

    rows = OwnRows(data_spec(config.replace(dataset=dataset, secure_aggregation=False)), "east")
    summary = summary_in(rows.summary(pb.Survey(layout=rows.layout)))
    entries = entries_of(summary) | (shares_of(summary, 400, rng) if needs_mean_shares(config) else {})

    screen = " ".join(disclosure(config, Config(), kind).split())
    shown = [kinds for kinds, text in rows.pooling.describe_summary(has_masks=True) if text in screen]
    assert {key[0] for key in entries} <= set().union(*shown)
