"""Turn a decoder that appends to its cache into graphs that write the cache in place.

A source gives a decoder as optimum writes it, and `rewriting.py` runs the steps from there.
"""
