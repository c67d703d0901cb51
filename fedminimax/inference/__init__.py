"""Using a trained model: from Python, on a file of new rows, or as an ONNX graph."""
