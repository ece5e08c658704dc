"""Real samples: read from the user's files or iterable, and kept on disk."""
