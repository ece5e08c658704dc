"""ONNX to Relax. Imported only in the build worker, since it loads TVM."""
