"""timm's networks, by their names on the Hugging Face hub."""

import importlib.util
import inspect
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError, suggestion
from fedminimax.utils.requirements import check_versions


@dataclass(frozen=True)
class Normalisation:
    """A forward pre-hook that takes pixels in [−1, 1] to what the network was trained on. A hook adds no key."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __call__(self, network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        x = inputs[0] / 2 + 0.5
        grey = x.shape[1] != len(self.mean)
        channels = [x.mean(1)] * len(self.mean) if grey else x.unbind(1)
        scales = zip(channels, self.mean, self.deviation, strict=True)
        return torch.stack([(channel - mean) / deviation for channel, mean, deviation in scales], 1)


def drop_normalisation(network: nn.Module) -> None:
    """For a network whose inputs are scaled in another way. Grey images still fill all its channels."""
    for key, hook in network._forward_pre_hooks.items():
        if isinstance(hook, Normalisation):
            halves = (0.5,) * len(hook.mean)
            network._forward_pre_hooks[key] = Normalisation(halves, halves)


def hub_model(name: str, input_shape: tuple[int, ...], outputs: int, **arguments: Any) -> nn.Module:
    """The architecture with random weights. Those of timm's own models are built without the network."""
    check_name(name)
    if len(input_shape) != 3 or input_shape[0] not in (1, 3):
        raise InputError(
            f"{name} takes grey or colour images, and the samples have shape {input_shape}. For a table of images, "
            "give --image-column."
        )
    network = architecture(name, num_classes=outputs, **arguments)
    own = network.pretrained_cfg
    size = tuple(own["input_size"][1:])
    if own.get("fixed_input_size") and input_shape[1:] != size and "img_size" not in arguments:
        raise InputError(f"{name} takes images of {size[0]}×{size[1]} only. Give --image-size {size[0]}.")
    network.register_forward_pre_hook(Normalisation(tuple(own["mean"]), tuple(own["std"])))
    return network


def architecture(name: str, **arguments: Any) -> Any:
    check_name(name)
    return _timm(name).create_model(_timms_name(name), **arguments)


def check_name(name: str) -> None:
    timm, (owner, _, model) = _timm(name), name.partition("/")
    if owner != "timm":
        if "architecture" not in json.loads(fetch(name, "config.json").read_bytes()):
            raise InputError(
                f"{name} is not one of timm's image networks, and only those are taken by name. Load it in Python and "
                "give it to Config as the model, as examples/text_lora.py does with a text encoder."
            )
    elif model not in (known := timm.list_pretrained()) and model not in timm.list_models():
        hint = suggestion(model, known) or " Check the name, or upgrade timm."
        raise InputError(f"timm {timm.__version__} has no model {model!r}.{hint}")


def in_current_layout(name: str, weights: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Many of the hub's files are older than their network's code, which converts them as it loads them."""
    architecture = getattr(network, "pretrained_cfg", {}).get("architecture", "")
    timm = _timm(name)
    family = inspect.getmodule(timm.models.model_entrypoint(architecture)) if timm.is_model(architecture) else None
    convert = getattr(family, "checkpoint_filter_fn", None)
    return convert(weights, network) if convert else weights


def fetch(name: str, file: str = "model.safetensors", revision: str = "") -> Path:
    """From the hub's cache if it is there, so that a resumed run and an offline node get the same weights."""
    _timm(name)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(kept := try_to_load_from_cache(name, file, revision=revision or None), str):
        return Path(kept)
    try:
        return Path(hf_hub_download(name, file, revision=revision or None))
    except Exception as error:  # The hub's client and its HTTP library each have their own.
        raise InputError(
            f"cannot fetch {file} of {name} from the Hugging Face hub ({type(error).__name__}). Check the whole name, "
            f"as in timm/resnet18.a1_in1k. For a machine that is offline, run `fedminimax download {name}` on one "
            "that shares its HF_HOME."
        ) from None


def cached_weights(name: str) -> tuple[Path, ...]:
    """Return the safetensors files of a model that the hub's cache holds. Nothing is fetched."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The name is that of a folder which is gone.
        for file in ("model.safetensors", "model.safetensors.index.json"):
            if isinstance(kept := try_to_load_from_cache(name, file), str):
                return tuple(sorted(Path(kept).parent.glob("model*.safetensors")))
    return ()


def revision_of(file: Path) -> str:
    """The cache keeps each commit's files in a folder of its name."""
    return file.parent.name


def _timms_name(name: str) -> str:
    return name.removeprefix("timm/") if name.startswith("timm/") else f"hf-hub:{name}"


def _timm(name: str) -> Any:
    if not importlib.util.find_spec("timm"):
        raise InputError(f'{name} needs timm. In the checkout, run: pip install ".[timm]"')
    check_versions("timm")
    return importlib.import_module("timm")
