"""Running an exported graph in onnxruntime beside the PyTorch model it came from."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import helper

from fedminimax.errors import InputError, describe
from fedminimax.inference.onnx.pipelines import Pipeline

# Neither is the size that was traced.
BATCH_SIZES = (1, 7)
ERRORS_ONLY = 3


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
            with torch.no_grad():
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
    return f"{value.name}: {_dtype(value).name.replace('object', 'string')} [{sizes}]"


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
