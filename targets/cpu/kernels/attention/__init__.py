"""Matmul, softmax and matmul in one kernel."""
