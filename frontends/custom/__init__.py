"""Operators that the user defines. `definitions` says what a definition is."""
