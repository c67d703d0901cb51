"""Which studies a site takes part in."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from fedminimax.config import Config, migrations
from fedminimax.config.code_digests import is_own
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, check_honoured, with_role
from fedminimax.config.spellings import name_key
from fedminimax.errors import InputError, flag
from fedminimax.federation import compatibility
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.validation import terms as validation_terms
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


class Consent(NamedTuple):
    """What a site has agreed to in a validation."""

    config: Config
    # The site's own flags.
    own: Config
    model_settings: dict[str, Any]


def check_masks(config: Config, own: Config, insists: Insistence) -> None:
    if (own.secure_aggregation or insists.roster or insists.fewest_sites) and not config.secure_aggregation:
        raise RefusalError(
            "the site insists on masks, and the study has none. Give serve --secure-aggregation true, with three or "
            "more sites and no robust rule."
        )


def config_for(study: pb.Study, own: Config, kind: str) -> Config:
    """The study's settings, if the site's own flags allow them."""
    settings = migrations.completed(_settings_in(study.settings, terms.SHARED))
    settings |= {name: _part(name, str(settings.get(name, "")), own) for name in terms.PARTS}
    settings["metrics"] = _metrics(settings.get("metrics", []), own)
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


def consent_to_validate(study: pb.Study, own: Config, kind: str) -> Consent:
    """The validation's settings and the model's, if the site's own flags allow them."""
    settings, dataset = _settings_in(study.settings, validation_terms.SHARED), f"{kind}-at-sites"
    of_model = _settings_in(study.validation.model_settings, validation_terms.OF_MODEL)
    of_model |= {name: _part(name, str(of_model.get(name, "")), own) for name in ("model", "task")}
    try:
        config = Config(**{name: settings[name] for name in settings.keys() & study.given}, dataset=dataset)
        config = config.settled(**settings)
        validation_terms.check(config)
    except InputError as error:
        raise RefusalError(f"the validation's settings do not work here: {shown(str(error), 400)}") from None
    _check_privacy(config, own.replace(label=None))
    return Consent(config, own, of_model | {"dataset": dataset})


def check_label(label: str, own: Config) -> None:
    if own.label and name_key(own.label) != name_key(label):
        raise RefusalError(
            f"the study's label is {shown(label or 'the last column')}, and the site insists on another. "
            "Give the same --label at both ends."
        )


def _settings_in(told: Mapping[str, str], allowed: Collection[str]) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = {name: json.loads(value) for name, value in told.items()}
    except (ValueError, RecursionError):
        raise MalformedError("settings that are no JSON") from None
    if unknown := settings.keys() - {*allowed}:
        name = min(unknown)
        raise RefusalError(f"the site takes no setting {quoted(name)} from a study. Use the same release at both ends.")
    return settings


def check_data(config: Config, own: Config) -> None:
    """Refuse the site's flags, or a new study's settings, if the site's data cannot honour them."""
    try:
        check_honoured(config)
    except InputError as error:
        raise RefusalError(f"the study's settings do not work here: {error}") from None
    # These flags of the site say what it allows a study, and ask nothing of its data.
    conditions = dict.fromkeys(("label", "fewest_rows", "scaling"))
    check_honoured(own.replace(**conditions, image_column=config.image_column, time_column=config.time_column))


def check_statistics(config: Config, own: Config) -> None:
    """For a site that has told nothing yet."""
    if config.fits_encoding and config.scaling == "exact":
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


def _metrics(wanted: object, own: Config) -> Sequence[str]:
    """Return the site's own copies of the study's --metrics, which may lie anywhere but must have the same names."""
    if not isinstance(wanted, list):
        raise MalformedError("metrics that are no list")
    names = [str(each).rpartition(":")[2] for each in wanted]
    copies = {each.rpartition(":")[2]: each for each in own.metrics}
    if copies.keys() != set(names):
        raise RefusalError(
            f"the study's --metrics are {shown(', '.join(names) or 'none', 200)}, and a site runs only code that it "
            "names itself. Get a copy, check it, and give join the same --metrics."
        )
    return [copies[name] for name in names]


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
    check_label(config.label, own)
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
