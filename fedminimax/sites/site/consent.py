"""Which studies a site takes part in, and what it is told about them."""

import json
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from fedminimax.config import Config, migrations, stored
from fedminimax.config.aggregation import is_robust
from fedminimax.config.catalog import TABULAR
from fedminimax.config.code_digests import is_own
from fedminimax.config.privacy import PRIVATE, covers_statistics
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, check_honoured, with_role
from fedminimax.config.spellings import name_key
from fedminimax.config.values import AUTO
from fedminimax.data.tabular.summaries import FEWEST_SUMMED
from fedminimax.errors import InputError, flag
from fedminimax.federation import compatibility
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.figures import BUCKETS
from fedminimax.sites.masks import FEWEST_SITES
from fedminimax.sites.wire import MalformedError
from fedminimax.training.build import bases_of
from fedminimax.utils.text import quoted, shown

# Where the site's files are, and how they are written. These win over the study's.
OWN = with_role(Role.SITES_OWN | Role.READING)


class RefusalError(InputError):
    """Its message holds nothing of the site's data, so the coordinator may hear it."""


class Insistence(NamedTuple):
    """The flags of `join` that are no settings of a run."""

    # The fingerprint that the roster must have, if any.
    roster: str = ""
    fewest_sites: int = 0
    share_figures: bool = False
    # For the data, over all studies. 0 allows what one study may spend.
    total_epsilon: float = 0


def check_masks(config: Config, own: Config, insists: Insistence) -> None:
    if (own.secure_aggregation or insists.roster or insists.fewest_sites) and not config.secure_aggregation:
        raise RefusalError(
            "the site insists on masks, and the study has none. Give serve --secure-aggregation true, with three or "
            "more sites and no robust rule."
        )


def config_for(study: pb.Study, own: Config, kind: str) -> Config:
    """The study's settings, if the site's own flags allow them."""
    try:
        settings: dict[str, Any] = {name: json.loads(value) for name, value in study.settings.items()}
    except (ValueError, RecursionError):
        raise MalformedError("settings that are no JSON") from None
    if unknown := settings.keys() - {*terms.SHARED}:
        name = min(unknown)
        raise RefusalError(f"the site takes no setting {quoted(name)} from a study. Use the same release at both ends.")
    settings = migrations.completed(settings)
    settings |= {name: _part(name, str(settings.get(name, "")), own) for name in terms.PARTS}
    if code := [name for name in terms.NO_CODE if is_own(settings.get(name))]:
        raise RefusalError(f"the study's {code[0]} is code of its own, which no site runs. Leave it out.")
    # What the site is told will leave goes by the kind of its task, so that is not the coordinator's to say.
    settings["base_task"] = bases_of(settings["task"], settings["algorithm"]).get("base_task", "")
    # Told where the header is, or how cells are parted, a site could take a row for its columns' names, and send it.
    settings |= {"header": "none" if settings.get("header") == "none" else "auto", "delimiter": "auto"}
    settings |= {name: getattr(own, name) for name in own.given.intersection(OWN) - {"missing"}}
    given = settings.keys() & {*study.given, *own.given.intersection(OWN)}
    try:
        settings["missing"] = (*SETTINGS["missing"].reader(settings.get("missing", ())), *own.missing)
        # The others are the coordinator's defaults, which the data or the task may still overrule.
        config = Config(**{name: settings[name] for name in given}, dataset=f"{kind}-at-sites").settled(**settings)
        compatibility.check(config, compatibility.REAL_SITES)
    except InputError as error:
        raise RefusalError(f"the study's settings do not work here: {shown(str(error), 400)}") from None
    _check_privacy(config, own)
    return config


def check_data(config: Config, own: Config) -> None:
    """Refuse the site's flags, or a new study's settings, if the site's data cannot honour them."""
    try:
        check_honoured(config)
    except InputError as error:
        raise RefusalError(f"the study's settings do not work here: {error}") from None
    # These flags of the site say what it allows a study, and ask nothing of its data.
    conditions = dict.fromkeys(("label", "fewest_rows", "scaling"))
    check_honoured(own.replace(**conditions, image_column=config.image_column, time_column=config.time_column))


