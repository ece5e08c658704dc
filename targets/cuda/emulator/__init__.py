"""A stand-in CUDA driver that runs PTX on the CPU. It checks results, and says nothing of speed.

`environment` puts the driver (`native/`) in front of a process. When that process loads a module,
the driver calls `jit`, which translates the module's PTX to steps that a whole warp takes at once.
Each form of instruction is compiled to a C++ function, once for all kernels.
"""
