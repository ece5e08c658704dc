"""How long steps say what they are doing."""

from collections.abc import Callable

# Hears a short description of each step as it starts.
Progress = Callable[[str], None]


def silent(_step: str) -> None:
    pass
