"""What `--init` names, and the settings that come with it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from safetensors import SafetensorError, safe_open

from fedminimax.config import data_needs, stored, values
from fedminimax.config.catalog import is_hub_name
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.declaration import Setting
from fedminimax.config.model_files import model_of
from fedminimax.config.roles import Role
from fedminimax.errors import InputError, describe


def starting_point(value: Any) -> str:
    """The name of a model on the Hugging Face hub, or the path of a safetensors file. A folder stands for its model."""
    word = re.sub(r"^hf[-_]hub:", "", values.optional_text(value))
    if not word or values.names_hub_model(word):
        return word
    if "/" not in word and not Path(word).exists():
        raise InputError(
            f"{word} does not exist. Give a run's folder, a .safetensors file, or a timm model by its whole name on "
            "the Hugging Face hub, as in timm/resnet18.a1_in1k."
        )
    path = Path(values.optional_file(word))
    if path.is_dir() and not model_of(path).exists():
        raise InputError(f"{path} has no model.safetensors. Give a finished run, or one fold of a cross-validation.")
    if not path.is_dir() and path.suffix.lower() != ".safetensors":
        raise InputError(
            f"{path.name} is not a .safetensors file, and nothing is ever unpickled. Save its state_dict with "
            "safetensors.torch.save_file."
        )
    return str(model_of(path) if path.is_dir() else path)


def facts_of(path: Path) -> dict[str, Any]:
    """What a run saved with the weights in this file. Weights from elsewhere come with nothing."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get("fedminimax", "{}"))
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(
            f"--init {path} is damaged or no safetensors file ({describe(error)}). Copy it again."
        ) from None


def scaling_of(init: str) -> list[dict[str, Any]]:
    """Return the scaling of arrays or images that the model of --init was trained with, if it had one."""
    return [] if not init or is_hub_name(init) else facts_of(Path(init)).get("input_scaling", [])


def inputs_of(encoding: dict[str, Any] | None) -> Any:
    """What each input of a table's model means. Means and scales may differ between sites."""
    columns = (encoding or {}).get("columns", ())
    return list(map(_meaning, columns)) or (encoding or {}).get("indices")


def scales_in(encoding: dict[str, Any] | None) -> list[Any]:
    """Return what `inputs_of` leaves out: how each number is scaled."""
    holders = (encoding or {}).get("columns") or [encoding or {}]
    return [(each.get("mean"), each.get("scale"), each.get("knee") or 0) for each in holders]


def _meaning(column: dict[str, Any]) -> tuple[Any, ...]:
    if "shares" in column:  # A generator's weights depend on all that its column holds.
        return tuple(sorted(column.items()))
    extras = (
        column.get("level", True),
        bool(column.get("knee")),
        *(list(column.get(name, ())) for name in ("cycles", "spikes")),
    )
    return column["name"], column.get("values"), column.get("unit"), column["flag_missing"], extras


def lent_settings(given: Mapping[str, Any], known: Mapping[str, Setting]) -> dict[str, Any]:
    """The defaults that `--init` brings: a hub model is its own architecture, and a run has its settings."""
    if not (init := given.get("init")):
        return {}
    if is_hub_name(init):
        if given.get("model", init) != init:
            raise InputError(f"--init {init} brings its own network. Leave --model out.")
        return {"model": init}
    folder = Path(init).parent
    if given.get("out") and Path(given["out"]).resolve() == folder.resolve():
        raise InputError("--out is the folder that --init starts from, which must stay as it is. Choose another --out.")
    if not (run := stored.of_run(folder, known)):
        return {}
    is_exact = run.get("dp", "none") == "none" or not run.get("statistics_epsilon")
    if (
        given.get("dp", "none") != "none"
        and given.get("statistics_epsilon", 1)
        and is_exact
        and run.get("dataset") == given.get("dataset")
    ):
        raise InputError(
            "--init has learnt from these very rows, and its model is not private, so this one would not be either. "
            "Start from a model of other rows, or leave --init out."
        )
    same_model = given.get("model", run.get("model")) == run.get("model")
    names = [name for name, setting in known.items() if Role.LENT in setting.roles and same_model]
    # No file says which code page it is in, and another one would give its columns other names.
    reading = ("text_encoding",) if _is_local_text(given) else ()
    return {name: run[name] for name in (*names, *reading) if run.get(name)}


def _is_local_text(given: Mapping[str, Any]) -> bool:
    data = SimpleNamespace(dataset=given.get("dataset"), test_data=given.get("test_data"))
    return bool(data.dataset) and data.dataset not in AT_SITES and data_needs.TEXT.is_met(data)
