"""Using a trained model: from Python, on a file of new rows, or as ONNX."""

from fedminimax.serving.trained import TrainedModel, load

__all__ = ["TrainedModel", "load"]
