"""Inputs from files, and outputs to files."""
