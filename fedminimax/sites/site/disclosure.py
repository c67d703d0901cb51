"""The screen that tells a site what will leave it."""

import textwrap
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from fedminimax.config import Config, stored
from fedminimax.config.aggregation import is_robust
from fedminimax.config.catalog import TASKS
from fedminimax.config.privacy import PRIVATE, covers_statistics
from fedminimax.config.user_code import load_class
from fedminimax.config.values import AUTO
from fedminimax.data.schema import Survey
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries.pooling import Pooling, pooling_for
from fedminimax.inference.drift import profile_of
from fedminimax.inference.measures import measure_for
from fedminimax.inference.scores import label_column
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.masks import FEWEST_SITES
from fedminimax.sites.validation import terms as validation_terms
from fedminimax.sites.validation.slices import columns_of
from fedminimax.tasks import Task
from fedminimax.training import forecast
from fedminimax.training.access import Answers, answers_in
from fedminimax.utils.text import shown


def disclosure(config: Config, own: Config, kind: str, shares_figures: bool = False, sites: int = 0) -> str:
    """`own` holds the site's flags, and `kind` is that of its data. So many `sites` are invited."""
    task: type[Task] = load_class(TASKS, config.task, Task)
    parts = ", ".join(Path(stored.plain(getattr(config, name))).name for name in ("algorithm", "model"))
    pooling = pooling_for(kind)(DataSpec.of(config), Survey())
    study = f"{Path(config.task).name} by {parts}; {config.rounds:,} rounds, batch {config.batch_size}"
    lines = {
        "study": "; ".join(filter(None, [study, pooling.describe_label()])),
        "model": task.disclosure(config).model,
        "leaves": "no row, and nothing of the model that is trained alone; but",
        "  once": _summary(config, pooling),
        "  rounds": _replies(config, own),
        "  scores": _figures(config, task),
        "  own": _own_model(config),
        "masks": _masks(config, pooling, task, shares_figures),
        "beware": _caveat(config),
    }
    if covers_statistics(config) and sites and not pooling.spec.columns.needs.generates:
        lines["size"] = forecast.for_any_size(PrivacySpec.of(config), sites)
    return _screen(lines)


def validation_disclosure(
    config: Config, asked: pb.Validation, model: SavedModel, shares_figures: bool, sites: int
) -> str:
    is_noisy, fewest = config.dp != "none", config.fewest_rows
    kinds = [type(each) for each in (*measure_for(model).statistics.values(), profile_of(model)) if each]
    told = dict.fromkeys(kind.describe_noisy() if is_noisy else kind.describe(fewest) for kind in kinds)
    columns = [*dict.fromkeys(each.column for each in asked.by), *filter(None, [asked.time_column])]
    columns += ["whether the model was trained on a row"] * asked.counts_learnt_rows
    size = "that show above the noise" if is_noisy else f"of {fewest} or more rows"
    lines = {
        "study": f"validating a finished model on all rows; the label is {config.label or label_column(model)}",
        "leaves": "no row; but the number of labelled rows, and",
        "  scores": "; ".join(told).replace("held-out ", ""),
        "  slices": f"by {', '.join(columns)}: the names and sizes of the slices {size}, and the same scores for each"
        if columns
        else "",
        "masks": "none: the coordinator sees this site's own sums",
    }
    if config.secure_aggregation:
        own = ", and by --share-figures this site's own scores" if shares_figures else ""
        lone = "If the coordinator counts holders honestly, a slice that this site alone reports is left out"
        if is_noisy:
            lone = "A slice that this site alone has is hidden only by the noise"
        lines["masks"] = (
            f"the coordinator sees the number of rows{own}. It learns all else only as a sum over "
            f"{FEWEST_SITES} or more sites. {lone}"
        )
    if is_noisy:
        lines["privacy"] = (
            f"all of that has noise added here, within ε = {config.epsilon:g} and δ = {config.delta:g} for each row"
        )
        lines["size"] = validation_terms.forecast(config, sites, len(columns_of(asked))) if sites else ""
        lines["beware"] = _caveat(config)
    else:
        lines["beware"] = (
            "without --dp example, a model that is made for the purpose can show much about rows in its scores"
        )
    return _screen(lines)


def _screen(lines: Mapping[str, str]) -> str:
    fill = partial(textwrap.fill, width=120, subsequent_indent=" " * 9, break_on_hyphens=False)
    return "\n".join(fill(shown(line, 2000), initial_indent=f"{title:<9}") for title, line in lines.items() if line)


