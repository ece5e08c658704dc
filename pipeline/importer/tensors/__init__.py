"""A small array language that emits Relax, and computes at compile time whatever it can.

It knows nothing of ONNX. `tensor.py` has the value, and `builder.py` the function under way.
"""
