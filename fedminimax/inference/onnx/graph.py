"""A model with the steps before and after it as an ONNX graph, which is then run in onnxruntime beside PyTorch."""

import contextlib
import io
import json
import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, compose, helper, numpy_helper
from torch import Tensor, nn

from fedminimax.config.catalog import TABULAR
from fedminimax.data.sources import can
from fedminimax.data.sources.can import ID_BITS, MOST_BYTES
from fedminimax.errors import InputError, describe
from fedminimax.inference.onnx.table_graph import OPSET, table_graph
from fedminimax.inference.predicting import answers, clear_of, prediction_names
from fedminimax.models.copying import deep_copy
from fedminimax.models.false_warnings import without_gradients
from fedminimax.models.int8 import Int8Layer, Int8Linear, QuantizationGrid
from fedminimax.models.sampler import Sampler, as_pixels, generator_input
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.version import __version__

# Of the file's inputs, outputs and metadata.
FORMAT = 1
BATCH = "rows"
# Neither is the size that was traced.
BATCH_SIZES = (1, 7)
ERRORS_ONLY = 3


class Pipeline(nn.Module, ABC):
    """One module whose inputs and outputs have names."""

    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        self.model = model
        self.network = model.sampler.generator if isinstance(model.sampler, Sampler) else model.network

    @abstractmethod
    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        """Made-up inputs, in the order in which `forward` takes them."""


class Classifying(Pipeline):
    """Takes floats as the network does."""

    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        return {"x": torch.rand(count, *self.model.input_shape, generator=rng) * 2 - 1}

    def prepared(self, *inputs: Tensor) -> Tensor:
        return inputs[0].clone()  # A model may change its input in place.

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        x = self.prepared(*inputs)
        x = x.float() / 127.5 - 1 if x.dtype == torch.uint8 else x
        return answers(self.model, self.network(x).reshape(x.shape[0], -1))


class ClassifyingPixels(Classifying):
    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        return {"pixels": torch.randint(256, (count, *self.model.input_shape), generator=rng, dtype=torch.uint8)}


class ClassifyingFrames(Classifying):
    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        shape = (count, self.model.input_shape[-1])
        return {
            "id": torch.randint(2**ID_BITS, shape, generator=rng, dtype=torch.int32),
            "length": torch.randint(MOST_BYTES + 1, shape, generator=rng, dtype=torch.uint8),
            "data": torch.randint(256, (*shape, MOST_BYTES), generator=rng, dtype=torch.uint8),
        }

    def prepared(self, *inputs: Tensor) -> Tensor:
        return can.channels(*inputs)


class Generating(Pipeline):
    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        assert isinstance(self.model.sampler, Sampler)
        noise = torch.rand(count, self.model.sampler.latent_size, generator=rng) * 2 - 1
        return {"noise": noise} | ({"class": self.model.sampler.in_turn(count)} if self._classes else {})

    def forward(self, noise: Tensor, *labels: Tensor) -> dict[str, Tensor]:
        inputs = generator_input(noise, labels[0], self._classes) if labels else noise
        return {"pixels": as_pixels(self.network(inputs))}

    @property
    def _classes(self) -> int:
        return len(self.model.sampler.class_sizes) if isinstance(self.model.sampler, Sampler) else 0


def pipeline_of(model: SavedModel) -> Pipeline:
    if model.input_parts:
        raise InputError(
            "the model takes several inputs, which export cannot name. Use torch.onnx.export on its network."
        )
    if model.sampler:
        return Generating(model)
    if model.encoding and model.encoding["kind"] == "can":
        return ClassifyingFrames(model)
    return ClassifyingPixels(model) if model.input_dtype == "uint8" else Classifying(model)


def graph_of(pipeline: Pipeline) -> tuple[onnx.ModelProto, onnx.ModelProto | None]:
    """The whole graph, and for a table the part of it that encodes the columns."""
    model, encoder = pipeline.model, None
    graph = _traced(deep_copy(pipeline))
    _name_predictions(graph.graph, prediction_names(model))
    if model.encoding and not model.sampler and model.encoding["kind"] in TABULAR:
        encoder = _encoder(model.encoding, [output.name for output in graph.graph.output])
        graph = _after(encoder, graph)
    graph.producer_name, graph.producer_version = "fedminimax", __version__
    facts = {"format": FORMAT, "classes": model.classes, "decision": model.decision and vars(model.decision)}
    if model.multilabel:
        facts |= {"classes": None, "labels": {name: own and vars(own) for name, own in model.multilabel.items()}}
    helper.set_model_props(graph, {"fedminimax": json.dumps(facts)})
    return graph, encoder