def check_statistics(config: Config, own: Config, kind: str) -> None:
    """For a site that has told nothing yet."""
    if kind in TABULAR and not config.image_column and config.scaling == "exact":
        raise RefusalError(
            "the study began with exact statistics, which can give a single row away, so no further site joins it. "
            "Begin a new study, with another --out."
        )
    allows_exact = "statistics_epsilon" in own.given and not own.statistics_epsilon
    if own.epsilon and not (covers_statistics(config) or allows_exact):
        raise RefusalError(
            "the site insists on privacy, and the study asks for exact statistics and scores. Leave its "
            "--statistics-epsilon 0 out, or give that to join too."
        )


def disclosure(config: Config, own: Config, kind: str, shares_figures: bool = False) -> str:
    """What will leave the site."""
    is_table, has_columns = kind == "table", kind in TABULAR and not config.image_column
    once = layout = "the shape of a sample"
    if is_table:
        once = layout = "the columns' names and the images' shape" if config.image_column else "the columns' names"
    if has_columns:
        fewest = FEWEST_SUMMED if config.scaling == "exact" else config.fewest_rows
        numbers = f"their mean and deviation (of {fewest} or more values)"
        if config.scaling == "robust":
            numbers = (
                f"a histogram (the count, mean and deviation of bins of {config.fewest_rows} or more rows, some of "
                "which are one repeated value; of dates, also whether they have times of day)"
            )
        once = (
            f"the columns' names and kinds; for each, its missing training cells, and {numbers} or the categories "
            f"that {config.fewest_rows} or more rows have, counted"
        )
        if not is_table:
            once = f"the features that {config.fewest_rows} or more training rows have, and for each {numbers}"
    if config.dp != "none":
        epsilon = own.epsilon or config.epsilon  # Where the site stops, whatever the study plans.
        rounds = f"model updates with noise added here, within ε = {epsilon:g} and δ = {config.delta:g}"
        rounds += " for all of the site's rows together" if config.dp == "client" else " for each row"
        caveat = "ε covers the updates alone: not what leaves once, the evaluations, or the model in alone/"
    else:
        rounds = "model updates, gradients or changes of variates, changes of running statistics, and the mean loss"
        if not config.secure_aggregation:
            rounds += " and length of the gradient"
        if config.primal_lr == AUTO:
            rounds += ", with the loss at the start and a measure of how far the steps overshot"
        caveat = "without --dp example, a coordinator can infer much about rows from their updates"
        caveat += ", even from a sum of them" if config.secure_aggregation else ""
    evaluation = f"metrics on the held-out rows, and for two classes their scores as counts in {BUCKETS:,} buckets"
    if config.task_kind == "gan":
        evaluation = "the generator's scores against the training and validation images here"
    once += "; the labels, with their counts in each split"
    if "," in config.label or not is_table:  # Arrays may hold several labels too.
        enough = f"{config.fewest_rows} or more rows"
        once += f"; of several labels, each one's positives and negatives where they are {enough}"
        evaluation += f"; of several labels, the same for each whose sides have none or {enough}"
    if config.task_kind in ("fair", "constrained"):
        once += "; to the other sites too, the number of training rows"
        if config.task_kind == "constrained":
            once += (
                f"; the groups of --protected, and each label's rows in each combination of them, where they have "
                f"{config.fewest_rows} or more rows"
            )
        elif config.fair_groups not in ("classes", "clients"):
            once += f"; the values of {config.fair_groups} that {config.fewest_rows} or more rows have, counted"
        evaluation += f"; the rows and the right answers in each group of {config.fewest_rows} or more rows"
    if config.task_kind == "constrained":
        evaluation += (
            "; of the training rows, how many of each side and of each known group lie above some thresholds, and "
            "sums of the last layer's inputs and of their products"
        )
    evaluation = f"every {config.eval_every:,} rounds, {evaluation}"
    if covers_statistics(config):
        once = (
            f"{layout}, the labels' names and the size of each split; with noise, within the same ε, each label's share"
        )
        if has_columns:
            once += ", a histogram of each column, and its common categories"
        if config.task_kind == "fair":
            once += "; the other sites learn the number of training rows"
        evaluation = "at the end, with noise and within the same ε, how the held-out rows' scores are spread"
        caveat = f"the folder {PRIVATE}/ and this terminal's text are exact, and must stay here"
    if config.dp != "none" and config.privacy_seed:
        caveat = f"the study gives --privacy-seed, so the coordinator can take the noise off; {caveat}"
    parts = ", ".join(Path(stored.plain(getattr(config, name))).name for name in ("algorithm", "model"))
    label = f"; the label is {config.label or 'the last column'}" if is_table else ""
    lines = {
        "study": f"{Path(config.task).name} by {parts}; {config.rounds:,} rounds, batch {config.batch_size}{label}",
        "leaves": "no row, and nothing of the model that is trained alone; but",
        "  once": once,
        "  rounds": rounds,
        "  scores": evaluation,
        "masks": _masks(config, is_table, shares_figures),
        "beware": caveat,
    }
    return "\n".join(
        textwrap.fill(shown(line, 1000), 120, initial_indent=f"{title:<9}", subsequent_indent=" " * 9)
        for title, line in lines.items()
    )


