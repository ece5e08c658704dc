"""Measure the candidates for each kernel, and record the fastest."""
