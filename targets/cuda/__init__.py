"""Kernels and toolchain for NVIDIA GPUs."""
