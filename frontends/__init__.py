"""Any source to one clean ONNX graph. `frontends.loading` has the steps in order."""
