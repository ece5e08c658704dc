"""The matmul with weights in a few bits. `plans` chooses, and `kernel` writes the loops."""
