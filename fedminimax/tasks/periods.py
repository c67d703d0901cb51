"""The stretches of time into which a report parts the test rows."""

import numpy as np

from fedminimax.data import Samples
from fedminimax.data.dataset import DATE, TIME, Indices

MOST_PERIODS = 16
# Days, weeks, months and years, as NumPy names them.
UNITS = ("D", "W", "M", "Y")


def periods_of(samples: Samples) -> dict[str, Indices]:
    """Days, weeks, months or years, whichever are few enough. Of numbers, each value or else each quarter."""
    if DATE in samples.fields:
        moments = samples.fields[DATE].cpu().numpy().astype(np.int64).astype("datetime64[s]")
        for unit in UNITS:
            if len(found := np.unique(periods := moments.astype(f"datetime64[{unit}]"))) <= MOST_PERIODS:
                break
        return {str(period): np.flatnonzero(periods == period) for period in found}
    if TIME not in samples.fields:
        return {}
    times = samples.fields[TIME].cpu().numpy()
    if len(starts := np.unique(times)) > MOST_PERIODS:
        starts = np.unique(np.quantile(times, [0, 0.25, 0.5, 0.75], method="lower"))
    places = starts.searchsorted(times, "right") - 1
    return {f"from {start:.12g}": np.flatnonzero(places == place) for place, start in enumerate(starts)}
