"""Quantize the weights of a model that generates, within a bound on its probabilities' error."""
