"""The formats of stored files, and what it takes to read an earlier one as if this release had written it.

A reader passes a file's content through its `Format`, and knows nothing else of earlier releases.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fedminimax.config.catalog import is_hub_name
from fedminimax.config.code_digests import is_own
from fedminimax.config.data_kinds import AT_SITES, kind_of
from fedminimax.config.input_scaling import has_any_units, why_as_given
from fedminimax.errors import InputError

Settings = Mapping[str, Any]
Content = dict[str, Any]


class Format(NamedTuple):
    # What this release writes. It reads every number from 1 up to this.
    number: int
    # Takes the content and its format's number, and fills in what an earlier release left out.
    upgrade: Callable[[Content, int], Content] = lambda content, found: content

    def check(self, found: object, path: Path) -> None:
        if found not in range(1, self.number + 1):
            raise InputError(f"{path} has format {found!r}, and this release reads {self.number}. Upgrade fedminimax.")

    def read(self, content: Mapping[str, Any], path: Path) -> Content:
        """The content without its `format`, which a file that is written by hand may leave out."""
        rest = dict(content)
        self.check(found := rest.pop("format", self.number), path)
        return self.upgrade(rest, found)


class Added(NamedTuple):
    """A setting that format 1 did not store, with the value that makes such a run go on as it began."""

    earlier: Any
    # Whether a run with these stored settings uses it. A run stores only what it uses.
    is_used: Callable[[Settings], bool]
    # Whether a new run that is made from such a run's config.toml takes it too.
    is_inherited: bool = True
    # Whether runs of format 2 have it in their digests, whatever its value.
    is_digested: bool = False


def depends_on_conventions(settings: Settings) -> bool:
    """Whether `conventions = 1` may give the run other labels or other weights, which its state would not fit.

    The default label may then be the time column, and a LIBSVM file is read without --text-encoding. A distilled
    network has only its last head, and all weights that train take the first one's precision. Below 3, a
    regression on a folder of tables is split and scaled by the pooled targets, and not as its sites would do it.
    """
    model, task = settings.get("model", ""), settings.get("task", "")
    has_other_weights = is_own(model) or is_own(task) or is_hub_name(model)
    return has_other_weights or task == "regress" or bool(settings.get("time_column") or settings.get("text_encoding"))


def _pools_own_clients(settings: Settings) -> bool:
    """Whether the clients are the data's own, and weigh by their rows. The settings of a study name no dataset."""
    is_study = "partition" in settings and "dataset" not in settings
    return settings.get("weighting") == "pooled" and (is_study or settings.get("partition") == "natural")


def _would_scale_inputs(settings: Settings) -> bool:
    """The settings of a study name no dataset. A folder of images that has moved passes for a table."""
    if why_as_given(settings):
        return False
    if "dataset" not in settings:
        return "partition" in settings
    has_moved = kind_of(settings["dataset"]) == "table" and not {"categorical", "standardise", "window"} & {*settings}
    return has_moved or has_any_units(settings)


ADDED = {
    "score": Added("sigmoid", lambda stored: "score_start" in stored),
    "prevalence": Added("pooled", lambda stored: "score_start" in stored),
    "scaling": Added("exact", lambda stored: "categorical" in stored and not stored.get("image_column")),
    # A study at sites may lack it in any format, and is of format 1 if it lacks scaling too.
    "strict": Added(False, lambda stored: "categorical" in stored and "scaling" not in stored, is_inherited=False),
    "r1": Added(0, lambda stored: "latent_size" in stored, is_digested=True),
    "radius": Added(0, lambda stored: "perturbation_penalty" in stored),
    "strata": Added(
        False, lambda stored: stored.get("aggregator", "mean") != "mean" or bool(stored.get("pre_aggregator"))
    ),
    "filter_rule": Added("paper", lambda stored: stored.get("filter") in ("zeno++", "kardam")),
    "stage_anchor": Added("start", lambda stored: stored.get("algorithm") in ("CODA_Plus", "CODASCA")),
    "clip_value": Added(0, lambda stored: stored.get("algorithm") in ("CODA_Plus", "CODASCA")),
    "model_output": Added("logits", lambda stored: is_own(stored.get("model", ""))),
    "statistics_epsilon": Added(0, lambda stored: stored.get("dp", "none") != "none", is_inherited=False),
    "secure_aggregation": Added(False, lambda stored: stored.get("dataset") in AT_SITES, is_inherited=False),
    "keep_split": Added(False, lambda stored: bool(stored.get("init")), is_inherited=False),
    # Stored runs of format 2 lack these as well.
    "near_sizes": Added("equal", _pools_own_clients, is_inherited=False),
    "centuries": Added("posix", lambda stored: "date_order" in stored, is_inherited=False),
    "cell_rules": Added(1, lambda stored: "date_order" in stored, is_inherited=False),
    "conventions": Added(1, depends_on_conventions, is_inherited=False),
    "time_format": Added("number", lambda stored: bool(stored.get("time_column")), is_inherited=False),
    "scale_inputs": Added(False, _would_scale_inputs, is_inherited=False),
    # A 0 was not stored, though the default with personal layers is another.
    "fine_tune_steps": Added(0, lambda stored: bool(stored.get("personal")), is_inherited=False),
    # It never travels to sites, whose study is of format 1 if it lacks model_output too.
    "whole_files": Added(False, lambda stored: "pixel_range" in stored and "model_output" not in stored),
}


