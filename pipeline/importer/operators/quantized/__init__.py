"""Quantized models. Their tensors stay integers wherever that gives the same result."""
