"""The tensors that a model keeps between calls, for one sequence of calls."""
