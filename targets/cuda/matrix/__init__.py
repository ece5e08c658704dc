"""Kernels that multiply tiles in shared memory: convolution, matrix products and attention."""
