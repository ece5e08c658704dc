"""tvm_ffi imports torch wherever that is installed, which takes seconds and serves nothing here."""

import importlib
import sys
import threading

_importing = threading.Lock()


def import_ffi_without_torch() -> None:
    with _importing:
        if "tvm_ffi" in sys.modules or "torch" in sys.modules:
            return
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("tvm_ffi")
        finally:
            del sys.modules["torch"]
