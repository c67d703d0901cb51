"""From a column's histogram to a scaling that sentinels, spikes, heavy tails and the calendar do not upset.

A column with none of these is standardised by its mean and deviation.
"""

import math
import re

import numpy as np
from numpy.typing import NDArray

from fedminimax.data.summaries.histogram import Histogram, beyond_gap
from fedminimax.data.tabular.encoding import DAY, WEEK, YEAR, Scaling
from fedminimax.data.tabular.parsing import Floats

LIMIT = 6.0
# For numbers of which nothing is known: a logarithm that keeps those up to 80,000 within the limit.
BLIND = Scaling(scale=2, limit=LIMIT, knee=1)
# Narrower than a wild cell's, since a value that is wrongly taken for a sentinel loses nothing by its own input.
SENTINEL_GAP = 3
MOST_SPIKES = 8
# A spike has this share of the rows, and this many times those of any other value. A commonest grade is none.
SPIKE_SHARE = 0.2
SPIKE_HEIGHT = 4
# Up to this many different values are a scale of grades or counts, which needs neither a spike nor a logarithm.
FEW_GRADES = 5
# In nats a row. A lognormal column gains this much by its logarithm where σ is about 0.6.
LEAST_GAIN = 0.3
# A cycle that the training rows have seen only once cannot be told from a trend. Two turns, less sampling error.
FEWEST_TURNS = 1.8
LIFETIMES = 20 * YEAR
# Evenly spread dates end at 1.73 deviations. New rows are later, and a trend is not carried on far beyond that.
EVENT_LIMIT = 2.0
EVENING = 0.75 * DAY
DURATION = re.compile(r"duration|elapsed|length|run.?time", re.IGNORECASE)
BIRTH = re.compile(r"birth|(?<![a-z])(born|dob)(?![a-z])", re.IGNORECASE)


def fit_number(histogram: Histogram) -> Scaling:
    apart = set_apart(histogram)
    body = histogram[~apart]
    knee = _knee(body)
    if knee:
        body = Histogram(body.rows, *_compressed(body, knee))
    return Scaling(*_mean_and_scale(body), LIMIT, knee, spikes=_spikes(histogram[apart]))


def fit_clock(name: str, histogram: Histogram) -> Scaling:
    """Times that go round the clock give their place on it. Others need no cycle, and may be durations."""
    span = math.sqrt(12) * histogram.moments()[1]
    reaches_evening = (histogram.means + histogram.deviations).max() > EVENING
    if span > DAY / 4 and reaches_evening and not DURATION.search(name):
        return Scaling(limit=LIMIT, level=False, cycles=[DAY])
    return fit_number(histogram)


def fit_date(name: str, histogram: Histogram, has_times: bool, has_level: bool) -> Scaling:
    """Dates of birth keep their level. Dates of events give their cycles, and their level if `has_level`."""
    apart = set_apart(histogram)
    # A stand-in such as 9999-12-31 will come again. A busy day of the training period will not.
    apart &= np.abs(histogram.means - histogram[~apart].moments()[0]) > LIFETIMES
    body, spikes = histogram[~apart], _spikes(histogram[apart])
    span = math.sqrt(12) * body.moments()[1]  # That of evenly spread dates with this deviation.
    if BIRTH.search(name) or (span > LIFETIMES and not has_times):
        return Scaling(*_mean_and_scale(body), LIMIT, spikes=spikes)
    periods = (DAY, WEEK, YEAR) if has_times else (WEEK, YEAR)
    cycles = [period for period in periods if span >= FEWEST_TURNS * period]
    if has_level and span:
        return Scaling(*body.moments(), EVENT_LIMIT, cycles=cycles, spikes=spikes)
    return Scaling(limit=LIMIT, level=False, cycles=cycles, spikes=spikes)


def set_apart(histogram: Histogram) -> NDArray[np.bool_]:
    """Mark the bins that have no part in the scale: outliers and spikes."""
    apart = np.zeros(len(histogram), bool)
    while True:
        body = histogram[~apart]
        found = beyond_gap(body.means, 2 * body.deviations, body.variety, SENTINEL_GAP)
        if not found.any():
            found = _is_spike(body)
        if not found.any():
            return apart
        apart[~apart] = found


def _is_spike(body: Histogram) -> NDArray[np.bool_]:
    repeats = np.where(body.repeated, body.rows, 0)
    if body.variety.sum() <= FEW_GRADES + 1 or len(body) < 2:
        return np.zeros(len(body), bool)
    return np.greater(repeats, max(SPIKE_SHARE * body.rows.sum(), SPIKE_HEIGHT * np.sort(repeats)[-2]))


def _spikes(apart: Histogram) -> list[float]:
    values = apart[apart.repeated]
    return sorted(values.means[np.argsort(-values.rows, kind="stable")[:MOST_SPIKES]].tolist())


def _mean_and_scale(body: Histogram) -> tuple[float, float]:
    mean, deviation = body.moments()
    # Rare grades, which lie many deviations out, must not all meet at the limit.
    return mean, max(deviation, float(np.abs(body.means - mean).max()) / LIMIT) or 1.0


def _knee(body: Histogram) -> float:
    """The power of two for which asinh(value / knee) is likeliest to be normal, as in Box and Cox's method; or 0."""
    # Zeros would make a knee the likelier the smaller it is.
    body = body[np.abs(body.means) > np.finfo(np.float32).tiny]
    if len(body) < 2 or body.variety.sum() <= FEW_GRADES:
        return 0.0
    knees = np.unique(np.ldexp(0.5, np.frexp(body.means)[1]))[:, None]
    shares, (means, deviations) = body.rows / body.rows.sum(), _compressed(body, knees)
    variances = ((means - (means @ shares)[:, None]) ** 2 + deviations**2) @ shares
    if not variances.all():
        return 0.0
    gains = np.log(body.moments()[1] / np.sqrt(variances)) - np.log(_stretch(body, knees)) @ shares
    return float(knees[gains.argmax(), 0]) if gains.max() > LEAST_GAIN else 0.0


def _compressed(body: Histogram, knee: float | Floats) -> tuple[Floats, Floats]:
    """The bins' means and deviations after asinh(value / knee), to first order."""
    return np.arcsinh(body.means / knee), body.deviations / _stretch(body, knee)


def _stretch(body: Histogram, knee: float | Floats) -> Floats:
    """The inverse of that function's slope, at each bin's root mean square: a merged bin may straddle zero."""
    return np.hypot(np.hypot(body.means, body.deviations), knee)
