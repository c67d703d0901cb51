"""A table's encoding as an ONNX graph, from raw columns to the network's inputs.

Each column that the model uses is an input of shape [rows], under the column's name. Numbers are doubles, since
float32 cannot tell large ones apart, and dates are doubles too: seconds since 1970 in UTC. NaN is missing. A number
with a unit comes without it, and the input's `doc_string` names the unit. Categories are strings, as they stand in the
file. A LIBSVM model has one input of doubles, `features`, [rows, indices].
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from fedminimax.data.tabular.amounts import BARE, WORD, amount_of
from fedminimax.data.tabular.encoding import Encoding, Scaling, scalings_of, width
from fedminimax.data.tabular.parsing import date_readings, sentinels
from fedminimax.data.tabular.units import TIME, dimension_of
from fedminimax.data.tabular.words import folded, missing_words

OUTPUT = "encoded"
# The first with RegexFullMatch. StringNormalizer, the older way to ignore case, needs a locale on the system.
OPSET = 20
NOTHING = r"[^\s\S]"
SPACE = r"[\s\p{Z}\p{Cc}\x{200b}\x{feff}]"


class Graph:
    def __init__(self) -> None:
        self.inputs: list[ValueInfoProto] = []
        self.nodes: list[NodeProto] = []

    def input(self, name: str, element: int, *sides: int, unit: str = "") -> str:
        name = f"{name} (column)" if name == OUTPUT else name
        self.inputs.append(helper.make_tensor_value_info(name, element, ["rows", *sides], unit))
        return name

    def add_with(self, outputs: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        names = [f"encoding/{len(self.nodes)}.{place}" for place in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, names[0], **attributes))
        return names

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.add_with(1, operator, *inputs, **attributes)[0]

    def constant(self, value: Any, dtype: type = np.float64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def side_by_side(self, vectors: Iterable[str]) -> str:
        """Float32 [rows, vectors]."""
        axes = self.constant([1], np.int64)
        columns = [self.add("Unsqueeze", self.add("Cast", vector, to=TensorProto.FLOAT), axes) for vector in vectors]
        return self.add("Concat", *columns, axis=1)


def table_graph(encoding: Encoding) -> ModelProto:
    """Its one output, `encoded`, is float32 [rows, inputs] and equals what `read_new_rows` gives."""
    graph = Graph()
    if encoding["kind"] == "libsvm":
        blocks, total = _features(graph, encoding), sum(scaling.width for scaling in scalings_of(encoding))
    else:
        columns = encoding["columns"]
        recodings = encoding["reading"].get("recode", {})
        blocks = [
            (_category if "values" in each else _number)(
                graph, each, _missing(encoding, each), recodings.get(each["name"], {})
            )
            for each in columns
        ]
        total = sum(map(width, columns))
    graph.nodes.append(helper.make_node("Concat", blocks, [OUTPUT], "encoding/output", axis=1))
    output = helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["rows", total])
    whole = helper.make_graph(graph.nodes, "encoding", graph.inputs, [output])
    return helper.make_model_gen_version(whole, opset_imports=[helper.make_opsetid("", OPSET)])


def _missing(encoding: Encoding, column: Encoding) -> list[str]:
    """What --missing has named for the column. A date comes as its seconds."""
    reading = encoding["reading"]
    words = [*reading["missing"], *reading.get("missing_in", {}).get(column["name"], ())]
    if words and column["kind"] == "date":
        seconds = date_readings(pl.Series(words))[reading["date_order"] or "dmy"]
        return words + [str(each) for each in seconds[~np.isnan(seconds)]]
    if words and "unit" in column:
        amounts = [each for each in map(amount_of, words) if each.form not in (BARE, WORD)]
        values = [x * each.factor for each in amounts for x in sentinels([each.number or "1"])]
        # A bare number is no time, so it says nothing of the seconds.
        return list(map(str, values)) + ([] if dimension_of(column["unit"]) == TIME else words)
    return words


def _levels(graph: Graph, values: str, scalings: Sequence[Scaling]) -> str:
    """Float32, of the values' shape. Its last side has a scaling for each place, or one for all."""
    if any(each.knee for each in scalings):
        logs = _asinh(graph, graph.add("Div", values, graph.constant([each.knee or 1 for each in scalings])))
        values = graph.add("Where", graph.constant([each.knee > 0 for each in scalings], bool), logs, values)
    centred = graph.add("Sub", values, graph.constant([each.mean for each in scalings]))
    scores, limit = graph.add("Div", centred, graph.constant([each.scale for each in scalings])), scalings[0].limit
    limited = graph.add("Clip", scores, graph.constant(-limit), graph.constant(limit))
    return graph.add("Cast", limited, to=TensorProto.FLOAT)


def _asinh(graph: Graph, values: str) -> str:
    """onnxruntime has Asinh for float32 alone, which loses a small spread around a large mean."""
    root = graph.add("Sqrt", graph.add("Add", graph.add("Mul", values, values), graph.constant(1)))
    size = graph.add("Log", graph.add("Add", graph.add("Abs", values), root))
    return graph.add("Mul", graph.add("Sign", values), size)


def _cycle(graph: Graph, values: str, period: int) -> list[str]:
    rest = graph.add("Mod", values, graph.constant(period), fmod=1)
    angles = graph.add("Cast", graph.add("Mul", rest, graph.constant(2 * np.pi / period)), to=TensorProto.FLOAT)
    return [graph.add("Sin", angles), graph.add("Cos", angles)]


