"""Generate text, one token at a time, from an artifact that was built for it."""
