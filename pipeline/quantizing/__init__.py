"""Turn a float graph into a quantized one whose error is known."""
