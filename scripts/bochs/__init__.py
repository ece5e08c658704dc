"""Run compiled kernels on a processor that Bochs emulates."""
