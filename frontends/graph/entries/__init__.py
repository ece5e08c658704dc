"""Models with several entry points, or with tensors that live on between calls.

Such a model is one ordinary ONNX graph. Its metadata says which of its inputs and outputs belong to
each entry point, and which of them are states.
"""

from frontends.graph.entries.declaration import (
    DeclaredEntry,
    DeclaredState,
    read_entries,
    updates_of,
    write_entries,
)
from frontends.graph.entries.joining import Entry, State, declare_states, join_entries
from frontends.graph.entries.splitting import entry_model

__all__ = [
    "DeclaredEntry",
    "DeclaredState",
    "Entry",
    "State",
    "declare_states",
    "entry_model",
    "join_entries",
    "read_entries",
    "updates_of",
    "write_entries",
]
