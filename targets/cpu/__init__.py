"""Kernels and toolchain for x86-64 and aarch64 processors."""
