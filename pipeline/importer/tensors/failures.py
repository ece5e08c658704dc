"""Why a node cannot be imported. The walk over the graph adds which node it is."""


class Unsupported(Exception):
    """The node is valid, but has no compiled form."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


class Contradiction(Exception):
    """The node can never run on tensors of these shapes and types."""