def completed(stored: Settings, for_a_new_run: bool = False) -> dict[str, Any]:
    """A run's stored settings, of any format, as this release would store them."""
    wanted = ((name, added) for name, added in ADDED.items() if added.is_inherited or not for_a_new_run)
    # The stored ones keep their order, so that a file that is written back stays the same.
    return {**stored} | {name: added.earlier for name, added in wanted if name not in stored and added.is_used(stored)}


def as_in_format_1(settings: Settings) -> dict[str, Any]:
    """Without what `completed` adds. A digest of these stays the same from release to release."""
    earlier = {name: added.earlier for name, added in ADDED.items() if not added.is_digested}
    return {name: value for name, value in settings.items() if name not in earlier or value != earlier[name]}


def _config(settings: Content, found: int) -> Content:
    return completed(settings, for_a_new_run=True) if found == 1 else settings


def _status(status: Content, found: int) -> Content:
    return {"code": [], "higher_is_better": True} | status


def _checkpoint(manifest: Content, found: int) -> Content:
    """Format 1 has no file of metrics, since its state holds the rows, and has a digest of a study's clients."""
    identity, state = manifest["identity"], {"collapse": "", "attendance": None} | manifest["state"]
    identity = {"code": {}, "first_code": {}, "first_settings": identity["settings"]} | identity
    # The run is told once of the rules that have been replaced, since its next checkpoint has its `conventions`.
    settings = completed(identity["settings"])
    state["predates_conventions"] = "conventions" in settings and "conventions" not in identity["settings"]
    identity["settings"] = settings
    if identity["settings"].get("dataset") in AT_SITES:
        identity["clients"] = ""
    if state["recorder"]:
        state["recorder"] = {"collapse": ""} | state["recorder"]
    # The release that first stored a yardstick also brought the penalty on a generator's spread.
    state["predates_spread"] = "yardstick" not in state
    state.setdefault("yardstick", {"method": state["recorder"]["method"] if state["recorder"] else ""})
    if found < 3 and "auto_rate" in state["server"]:
        state["server"] = state["server"] | {"auto_rate": _auto_rate(state["server"]), "outcome": None}
    return {"metrics": None} | manifest | {"identity": identity, "state": state}


def _auto_rate(server: Content) -> Content:
    """The rate goes on from where it stood. The earlier rule's memory of the loads has no counterpart."""
    stored = server["auto_rate"]
    kept = {name: stored[name] for name in ("wanted", "highest", "ceiling", "last", "undone", "undone_in_a_row")}
    return kept | {"rounds": server["round"] - stored["undone"]}


def _account(account: Content, found: int) -> Content:
    return account | {"replies": {name: {"reports": {}} | each for name, each in account["replies"].items()}}


CONFIG = Format(2, _config)
STATUS = Format(1, _status)
# One of format 3 has what the automatic rate knows of the outcome.
CHECKPOINT = Format(3, _checkpoint)
# One of format 2 leaves out a frozen base, and says where to find it. One of format 3 scales its inputs.
# One of format 4 generates a table's rows, points or signals.
MODEL = Format(4)
PERSONAL_MODELS = Format(1)
FOR_SITES = Format(1)
OWN_THRESHOLD = Format(1)
# The digests of a run's rows, and their roles. One of format 1 lacks their groups, and any may lack sketches.
ROW_RECORD = Format(2)
# A private run's account of the sums that it has released, of the held-out rows or of the training rows.
RELEASES = Format(1)
# A site's account of the ε that it has spent.
ACCOUNT = Format(1, _account)
# What the ends of a study have agreed on. One of format 1 has neither masks nor an id. Only one whose
# coordinator sends a trained model, to start from or to validate, has format 3.
AGREEMENT = Format(3)
# Invitations and their register. An invitation of format 1 is no token: the site connects with it.
INVITATION = Format(2)
# A site's own keys and its data's account; the keys that it has seen, and the sums that it has helped to open.
SITE_STATE = Format(1)
MASKS = Format(1)
# The states and replies that a site keeps, and the sums that a coordinator does.
SITE_TENSORS = Format(1)
# The sum of the sites' summaries, until a study begins with it.
KEPT_SUMMARY = Format(1)
SWEEP_FILE = Format(1)
# A sweep keeps its number, since its runs take that format's defaults (`experiments/sweeps/earlier_formats.py`).
SWEEP_MANIFEST = Format(3)
