"""Find the kernels that write and read a cache where it lies."""