def _traced(pipeline: Pipeline) -> onnx.ModelProto:
    # A batch of one would be taken for a fixed size.
    examples = pipeline.examples(2, torch.Generator().manual_seed(0))
    inputs, shapes = tuple(examples.values()), torch.export.ShapesCollection()
    with without_gradients():
        names = list(pipeline(*inputs))
    to_qdq(pipeline.network)
    for tensor in inputs:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    try:
        with _quietly(), torch.no_grad():
            traced = torch.export.export(pipeline, inputs, dynamic_shapes=shapes, strict=False)
            program = torch.onnx.export(
                traced, input_names=list(examples), output_names=names, opset_version=OPSET, dynamo=True, verbose=False
            )
    except Exception as error:
        raise InputError(
            f"PyTorch cannot export --model {pipeline.model.settings['model']}: {describe(error.__cause__ or error)}. "
            "Its forward pass must use standard operators, and branch neither on values nor on the batch size."
        ) from error
    assert program is not None
    _tidy(graph := program.model_proto)
    return graph


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _tidy(model: onnx.ModelProto) -> None:
    """The exporter's notes hold paths of this machine, and outweigh a small model."""
    graph = model.graph
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = BATCH


def _name_predictions(graph: onnx.GraphProto, names: list[str]) -> None:
    """PyTorch has no strings, so it gave the index of the name."""
    for output in graph.output:
        if output.name == "prediction":
            _rename(graph, {"prediction": "prediction_index"})
            graph.initializer.append(numpy_helper.from_array(np.array(names, dtype=object), "prediction_names"))
            graph.node.append(helper.make_node("Gather", ["prediction_names", "prediction_index"], ["prediction"]))
            output.type.tensor_type.elem_type = TensorProto.STRING


def _encoder(encoding: dict[str, Any], results: list[str]) -> onnx.ModelProto:
    encoder = table_graph(encoding)
    renamed = clear_of([column.name for column in encoder.graph.input], results)
    _rename(encoder.graph, renamed, ends=encoder.graph.input)
    return encoder


def _after(encoder: onnx.ModelProto, network: onnx.ModelProto) -> onnx.ModelProto:
    """One graph from raw columns to answers. The prefix keeps the network's names apart from those of the columns."""
    results = {f"network/{output.name}": output.name for output in network.graph.output}
    network = compose.add_prefix(network, "network/")
    encoder.ir_version = network.ir_version
    merged = compose.merge_models(encoder, network, io_map=[("encoded", "network/x")], name="fedminimax")
    _rename(merged.graph, results, ends=merged.graph.output)
    return merged


def _rename(graph: onnx.GraphProto, names: dict[str, str], ends: Iterable[onnx.ValueInfoProto] = ()) -> None:
    """Rename values in the nodes, and in `ends`: the graph's inputs or outputs."""
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    for value in ends:
        value.name = names.get(value.name, value.name)


class Rounding(nn.Module):
    """Gives the nearest value of the grid, or with `in_steps` that value divided by the scale."""

    def __init__(self, grid: QuantizationGrid, in_steps: bool = False) -> None:
        super().__init__()
        self.scale, self.zero_point = nn.Buffer(grid.scale), nn.Buffer(grid.zero_point.to(torch.uint8))
        self.step = nn.Buffer(torch.ones_like(grid.scale)) if in_steps else self.scale

    def forward(self, x: Tensor) -> Tensor:
        levels = _node("QuantizeLinear", torch.uint8, x, self.scale, self.zero_point)
        return _node("DequantizeLinear", torch.float32, levels, self.step, self.zero_point)


