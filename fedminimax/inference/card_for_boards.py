"""What a review board reads first on a card: what the model is, where it falls short, and what is withheld."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fedminimax.inference.evaluation_report import false_alerts_beyond
from fedminimax.runs.logging.rendering import shown
from fedminimax.runs.logging.sections import Block, Cell, Paragraph, Table
from fedminimax.runs.logging.summary import ESTIMATED
from fedminimax.statistics.absence import describe_absent
from fedminimax.utils.text import counted, quoted, some

Json = Mapping[str, Any]

MOST_LISTED = 30


class Stored(NamedTuple):
    """What a run's folder says, by its files. Each is empty where the run has none."""

    settings: Json
    # Those of the model file.
    facts: Json
    status: Json
    report: Json
    agreement: Json
    evaluation: Json

    @property
    def is_coordinators(self) -> bool:
        return bool(self.agreement.get("founders"))

    @property
    def is_of_a_validation(self) -> bool:
        """Whether it is the folder of a site, which has been sent the model in order to validate it."""
        return "validation" in self.agreement.get("study", {})


def at_a_glance(run: Stored) -> Table:
    finished, sites = run.status.get("finished", {}), run.agreement.get("plan", {}).get("sites")
    rows: list[list[Cell]] = [["outcome", _outcome(run)]]
    if sites or run.report.get("clients"):
        rows.append(["sites", some(sites or run.report["clients"], MOST_LISTED) + ("" if sites else " (simulated)")])
    event = "validated on" if run.is_of_a_validation else "finished on"
    rows.append([event, finished.get("date", "not recorded by that release")])
    rows.append(["release", f"fedminimax {finished.get('release') or run.status['versions']['fedminimax']}"])
    if validated := run.evaluation.get("sites"):
        rows.append(["validated at", some(validated, MOST_LISTED)])
    if worst := _worst_site(run):
        rows.append(["worst site", worst])
    return Table(["", "the model"], rows)


def _outcome(run: Stored) -> str:
    facts, label = run.facts, (run.facts.get("encoding") or {}).get("label")
    name = quoted(label) if label else "the label"
    if facts.get("generates") == "table":
        return f"none: it generates synthetic rows of {counted(len(facts['encoding']['columns']), 'column')}"
    if "generates" in facts:
        return f"none: it generates synthetic arrays of shape {tuple(facts['input_shape'])}"
    if "latent_size" in run.settings:
        return "none: it generates images"
    if "findings" in facts:
        return f"each of {some(map(quoted, facts['findings']['labels']), MOST_LISTED)}"
    if "targets" in facts or "target_scaling" in facts:
        return f"the number in {name}"
    positive = facts.get("decision", {}).get("positive") or run.settings.get("positive")
    if positive:
        return f"whether {name} is {' or '.join(quoted(str(each)) for each in positive)}"
    return f"{name}, which is one of {some(map(quoted, facts['classes']), MOST_LISTED)}"


def _worst_site(run: Stored) -> str:
    """A validation has more rows than the test set, so it goes first."""
    main = run.evaluation.get("main_figure", "")
    validated = [
        each for each in run.evaluation.get("figures", ()) if each["by"] == "(site)" and each.get(main) is not None
    ]
    if validated:
        # Of several labels, each site's last record is their mean.
        by_site = {each["subgroup"]: each[main] for each in validated}
        return _worst(by_site, main, main != "rms_error", "in the validation", len(run.evaluation["sites"]))
    if run.status.get("site"):
        return ""
    everyone = len(run.agreement.get("plan", {}).get("sites", ()))
    if run.report.get("clients"):
        by_site = {name: own["auc"] for name, own in run.report["clients"].items()}
        return _worst(by_site, "AUC", True, "on its test rows", everyone)
    clients = run.report.get("figures", {}).get("clients", {})
    metric = next((name for own in clients.values() for name in own if name != "rows"), "")
    if "likeness" in run.report:  # A site's distances show how it differs from the whole, and no fault of the model.
        metric = next((name for own in clients.values() for name in own if name.startswith("utility")), "")
    if metric:
        usual = "max" if run.status.get("higher_is_better", True) else "min"
        should_rise = run.status.get("directions", {}).get(metric, usual) == "max"
        by_site = {name: own.get(metric) for name, own in clients.items()}
        return _worst(by_site, metric, should_rise, "on its test rows", everyone)
    return "not known here, since masks hide each site's figures" if run.settings.get("secure_aggregation") else ""


