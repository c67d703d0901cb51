"""The screen that tells a site what will leave it."""

import textwrap
from pathlib import Path

from fedminimax.config import Config, stored
from fedminimax.config.aggregation import is_robust
from fedminimax.config.catalog import TABULAR, TASKS
from fedminimax.config.privacy import PRIVATE, covers_statistics
from fedminimax.config.user_code import load_class
from fedminimax.config.values import AUTO
from fedminimax.data.needs import RowNeeds
from fedminimax.data.tabular.summaries import FEWEST_SUMMED
from fedminimax.sites.masks import FEWEST_SITES
from fedminimax.tasks import Task
from fedminimax.tasks.access import Answers
from fedminimax.training.access import answers_in
from fedminimax.utils.text import shown


def disclosure(config: Config, own: Config, kind: str, shares_figures: bool = False) -> str:
    """`own` holds the site's flags, and `kind` is that of its data."""
    task: type[Task] = load_class(TASKS, config.task, Task)
    needs, is_private = task.row_needs(config), covers_statistics(config)
    parts = ", ".join(Path(stored.plain(getattr(config, name))).name for name in ("algorithm", "model"))
    label = f"; the label is {config.label or 'the last column'}" if kind == "table" else ""
    lines = {
        "study": f"{Path(config.task).name} by {parts}; {config.rounds:,} rounds, batch {config.batch_size}{label}",
        "leaves": "no row, and nothing of the model that is trained alone; but",
        "  once": _noisy_summary(config, kind, needs) if is_private else _summary(config, kind, needs),
        "  rounds": _replies(config, own),
        "  scores": _figures(config, task),
        "  own": _own_model(config),
        "masks": _masks(config, kind, task, shares_figures),
        "beware": _caveat(config),
    }
    return "\n".join(
        textwrap.fill(shown(line, 1000), 120, initial_indent=f"{title:<9}", subsequent_indent=" " * 9)
        for title, line in lines.items()
        if line
    )


def _layout(config: Config, kind: str) -> str:
    if kind != "table":
        return "the shape of a sample"
    return "the columns' names and the images' shape" if config.image_column else "the columns' names"


def _has_columns(config: Config, kind: str) -> bool:
    return kind in TABULAR and not config.image_column


def _summary(config: Config, kind: str, needs: RowNeeds) -> str:
    enough = f"{config.fewest_rows} or more rows"
    told = [_columns(config, kind) if _has_columns(config, kind) else _layout(config, kind)]
    if needs.label == "number":
        told += [
            "the size of each split",
            f"a histogram of each target (the count, mean and deviation of bins of {enough})",
        ]
    else:
        told.append("the labels, with their counts in each split")
        if "," in config.label or kind != "table":  # Arrays may hold several labels too.
            told.append(f"of several labels, each one's positives and negatives where they are {enough}")
    if needs.client_sizes:
        told.append("to the other sites too, the number of training rows")
    if needs.protected_columns:
        flag = needs.protected_columns.flag
        told.append(
            f"the groups of {flag}, and each label's rows in each combination of them, where they have {enough}"
        )
    if needs.subgroup_column:
        told.append(f"the values of {needs.subgroup_column.typed} that {enough} have, counted")
    return "; ".join(told)


def _columns(config: Config, kind: str) -> str:
    fewest = config.fewest_rows
    numbers = f"their mean and deviation (of {FEWEST_SUMMED if config.scaling == 'exact' else fewest} or more values)"
    if config.scaling == "robust":
        numbers = (
            f"a histogram (the count, mean and deviation of bins of {fewest} or more rows, some of which are one "
            "repeated value; of dates, also whether they have times of day)"
        )
    if kind != "table":
        return f"the features that {fewest} or more training rows have, and for each {numbers}"
    return (
        f"the columns' names and kinds; for each, its missing training cells, and {numbers} or the categories that "
        f"{fewest} or more rows have, counted"
    )


def _noisy_summary(config: Config, kind: str, needs: RowNeeds) -> str:
    if needs.label == "number":
        exact, noisy = f"{_layout(config, kind)} and the size of each split", "a histogram of each target"
    else:
        exact, noisy = f"{_layout(config, kind)}, the labels' names and the size of each split", "each label's share"
    if kind == "table" and _has_columns(config, kind):
        noisy += ", a histogram of each column, and its common categories"
    elif _has_columns(config, kind):
        noisy += ", the features that are too common to be one row's, and a histogram of each"
    columns = needs.protected_columns or needs.subgroup_column
    if columns:
        noisy += f", and the groups of {columns.flag} that are too common to be one row's, counted"
        noisy += " for each label" if needs.protected_columns else ""
    to_the_sites = "; the other sites learn the number of training rows" if needs.client_sizes else ""
    return f"{exact}; with noise, within the same ε, {noisy}{to_the_sites}"


def _replies(config: Config, own: Config) -> str:
    if config.dp != "none":
        epsilon = own.epsilon or config.epsilon  # The site stops there, whatever the study plans.
        unit = "all of the site's rows together" if config.dp == "client" else "each row"
        return f"model updates with noise added here, within ε = {epsilon:g} and δ = {config.delta:g} for {unit}"
    replies = "model updates, gradients or changes of variates, changes of running statistics, and the mean loss"
    if not config.secure_aggregation:
        replies += " and length of the gradient"
    if config.primal_lr == AUTO:
        replies += ", with the loss at the start and a measure of how far the steps overshot"
    return replies


def _figures(config: Config, task: type[Task]) -> str:
    """Say what each evaluation tells, in the words of the statistics that the task may send."""
    if not covers_statistics(config):
        told = task.describe_figures(config.fewest_rows)
        if answers_in(config) is Answers.EXACT:
            told += task.describe_training_sums()
        return f"every {config.eval_every:,} rounds, {'; '.join(told)}"
    noisy = filter(None, (kind.describe_noisy() for kind in (*task.statistic_kinds, *task.training_kinds)))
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
    when = "at each evaluation and at the end" if config.personal else "at the end"
    return "; ".join([*said, f"{when}, its main metric leaves, at the end with the shared model's"])


def _masks(config: Config, kind: str, task: type[Task], shares_figures: bool) -> str:
    if not config.secure_aggregation:
        why = ", which its robust rule compares" if is_robust(config) else ""
        return f"none: the coordinator sees this site's statistics, its scores and each of its single replies{why}"
    seen = ["the columns' names and kinds" if kind == "table" else "the shape of a sample", "the size of each split"]
    if shares_figures:
        seen.append("by --share-figures this site's own scores")
    seen += task.describe_unmasked(config)
    noise = "; the noise is shared, so ε holds only if the other sites add theirs" if config.dp == "client" else ""
    return (
        f"the coordinator sees {', '.join(seen[:-1])} and {seen[-1]}. It learns all else only as a sum over "
        f"{FEWEST_SITES} or more sites{noise}. A sum does not hide what this site alone has, such as a category, a "
        "label or a range of values, nor what it alone has enough rows of to tell, as a large site often "
        "does. If sites drop out or take turns, differences of sums show more, unless every site gives --fewest-sites "
        "with the number of all"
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
