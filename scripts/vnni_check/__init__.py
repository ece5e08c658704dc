"""Run the kernels for AVX-512 VNNI on an emulated Tiger Lake."""
