"""tvm_ffi imports torch and CUDA's bindings wherever they are installed, which serves nothing here.

The first takes seconds, and the second 7 MB.
"""

import importlib
import sys
import threading

_importing = threading.Lock()


def import_ffi_without_torch() -> None:
    with _importing:
        if "tvm_ffi" in sys.modules:
            return
        hidden = [name for name in ("torch", "cuda.bindings") if name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            importlib.import_module("tvm_ffi")
        finally:
            for name in hidden:
                del sys.modules[name]
