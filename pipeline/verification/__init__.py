"""Compare a compiled model with onnxruntime. `checking` has the steps in order."""
