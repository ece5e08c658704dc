"""What a decoder computes from positions and lengths: how far that holds, and for each row."""
