"""Attention over a cache, and the parts that ONNX's and onnxruntime's operators share."""
