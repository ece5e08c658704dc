"""Layers that multiply bytes. Their sums are exact, and so the same on every processor."""
