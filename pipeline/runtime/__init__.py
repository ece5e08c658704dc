"""Reads, loads and runs an artifact. It needs numpy, tvm_ffi and TVM's runtime libraries only."""
