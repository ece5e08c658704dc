"""The check of generation: a tiny decoder, whose tokens and logits onnxruntime gives too."""
