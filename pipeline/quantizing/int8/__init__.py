"""Choose the scales of int8 layers from what the samples show."""
