"""Fit another library's synthesiser to pooled rows, and write as many rows. It runs in an environment of its own."""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

DELTA = 1e-5
BINS = 20


def by_ctgan(name: str, rows: pd.DataFrame) -> pd.DataFrame:
    """CTGAN or TVAE with their defaults. They take no gaps, so a number gets a flag for those, as in SDV."""
    import ctgan
    import torch

    torch.set_num_threads(1)
    numbers = rows.select_dtypes("number")
    flags = numbers.isna().loc[:, numbers.isna().any()].add_suffix(" is missing")
    filled = rows.fillna(numbers.mean()).fillna("").join(flags)
    model = getattr(ctgan, name)()
    model.set_random_state(0)
    model.fit(filled, [column for column in filled if column not in numbers])
    made = model.sample(len(rows))
    for column, real in numbers.items():
        made[column] = made[column].clip(real.min(), real.max()).round(_decimals(real.dropna()))
        made[column] = made[column].mask(made.get(f"{column} is missing", np.zeros(len(made), bool)))
    return made[rows.columns]


def by_marginals(rows: pd.DataFrame, epsilon: float) -> pd.DataFrame:
    """MST from dpmm. In its favour, the categories and the bins of each number cost no ε."""
    from dpmm.models import mst

    codes, values, edges = {}, {}, {}
    for column, real in rows.items():
        if real.dtype.kind == "i" and real.nunique() > BINS:
            edges[column] = _edges(real.to_numpy())
            codes[column] = np.searchsorted(edges[column], real, "right") - 1
        else:
            codes[column], values[column] = pd.factorize(real, use_na_sentinel=False)
    sizes = {column: int(own.max()) + 1 for column, own in codes.items()}
    model = mst.MSTGM(epsilon=epsilon, delta=DELTA, domain=sizes, n_jobs=1)
    model.fit(pd.DataFrame(codes))
    made, rng = model.generate(len(rows)).astype(int), np.random.default_rng(0)
    cells = {column: own[made[column]] for column, own in values.items()}
    cells |= {column: rng.integers(own[made[column]], own[made[column] + 1]) for column, own in edges.items()}
    return pd.DataFrame(cells)[rows.columns]


def _edges(values: np.ndarray) -> np.ndarray:
    """Return the edges of bins of whole numbers. The commonest value has a bin of its own."""
    different, counts = np.unique(values, return_counts=True)
    commonest = different[counts.argmax()]
    quantiles = np.quantile(values[values != commonest], np.arange(BINS - 2) / (BINS - 2), method="lower")
    return np.unique([*quantiles, commonest, commonest + 1, values.max() + 1])


def _decimals(values: pd.Series) -> int:
    return next((places for places in range(15) if values.round(places).equals(values)), 15)


def main(name: str, source: str, out: str, epsilon: str = "") -> None:
    rows, start = pd.read_csv(source), time.process_time()
    made = by_marginals(rows, float(epsilon)) if epsilon else by_ctgan(name, rows)
    Path(out).with_suffix(".seconds").write_text(f"{time.process_time() - start:.0f}")
    made.to_csv(out, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