class Stored(nn.Module):
    """Whole numbers, with a scale for each output channel."""

    def __init__(self, levels: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.levels, self.scales = nn.Buffer(levels), nn.Buffer(scales)
        # onnxruntime's integer Gemm wants a weight's zero points spelt out.
        self.zeros = nn.Buffer(torch.zeros_like(scales, dtype=torch.int8)) if levels.dtype == torch.int8 else None

    def forward(self) -> Tensor:
        zeros = [] if self.zeros is None else [self.zeros]
        return _node("DequantizeLinear", torch.float32, self.levels, self.scales, *zeros, axis=0)


class QdqLayer(nn.Module):
    def __init__(self, layer: Int8Layer) -> None:
        super().__init__()
        weight, weight_scales, bias, grid, output_grid = layer.kernel()
        self._product, self._is_dense = layer.product, isinstance(layer, Int8Linear)
        # A convolution whose output is not rounded has no integer kernel. Its float kernel gets whole numbers, whose
        # sum does not depend on the order of adding, and the scales come last.
        in_steps = output_grid is None and not self._is_dense
        scales, ones = grid.scale * weight_scales, torch.ones_like(weight_scales)
        self.input = Rounding(grid, in_steps)
        self.weight = Stored(weight.to(torch.int8), ones if in_steps else weight_scales)
        self.bias = Stored(bias.to(torch.int32), ones if in_steps else scales)
        self.scales = nn.Buffer(scales.view(-1, *[1] * (weight.dim() - 2))) if in_steps else None
        self.output = nn.Identity() if output_grid is None else Rounding(output_grid)

    def forward(self, x: Tensor) -> Tensor:
        if self._is_dense and x.dim() != 2:  # Only a matrix makes a Gemm, which adds its bias in integers.
            return self(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        y = self._product(self.input(x), self.weight(), self.bias())
        return self.output(y) if self.scales is None else y * self.scales


def to_qdq(network: nn.Module) -> None:
    """Change a network in evaluation mode, in place. Afterwards it can only be traced.

    Runtimes turn QuantizeLinear and DequantizeLinear into integer kernels. Tracing the layers as they train would store
    their weights as floats.
    """
    layers = [layer for layer in network.modules() if isinstance(layer, Int8Layer)]
    if layers and not any(layer.has_ranges for layer in layers):
        raise InputError("the int8 model has not seen any data, so it has no ranges. Train it for a round or more.")
    for layer in [layer for layer in layers if layer.has_ranges]:
        layer.int8 = QdqLayer(layer)
        # Tracing cannot branch on a buffer, as these two would.
        vars(layer).update(forward=layer.int8.forward)
        if layer.links.norm is not None:
            vars(layer.links.norm).update(forward=nn.Identity().forward)


def _node(operator: str, dtype: torch.dtype, x: Tensor, *others: Tensor, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(operator, (x, *others), attributes, dtype=dtype, shape=x.shape)


def largest_gap(content: bytes, encoder: onnx.ModelProto | None, pipeline: Pipeline) -> float:
    """Relative for outputs beyond ±1, which made-up inputs can drive far."""
    rng, gaps = torch.Generator().manual_seed(1), []
    try:
        session = _session(content)
        for count in BATCH_SIZES:
            if encoder is None:
                inputs = list((examples := pipeline.examples(count, rng)).values())
                feed = {name: tensor.numpy() for name, tensor in examples.items()}
            else:
                feed = {column.name: _cells(column, count) for column in encoder.graph.input}
                inputs = [torch.from_numpy(_session(encoder.SerializeToString()).run(["encoded"], feed)[0])]
            with without_gradients():
                expected = {
                    name: x.double().numpy()
                    for name, x in pipeline(*inputs).items()
                    if not name.startswith("prediction")
                }
            for wanted, actual in zip(expected.values(), session.run(list(expected), feed), strict=True):
                scale = 1 if actual.dtype == np.uint8 else np.maximum(1, np.abs(wanted))
                gaps.append((np.abs(actual.reshape(wanted.shape) - wanted) / scale).max())
    except Exception as error:
        raise InputError(
            f"onnxruntime cannot run the exported model: {describe(error)}. Upgrade it, or replace that operator."
        ) from error
    return float(np.max(gaps))


def signature(value: onnx.ValueInfoProto) -> str:
    """As in `pixels: uint8 [rows, 3, 32, 32]`."""
    sizes = ", ".join(size.dim_param or str(size.dim_value) for size in value.type.tensor_type.shape.dim)
    unit = value.doc_string and f" in {value.doc_string}"
    return f"{value.name}: {_dtype(value).name.replace('object', 'string')} [{sizes}]{unit}"


def _session(content: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = ERRORS_ONLY, torch.get_num_threads()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _cells(column: onnx.ValueInfoProto, count: int) -> NDArray[Any]:
    shape = (count, *(size.dim_value for size in column.type.tensor_type.shape.dim[1:]))
    if _dtype(column).kind == "O":
        return np.full(shape, "", dtype=object)
    return np.random.default_rng(count).normal(size=shape).astype(_dtype(column))


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
