"""`export`: a model and its preprocessing as one checked ONNX file."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from fedminimax.data.reading import check_encoding
from fedminimax.errors import InputError
from fedminimax.inference.writing import check_target
from fedminimax.models.copying import deep_copy
from fedminimax.models.row_sampler import RowSampler
from fedminimax.models.sampler import ArraySampler
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.files import result_file
from fedminimax.utils.outputs import check_replaceable, head
from fedminimax.utils.requirements import check_versions

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
EXPECTED_GAP = 1e-4
# An ONNX file's `producer_name`, as protobuf writes that field near the start.
PRODUCER = b"\x12\x0afedminimax"


@dataclass(frozen=True)
class Exported:
    inputs: list[str]
    outputs: list[str]
    # The largest difference between onnxruntime's and PyTorch's outputs on made-up inputs.
    gap: float
    warnings: list[str]


def export(model: SavedModel, out: Path) -> Exported:
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        raise InputError(f'export needs {", ".join(missing)}. In the checkout, run: pip install ".[onnx]"')
    check_versions("onnx")
    model.check_sound()
    if isinstance(model.sampler, RowSampler | ArraySampler):
        raise InputError("of generators, only those of images can be exported. Draw rows with `fedminimax sample`.")
    check_encoding(model.encoding)
    check_target(out, ".onnx")
    check_replaceable(out, "export", is_own=lambda path: PRODUCER in head(path, 32))
    from fedminimax.inference.onnx import graph as onnx_graph  # It imports the optional packages.

    # ONNX runtimes have few float64 kernels.
    pipeline = onnx_graph.pipeline_of(deep_copy(model)).cpu().float().eval()
    graph, encoder = onnx_graph.graph_of(pipeline)
    content = graph.SerializeToString()
    gap = onnx_graph.largest_gap(content, encoder, pipeline)
    with result_file(out) as file:
        file.write(content)
    # A generator's pixel may round either way.
    is_close = gap <= (1 if model.sampler else EXPECTED_GAP)
    warning = f"on made-up inputs, onnxruntime differs from PyTorch by up to {gap:.2g}. Compare them on your own rows."
    inputs, outputs = (list(map(onnx_graph.signature, values)) for values in (graph.graph.input, graph.graph.output))
    return Exported(inputs, outputs, gap, list(filter(None, [model.warning, "" if is_close else warning])))
