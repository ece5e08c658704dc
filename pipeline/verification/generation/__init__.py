"""The check of a model that generates: its logits, call by call, as its cache fills."""