def _masks(config: Config, is_table: bool, shares_figures: bool) -> str:
    if not config.secure_aggregation:
        why = ", which its robust rule compares" if is_robust(config) else ""
        return f"none: the coordinator sees this site's statistics, its scores and each of its single replies{why}"
    seen = ["the columns' names and kinds" if is_table else "the shape of a sample", "the size of each split"]
    if shares_figures:
        seen.append("by --share-figures this site's own scores")
    if config.task_kind == "fair" and config.fair_groups == "clients":
        seen.append("by --fair-groups clients this site's own loss and accuracy")
    noise = "; the noise is shared, so ε holds only if the other sites add theirs" if config.dp == "client" else ""
    return (
        f"the coordinator sees {', '.join(seen[:-1])} and {seen[-1]}. It learns all else only as a sum over "
        f"{FEWEST_SITES} or more sites{noise}. A sum does not hide what this site alone has, such as a category, a "
        "label or a range of values, nor what it alone has enough rows of to tell, as a large site often "
        "does. If sites drop out or take turns, differences of sums show more, unless every site gives --fewest-sites "
        "with the number of all"
    )


def _part(name: str, wanted: str, own: Config) -> Any:
    """Nothing that the coordinator names is imported or fetched, unless it is built in."""
    # Weights on the hub bring their own network.
    mine = getattr(own, name) if name in own.given or (name == "model" and own.init and own.init == wanted) else None
    if not mine and (wanted in terms.PARTS[name] or (name == "compress" and not is_own(wanted))):
        return wanted
    if not mine:
        raise RefusalError(
            f"the study's {name} is {shown(wanted, 80)}, and a site uses only built-in parts or those that it names "
            f"itself. Get a copy, check it, and give it to join as {flag(name)}."
        )
    # The site's copy of a file may have any path and name. The model's digest shows whether weights are the same.
    is_same = (":" in wanted, wanted.rpartition(":")[2]) == (":" in mine, mine.rpartition(":")[2])
    if not (wanted if name == "init" else is_same):
        raise RefusalError(f"the study's {name} is {shown(wanted or 'none', 80)}, and the site's is another.")
    return mine


def _check_privacy(config: Config, own: Config) -> None:
    if own.label and name_key(own.label) != name_key(config.label):
        raise RefusalError(
            f"the study's label is {shown(config.label or 'the last column')}, and the site insists on another. "
            "Give the same --label at both ends."
        )
    if config.fewest_rows < own.fewest_rows:
        raise RefusalError(
            f"the study asks for categories of {config.fewest_rows} rows, and the site names none of fewer than "
            f"{own.fewest_rows}. Change --fewest-rows at either end."
        )
    if not own.epsilon:
        return
    if config.dp != "example" or config.epsilon > own.epsilon or config.delta > own.delta or config.privacy_seed:
        raise RefusalError(
            f"the site insists on --dp example within --epsilon {own.epsilon:g} and --delta {own.delta:g}, and with no "
            "--privacy-seed. Change the study, or the site's flags."
        )
