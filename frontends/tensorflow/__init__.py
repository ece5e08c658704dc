"""TensorFlow to ONNX, through tf2onnx. Only `frontend` can be imported without them."""
