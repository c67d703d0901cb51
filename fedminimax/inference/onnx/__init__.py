"""A model and its preprocessing as one ONNX file."""
