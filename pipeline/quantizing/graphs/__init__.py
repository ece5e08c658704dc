"""Find the layers of an ONNX graph, and write them again in fewer bits."""