def _any_of(graph: Graph, conditions: Iterable[str]) -> str:
    return functools.reduce(functools.partial(graph.add, "Or"), conditions)


def _zero_where(graph: Graph, condition: str, values: str) -> str:
    return graph.add("Where", condition, graph.constant(0, np.float32), values)


def _features(graph: Graph, encoding: Encoding) -> list[str]:
    features = graph.input("features", TensorProto.DOUBLE, encoding["last"] - encoding["first"] + 1)
    places = graph.constant([index - encoding["first"] for index in encoding["indices"]], np.int64)
    values, scalings = graph.add("Gather", features, places, axis=1), scalings_of(encoding)
    # Each feature's first spike, then each one's second, and so on. Nothing equals the NaN that fills the gaps.
    layers = itertools.zip_longest(*(each.spikes for each in scalings), fillvalue=np.nan)
    is_apart = [graph.add("IsNaN", values), *(graph.add("Equal", values, graph.constant(each)) for each in layers)]
    levels = _zero_where(graph, _any_of(graph, is_apart), _levels(graph, values, scalings))
    if not (pairs := [(place, spike) for place, each in enumerate(scalings) for spike in each.spikes]):
        return [levels]
    owners, spikes = zip(*pairs, strict=True)
    repeated = graph.add("Gather", values, graph.constant(owners, np.int64), axis=1)
    return [levels, graph.add("Cast", graph.add("Equal", repeated, graph.constant(spikes)), to=TensorProto.FLOAT)]


def _number(graph: Graph, column: Encoding, missing: list[str], changes: Mapping[str, str]) -> str:
    unit = "seconds since 1970" if column["kind"] == "date" else column.get("unit", "")
    values, scaling = graph.input(column["name"], TensorProto.DOUBLE, unit=unit), Scaling.of(column)
    given = values
    for old, new in changes.items():
        for number in sentinels([old]):  # A word cannot come in as a number.
            replacement = graph.constant([*sentinels([new]), np.nan][0])
            values = graph.add("Where", graph.add("Equal", given, graph.constant(number)), replacement, values)
    is_sentinel = [graph.add("Equal", values, graph.constant(sentinel)) for sentinel in sentinels(missing)]
    is_missing = _any_of(graph, [graph.add("IsNaN", values), *is_sentinel])
    is_present = graph.add("Not", is_missing)
    is_spike = [graph.add("And", is_present, graph.add("Equal", values, graph.constant(x))) for x in scaling.spikes]
    parts = [_levels(graph, values, [scaling])] if scaling.level else []
    parts += [part for period in scaling.cycles for part in _cycle(graph, values, period)]
    is_apart = _any_of(graph, [is_missing, *is_spike])
    inputs = [*(_zero_where(graph, is_apart, part) for part in parts), *is_spike]
    return graph.side_by_side([*inputs, is_missing] if column["flag_missing"] else inputs)


def _category(graph: Graph, column: Encoding, missing: list[str], changes: Mapping[str, str]) -> str:
    # Each different text is matched once, however many rows have it.
    texts, _, places = graph.add_with(3, "Unique", graph.input(column["name"], TensorProto.STRING))
    choices = [[value] for value in column["values"]]
    if column["flag_missing"]:
        choices.append(missing_words(missing))
    recoded = dict(zip(changes, folded(pl.Series(list(changes.values()), dtype=pl.String)), strict=True))
    choices = [
        [word for word in dict.fromkeys([*words, *recoded]) if recoded.get(word, word) in words] for words in choices
    ]
    matches = [graph.add("RegexFullMatch", texts, pattern=_pattern(words) if words else NOTHING) for words in choices]
    return graph.add("Gather", graph.side_by_side(matches), places, axis=0)


def _pattern(words: list[str]) -> str:
    """Matches the texts that fold to one of the words."""
    word = "|".join(map(_spellings, words))
    return f"(?i){SPACE}*(?:{word}|'{SPACE}*(?:{word}){SPACE}*'){SPACE}*"


def _spellings(word: str) -> str:
    ending = r"(?:\.0+)?" if re.fullmatch("-?[0-9]+", word) else r"\.?" if word[-1:].isalpha() else ""
    # Lower case turns İ into two characters, which ignoring case does not undo.
    return "".join(map(_forms, word)).replace(_forms("i") + _forms("\u0307"), "(?:İ|i\u0307)") + ending


def _forms(character: str) -> str:
    if character == " ":
        return f"{SPACE}+"
    forms = sorted({character, unicodedata.normalize("NFD", character), *_variants().get(character, "")})
    return "(?:" + "|".join("".join(f"\\x{{{ord(part):x}}}" for part in form) for form in forms) + ")"


@functools.cache
def _variants() -> dict[str, str]:
    """For a character, the others that fold to it: μ has µ, 2 has ² and the full-width ２."""
    variants: dict[str, str] = {}
    for variant in map(chr, [*range(0xA1, 0x250), *range(0x2070, 0x2150), *range(0xFF01, 0xFFEF)]):
        if (plain := unicodedata.normalize("NFKC", variant)) != variant:
            variants[plain.lower()] = variants.get(plain.lower(), "") + variant
    return variants
