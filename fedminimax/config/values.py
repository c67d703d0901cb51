"""Readers for setting values. Each takes a command-line word, a TOML value or a Python value."""

import ast
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedminimax.config.catalog import (
    ALL_MODELS,
    COMPRESSORS,
    DATASETS,
    FEATURE_NETWORKS,
    Catalog,
    is_hub_name,
    normalised,
)
from fedminimax.config.data_kinds import AT_SITES, GIVEN_AS_OBJECTS, holds_frames
from fedminimax.config.user_code import Reference
from fedminimax.errors import InputError, suggestion

Reader = Callable[[Any], Any]

AUTO = "auto"


def whole(least: int, most: int = 2**31 - 1) -> Reader:
    def read(value: Any) -> int:
        amount = _as_float(value)
        if re.fullmatch(r"[1-9]\d{0,2}\.000", str(value).strip()):
            raise InputError(f"{value} may mean {amount:g} or {1000 * amount:.0f}. Write the digits alone.")
        if not (amount.is_integer() and least <= amount <= most):
            raise InputError(f"expected a whole number from {least} to {most:,}, got {value!r}.")
        return int(amount)

    return read


def number(least: float = 0, most: float = 1e30, *, exclusive: bool = False) -> Reader:
    """A number in a range; `exclusive` leaves out the lower end."""

    def read(value: Any) -> float:
        amount = _as_float(value)
        if not least <= amount <= most or (exclusive and amount == least):
            lower = f"above {least:g}" if exclusive else f"of at least {least:g}"
            raise InputError(f"expected a number {lower} and at most {most:g}, got {value!r}.")
        return amount

    return read


positive_number = number(exclusive=True)
share = number(0, 1)


def or_auto(read_number: Reader) -> Reader:
    def read(value: Any) -> float | str:
        try:
            return AUTO if str(value).strip().lower() == AUTO else read_number(value)
        except InputError as error:
            raise InputError(str(error).replace("expected", "expected auto or", 1)) from None

    return read


def factor(value: Any) -> float | str:
    if str(value).strip().lower() == "search":
        return "search"
    if not 0 <= (amount := _as_float(value)) <= 1e30:
        raise InputError(f"expected a positive number, or search; got {value!r}.")
    return amount


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def duration(value: Any) -> float:
    """Seconds, from a number of them, from 90s, 10m, 1h30m or 2d, or from SLURM's [DAYS-]HOURS:MINUTES:SECONDS."""
    word, units = str(value).strip().lower(), {"d": 86_400, "h": 3600, "m": 60, "s": 1}
    term = r"(\d+(?:\.\d+)?)\s*(d|days?|h|hours?|m|mins?|minutes?|s|secs?|seconds?)\s*"
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", word):
        seconds = float(sum(int(part or 0) * unit for part, unit in zip(clock.groups(), units.values(), strict=True)))
    elif re.fullmatch(f"(?:{term})+", word):
        seconds = sum(float(amount) * units[unit[0]] for amount, unit in re.findall(term, word))
    else:
        seconds = _as_float(value)
    if not 0 <= seconds <= 1e9:
        raise InputError(f"expected a length of time such as 90s, 10m, 8h or 08:00:00, got {value!r}.")
    return seconds


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise InputError(f"expected true or false, got {value!r}.")
    return word in ("true", "yes", "1")


def text(value: Any) -> str:
    if isinstance(value, os.PathLike | numbers.Real):
        value = str(value)
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"expected some text, got {value!r}.")
    return value.strip()


def optional_text(value: Any) -> str:
    return "" if value == "" else text(value)


def path(value: Any) -> str:
    """Made absolute, so that a stored config works from any folder."""
    if re.search(r"[\b\t\n\f\r]", word := text(value)):
        raise InputError(f"{word!r} holds a control character. In TOML, put a path with backslashes in single quotes.")
    return str(Path(os.path.expanduser(word)).absolute())  # noqa: PTH111 - Path's raises on ~typo


