"""PyTorch to ONNX. Only `frontend` can be imported without torch."""
