"""A matrix of weights in a few bits, with a scale for each block of a filter's weights."""