def several(read_one: Reader) -> Reader:
    def read(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and re.fullmatch(r"""\s*\[\s*(['"]).*\1,?\s*\]\s*""", value):
            value = _literal(value.strip())  # A list as Python or JSON writes it.
        if isinstance(value, str):
            value = value.strip("[] ").split(",") if value.strip("[] ") else ()
        return tuple(map(read_one, value if isinstance(value, Iterable) else [value]))

    return read


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        word = text(value)
        for choice in choices:
            if normalised(choice) == normalised(word):
                return choice
        raise InputError(f"unknown value {word!r}.{suggestion(word, choices)} Choose from: {', '.join(choices)}.")

    return read


def name_or_mark(**marks: str) -> Reader:
    """`auto` or one of the names, which may also be given as the character that it stands for."""
    names = {mark: name for name, mark in marks.items()} | ({"\\t": "tab"} if "tab" in marks else {})
    return lambda value: names.get(str(value)) or one_of("auto", *marks)(value)


def scaling(value: Any) -> str:
    """Read `robust` or `standard`. A stored run may also have `exact`, which no new run takes."""
    return "exact" if value == "exact" else one_of("robust", "standard")(value)


def header(value: Any) -> str:
    """`auto`, `yes`, `none`, or the number of a line."""
    word = str(value).strip().lower()
    word = {"true": "yes", "false": "none", "no": "none"}.get(word, word)
    if word not in ("auto", "yes", "none") and not re.fullmatch(r"[1-9][0-9]{0,8}", word):
        raise InputError(f"expected yes, none, auto, or the header's line counted from 1; got {value!r}.")
    return word


def folds(value: Any) -> int | str:
    """A number of folds, or `clients`."""
    if normalised(str(value)) in ("clients", "client", "leave_one_client_out"):
        return "clients"
    try:
        return whole(0, 100)(value)
    except InputError:
        raise InputError(f"expected a whole number from 0 to 100, or clients; got {value!r}.") from None


def groups(value: Any) -> str:
    """`classes`, `clients`, or a column."""
    word = text(value)
    return word.lower() if word.lower() in ("classes", "clients") else word


def interval(value: Any) -> tuple[float, ...]:
    """LOW,HIGH, or nothing."""
    ends = several(number(-1e30))(value)
    if ends and (len(ends) != 2 or ends[0] >= ends[1]):
        raise InputError(f"expected the lowest and the highest value, as in 0,4095; got {value!r}.")
    return ends


def text_encoding(value: Any) -> str:
    word = optional_text(value)
    try:
        "".encode(word or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f"unknown encoding {word!r}. Give one such as cp1252, cp1251, gbk or shift_jis.") from None
    return word


def optional(read: Reader) -> Reader:
    return lambda value: "" if value == "" else read(value)


def name_in(catalog: Catalog) -> Reader:
    return lambda value: catalog[text(value)].name


def part_in(catalog: Catalog) -> Reader:
    """A built-in name, `file.py:name`, `package.module:name`, or, from Python, the class or function itself."""

    def read(value: Any) -> str:
        if callable(value) or isinstance(value, Reference):
            return Reference.to(value)
        word = text(value)
        is_code = word.endswith(".py") or ":" in word
        return _code(word, f"is the {catalog.kind}, as in mine.py:Name", "name") if is_code else catalog[word].name

    return read


def functions(value: Any) -> tuple[str, ...]:
    """Several of `file.py:name`, or from Python the functions themselves, in a list or under their names."""

    def one(each: Any) -> str:
        is_object = callable(each) or isinstance(each, Reference)
        return Reference.to(each) if is_object else _code(text(each), "is the metric, as in mine.py:error")

    if isinstance(value, Mapping):
        return tuple(Reference.to(function, text(name)) for name, function in value.items())
    return several(one)(value)


def compressor(value: Any) -> str:
    """NAME:AMOUNT, `file.py:Class`, `package.module:Class`, or, from Python, the class itself."""
    if callable(value) or isinstance(value, Reference):
        return Reference.to(value)
    name, _, amount = (word := optional_text(value)).partition(":")
    if word.lower() in ("", "none"):
        return ""
    if name not in COMPRESSORS and (word.endswith(".py") or amount[:1].isidentifier() or ".py:" in word):
        return _code(word, "compresses, as in mine.py:Name", "class")
    name = COMPRESSORS[name].name
    read = {"bits": whole(1, 8), "lowrank": whole(1, 4096)}.get(name, number(0, 1, exclusive=True))
    try:
        return f"{name}:{read(amount):g}"
    except InputError as error:
        raise InputError(f"after {name}: {error} Write as in topk:0.05, bits:4 or lowrank:2.") from None


def dataset(value: Any) -> str:
    """A built-in name, a path, `file.py:name`, `package.module:name`, or, from Python, the function or the rows."""
    if isinstance(value, Reference) or (callable(value) and not hasattr(value, "__getitem__")):
        return Reference.to(value)
    if not isinstance(value, str | os.PathLike | numbers.Real):
        return Reference.to(value, "frame" if holds_frames(value) else "rows")
    word = text(value)
    if word in AT_SITES or word in GIVEN_AS_OBJECTS:
        return word
    is_code = re.fullmatch(r".*\.py(:\w*)?|[\w.]*:\w*", word)
    if is_code and (word.endswith(".py") or not Path(word).exists()):
        return _code(word, "returns the data, as in data.py:load")
    if word in DATASETS or not (Path(word).suffix or os.sep in word or Path(word).exists()):
        return DATASETS[word].name
    return _existing(word)


def model(value: Any) -> Any:
    """A built-in name, one on the hub, `file.py:name`, `package.module:name`, or from Python a factory or a module."""
    if callable(value):
        return value
    word = text(value)
    if is_hub_name(word) and not word.endswith(".py"):
        return word
    if word.endswith(".py") or ":" in word:
        return _code(word, "builds the model, as in model.py:build")
    return ALL_MODELS[word].name


def feature_network(value: Any) -> str:
    if (word := text(value)).startswith("timm/") and is_hub_name(word):
        return word
    try:
        return one_of(*FEATURE_NETWORKS)(word)
    except InputError as error:
        raise InputError(f"{error} Or give timm/NAME, as in timm/resnet18.a1_in1k.") from None


def names_hub_model(word: str) -> bool:
    """A mistyped runs/name is a path, and must not be sent to the hub."""
    is_local = Path(word).exists() or (Path(word).parent.is_dir() and not word.startswith("timm/"))
    return is_hub_name(word) and not is_local and not word.endswith((".safetensors", ".pt", ".pth", ".ckpt", ".bin"))


def _code(word: str, purpose: str, kind: str = "function") -> str:
    source, _, name = word.rpartition(":")
    if word.endswith(".py") or not (source and name):
        raise InputError(f"name both the file and the {kind} that {purpose}; got {word}.")
    return f"{_existing(source)}:{name}" if source.endswith(".py") else word


def optional_file(value: Any) -> str:
    return "" if value == "" else _existing(text(value))


def _existing(word: str) -> str:
    found = Path(path(word))
    if not found.exists():
        neighbours = [entry.name for entry in found.parent.glob(f"*{found.suffix}")]
        raise InputError(f"{found} does not exist.{suggestion(found.name, neighbours) or ' Check the path.'}")
    return str(found)


def keywords(value: Any) -> dict[str, Any]:
    """`hidden=64,32 last_relu=true`, or a JSON object, or a table."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.lstrip().startswith("{") else _assignments(value)
        except ValueError:
            raise InputError(f"expected NAME=VALUE pairs such as hidden=64,32, or JSON; got {value!r}.") from None
    if not isinstance(value, Mapping):
        raise InputError(f"expected a table of names and values, got {value!r}.")
    return {str(name).replace("-", "_"): _storable(name, item) for name, item in value.items()}


def _assignments(words: str) -> dict[str, Any]:
    pairs = [pair.split("=", 1) for pair in re.split(r"[,;\s]+(?=[A-Za-z_][\w-]*\s*=)", words.strip()) if pair]
    return {name.strip(): _literal(word.strip()) for name, word in pairs}


def _literal(word: str) -> Any:
    if word.lower() in ("true", "yes", "on", "false", "no", "off"):
        return word.lower() in ("true", "yes", "on")
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return word


def _storable(name: str, value: Any) -> Any:
    """The value as config.toml will give it back."""
    if isinstance(value, list | tuple):
        return [_storable(name, item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _storable(name, item) for key, item in value.items()}
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"  # As text, both would be true.
    if not isinstance(value, str | int | float):
        raise InputError(f"{name}={value!r} cannot be stored with the run. Use numbers, text, booleans or lists.")
    return float(value) if isinstance(value, float) else value
