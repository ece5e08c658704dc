"""Runs an artifact on a GPU. Start at `executor.py`; docs/cuda-running.md gives the behaviour."""