def _summary(config: Config, pooling: Pooling) -> str:
    said = [pooling.describe_layout(), *(text for _, text in pooling.describe_summary(config.secure_aggregation))]
    if pooling.spec.columns.needs.client_sizes:
        said.append("to the other sites too, the number of training rows")
    return "; ".join(said)


def _replies(config: Config, own: Config) -> str:
    if config.dp != "none":
        epsilon = own.epsilon or config.epsilon  # The site stops there, whatever the study plans.
        unit = "all of the site's rows together" if config.dp == "client" else "each row"
        within = f"within ε = {epsilon:g} and δ = {config.delta:g} for {unit}"
        plan = f", of which the study plans to spend ε = {config.epsilon:g}" if config.epsilon < epsilon else ""
        return f"model updates with noise added here, {within}{plan}"
    replies = "model updates, gradients or changes of variates, changes of running statistics, and the mean loss"
    if not config.secure_aggregation:
        replies += " and length of the gradient"
    if config.primal_lr == AUTO:
        replies += ", with the loss at the start and a measure of how far the steps overshot"
    if config.secure_aggregation:
        replies += "; where the sum of a gradient could be solved for counts, each row has a secret factor in it"
    return replies


def _figures(config: Config, task: type[Task]) -> str:
    """Say what each evaluation tells, in the words of the statistics that the task may send."""
    if not covers_statistics(config):
        told = task.disclosure(config).exact(config.fewest_rows, answers_in(config) is Answers.EXACT)
        return f"every {config.eval_every:,} rounds, {'; '.join(told)}"
    noisy = task.disclosure(config).noisy()
    return f"at the end, with noise and within the same ε, {'; '.join(noisy)}"


def _own_model(config: Config) -> str:
    """Say what leaves of the site's own model, if the study has such models."""
    if not (config.personal or config.fine_tune_steps):
        return ""
    said = ["this site's own model stays here"]
    if config.personal:
        layers = f"its own layers ({', '.join(config.personal)})"
        said.append(f"in place of {layers}, each update has a step for the shared model's copy of them")
    if config.dp != "none":
        return "; ".join([*said, "its figures stay here too, since ε does not cover them"])
    before = ", and alone at each earlier evaluation" if config.personal else ""
    return "; ".join([*said, f"at the end, its main metric leaves with the shared model's{before}"])


def _masks(config: Config, pooling: Pooling, task: type[Task], shares_figures: bool) -> str:
    if not config.secure_aggregation:
        why = ", which its robust rule compares" if is_robust(config) else ""
        return f"none: the coordinator sees this site's statistics, its scores and each of its single replies{why}"
    seen = [pooling.describe_outline(), "the size of each split"]
    if shares_figures:
        seen.append("by --share-figures this site's own scores")
    seen += task.disclosure(config).unmasked
    noise = "; the noise is shared, so ε holds only if the other sites add theirs" if config.dp == "client" else ""
    return (
        f"the coordinator sees {', '.join(seen[:-1])} and {seen[-1]}. It learns all else only as a sum over "
        f"{FEWEST_SITES} or more sites{noise}. {_lone_values(config)}. If sites drop out or take turns, differences "
        "of sums show more, unless every site gives --fewest-sites with the number of all"
    )


def _lone_values(config: Config) -> str:
    if covers_statistics(config):
        return (
            "A sum does not hide what this site alone has, such as a category; only the noise does. Nothing hides the "
            "names of the labels that it tells"
        )
    return (
        "If the coordinator counts holders honestly, a category, feature, spelling or repeated number that "
        f"this site alone reports is left out, and so is such a label of fewer than {config.fewest_rows} rows, unless "
        "--positive names it. A sum does not hide what this site alone has of these: a larger class, with its counts "
        "in all and in each group, which the loss needs; a group that the study protects, with its counts and "
        "figures; a range of numbers far from the other sites', which the scale needs; any value of a label that is "
        "a number, in that label's mean and deviation; that none of its rows has a named category; and scores and "
        "gradients that only its rows give, also for the inputs that --init brings"
    )


def _caveat(config: Config) -> str:
    if config.dp == "none":
        even_so = ", even from a sum of them" if config.secure_aggregation else ""
        return f"without --dp example, a coordinator can infer much about rows from their updates{even_so}"
    caveat = "ε covers the updates alone: not what leaves once, the evaluations, or the model in alone/"
    if covers_statistics(config):
        caveat = f"the folder {PRIVATE}/ and this terminal's text are exact, and must stay here"
    if config.privacy_seed:
        return f"the study gives --privacy-seed, so the coordinator can take the noise off; {caveat}"
    return caveat
