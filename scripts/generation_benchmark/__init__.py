"""The parts of benchmark_generation.py. Each job runs in a process of its own."""
