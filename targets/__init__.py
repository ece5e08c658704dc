"""Relax to a native library. `targets.build` has the passes in order."""
