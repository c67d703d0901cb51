"""A report's section on limits, as sentences and as a table."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any

from fedminimax.config.constraints import BUDGET, FEWEST_ROWS, KINDS_OF_CONSTRAINT, SIDES, in_words
from fedminimax.runs.logging.sections import Table
from fedminimax.utils.text import counted, some


def threshold_origin(limits: Mapping[str, Any]) -> str:
    """Only exact counts of the training rows show that the limits hold."""
    if limits.get("training_gap") is None:
        return "the one that training used"
    return "chosen for the limits by noisy counts" if "training_noise" in limits else "where the limits hold"


def describe_limits(limits: Mapping[str, Any], site: str = "", uncounted: Sequence[str] = ()) -> str:
    """At a `site`, the test rows are its own. The training rows are those of the study, less the `uncounted` sites'."""
    title = f"{in_words(limits['kind']).capitalize()} within {limits['limit']:g}"
    figure = "it" if limits["kind"] == BUDGET else "the largest gap"
    training_rows = "the training rows of all the sites together" if site else "the training rows"
    if uncounted:
        training_rows = f"the training rows of the sites other than {', '.join(uncounted)}"
    test_rows = f"the test rows of {site} alone" if site else "the test rows"
    if limits.get("limits_nothing"):
        sentences = [f"{title} limited nothing, since no two groups have {FEWEST_ROWS} training rows to compare."]
    elif limits.get("training_gap") is None:
        sentences = [f"{title} was not checked on the training rows."]
        if limits.get("test_gap") is not None:
            sentences.append(f"On {test_rows}, {figure} is {_gap(limits, 'test')}.")
    else:
        training, test = _gap(limits, "training"), _gap(limits, "test")
        sentences = [f"{title}: {figure} is {training} on {training_rows}, and {test} on {test_rows}."]
        if site:
            sentences.append("The limit is for the sites together, so it need not hold at any one of them.")
    if broken := limits.get("broken"):
        sentences.append(f"The limit is broken for {some(broken)}.")
    if "training_noise" in limits:
        sentences += _under_noise(limits)
    if cost := limits.get("threshold_cost"):
        sentences.append(
            f"Moving the threshold has lowered the accuracy on {test_rows} from {cost['accuracy_at_zero']:.3f} to "
            f"{cost['accuracy']:.3f}."
        )
    if free := limits.get("not_limited"):
        sentences.append(f"Not limited, for too few training rows: {some(free)}.")
    if limits.get("has_unnamed_groups"):
        sentences.append("A group that no site had enough rows to name is neither limited nor shown.")
    if rows := limits.get("test_rows_left_out"):
        sentences.append(f"The groups' test rates leave out up to {counted(rows, 'row')}, too few at a site to report.")
        sentences.append(
            "So a small group's test rate, and with it the largest gap, may be far from that of all its rows."
        )
    return " ".join(sentences)


def _under_noise(limits: Mapping[str, Any]) -> Iterator[str]:
    yield "The rows were counted with privacy noise (±, 95%)."
    if in_doubt := limits.get("in_doubt"):
        yield f"The counts cannot show whether the limit holds for {some(in_doubt)}."
    for part in ("training", "test"):
        if hidden := limits.get(f"{part}_unchecked"):
            yield f"Unchecked on the {part} rows, where the noise hides the gap: {some(hidden)}."
    if limits["kind"] != BUDGET:
        yield "A group that is too rare to be named is neither limited nor shown."


def rates_table(limits: Mapping[str, Any], site: str = "") -> Table:
    """Return each group's rates, beginning with those that the constraint is about."""
    first = KINDS_OF_CONSTRAINT[limits["kind"]] or (BUDGET,)
    rows = [
        [in_words(kind), group, _training(own[kind]), _test(own[kind])]
        for kind in dict.fromkeys([*first, *SIDES])
        for group, own in limits["groups"].items()
        if kind in own
    ]
    whose = ["the sites' training rows", f"{site}'s test rows (95%)"] if site else ["training rows", "test rows (95%)"]
    return Table(["rate", "group", *whose], rows)


def _gap(limits: Mapping[str, Any], part: str) -> str:
    gap, noise = limits[f"{part}_gap"], limits.get(f"{part}_noise")
    return "undefined" if gap is None else _with_noise(gap, noise)


def _with_noise(value: float, noise: float | None) -> str:
    return f"{value:.3f} ± {NormalDist(0, noise).inv_cdf(0.975):.3f}" if noise else f"{value:.3f}"


def _training(rate: Mapping[str, Any]) -> str:
    return _with_noise(rate["training_value"], rate.get("training_noise")) if "training_value" in rate else ""


def _test(rate: Mapping[str, Any]) -> str | None:
    if "value" not in rate:
        return None
    return f"{rate['value']:.3f}" + (" ({:.3f} to {:.3f})".format(*rate["interval"]) if rate["interval"] else "")
