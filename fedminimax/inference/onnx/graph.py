"""From a pipeline to an ONNX graph."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper, numpy_helper

from fedminimax.errors import InputError, describe
from fedminimax.inference.answers import clear_of, prediction_names
from fedminimax.inference.onnx.pipelines import Pipeline
from fedminimax.inference.onnx.qdq import to_qdq
from fedminimax.inference.onnx.table_graph import table_graph
from fedminimax.inference.rows import input_kind
from fedminimax.version import __version__

# Of the file's inputs, outputs and metadata.
FORMAT = 1
OPSET = 20
BATCH = "rows"


def graph_of(pipeline: Pipeline) -> tuple[onnx.ModelProto, onnx.ModelProto | None]:
    """The whole graph, and for a table the part of it that encodes the columns."""
    model, encoder = pipeline.model, None
    graph = _traced(copy.deepcopy(pipeline))
    _name_predictions(graph.graph, prediction_names(model))
    if model.encoding and not model.sampler and input_kind(model) == "table":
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
    with torch.no_grad():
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
    for output in (output for output in graph.output if output.name == "prediction"):
        _rename(graph, {"prediction": "prediction_index"})
        graph.initializer.append(numpy_helper.from_array(np.array(names, dtype=object), "prediction_names"))
        graph.node.append(helper.make_node("Gather", ["prediction_names", "prediction_index"], ["prediction"]))
        output.type.tensor_type.elem_type = TensorProto.STRING


def _encoder(encoding: dict[str, Any], results: list[str]) -> onnx.ModelProto:
    encoder = table_graph(encoding, OPSET)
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