def _worst(by_site: Mapping[str, float | None], metric: str, should_rise: bool, where: str, sites: int) -> str:
    known = {name: value for name, value in by_site.items() if value is not None}
    if not known:
        return "not known, since no site's rows give a figure"
    name = (min if should_rise else max)(known, key=known.__getitem__)
    among = f", among the {len(known)} of {sites} sites whose figures are known" if len(known) < sites else ""
    return f"{name}, with {metric.replace('auc', 'AUC').replace('_', ' ')} {shown(known[name])} {where}{among}"


def shortfalls(run: Stored) -> Iterator[Block]:
    """Yield all that the run and its evaluation have found wrong. A simulation's other warnings may quote rows."""
    found = [run.facts.get("collapse"), run.facts.get("shortfall"), run.status.get("shortfall")]
    found += run.status.get("findings", ())
    found += run.status.get("warnings", ()) if run.is_coordinators else ()
    found += run.agreement.get("warnings", ())
    if drifted := run.evaluation.get("drift", {}).get("columns"):
        found.append(f"these columns have drifted since training: {some(drifted, MOST_LISTED)}.")
    found += false_alerts_beyond(run.settings.get("max_fpr", 0), run.evaluation.get("figures", ()))
    if absent := run.evaluation.get("absent_sites"):
        found.append(f"the validation lacks {some(absent, MOST_LISTED)}.")
    if broken := run.report.get("constraint", {}).get("broken"):
        found.append(f"the limit on rates is broken for {some(broken, MOST_LISTED)}.")
    if run.facts.get("estimated"):
        found.append(f"the shared model's calibration and threshold are {ESTIMATED}.")
    if run.report.get("may_flatter") or run.facts.get("may_flatter"):
        found.append("the starting model may have learnt from some of the test rows.")
    for each in dict.fromkeys(filter(None, found)):
        yield Paragraph(f"Warning: {each}", "warning")
    if not any(found):
        yield Paragraph("The run's own checks found none.")


def withheld(run: Stored) -> Table:
    return Table(["what", "why"], [[what, why] for what, why in _withheld(run)])


def _withheld(run: Stored) -> Iterator[tuple[str, str]]:
    settings, report, encoding = run.settings, run.report, run.facts.get("encoding") or {}
    dropped = run.agreement.get("dropped", {})
    yield from ((f"from the model: {name}", why) for name, why in sorted(dropped.items()))
    inputs = {column["name"] for column in encoding.get("columns", ())}
    labels = {encoding.get("label"), *run.facts.get("findings", {}).get("labels", ())}
    if inputs and (others := [name for name in encoding["names"] if name not in {*inputs, *labels, *dropped}]):
        yield (
            f"from the model: {some(others, MOST_LISTED)}",
            "the run has left them out, or they only name clients or groups",
        )
    if encoding.get("columns") and encoding.get("noisy"):
        yield "from the model: rare categories", "one is named only if its noisy count is too high to be one row's"
    elif encoding.get("columns") and settings.get("fewest_rows"):
        yield (
            "from the model: rare categories",
            f"no statistic rests on fewer than {counted(settings['fewest_rows'], 'row')}",
        )
    if settings.get("secure_aggregation") and run.is_coordinators:
        if encoding.get("columns") and not settings.get("statistics_epsilon"):
            yield "from the model: what one site alone has", "a sum would not hide such a category or gap"
        if hidden := sorted(set(run.agreement["plan"]["sites"]) - _sites_with_figures(report)):
            yield (
                f"the study's test figures at {some(hidden, MOST_LISTED)}",
                "masks hide them, unless a site gives --share-figures",
            )
    if run.is_coordinators:
        yield (
            "the comparison with training alone or on pooled rows",
            "no rows are pooled, and each site keeps its own comparison",
        )
    if lack := describe_absent(run.status.get("absent_sites", {})):
        yield "the rows of sites that did not answer", lack
    if settings.get("statistics_epsilon"):
        yield "exact figures, and those of earlier rounds", "ε covers one noisy release about the last model"
    if "auc_range" in report.get("test", {}):
        yield (
            "the test figures, but for a range of the AUC",
            "the held-out rows are too few for the privacy noise",
        )


def _sites_with_figures(report: Json) -> set[str]:
    return {*report.get("clients", ()), *report.get("figures", {}).get("clients", ())}


def by_chance(report: Json) -> Iterator[Block]:
    """Yield the baseline that every run with two sides has."""
    test = report.get("test", {})
    if test.get("positives") and test.get("auc") is not None:
        yield Paragraph(
            f"Guessing would have an AUC of 0.5, and an average precision of {shown(test['positives'] / test['rows'])}."
        )
