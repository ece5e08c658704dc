"""Load a framework only when a model needs it, and keep its noise and its errors in bounds."""

import contextlib
import importlib
import io
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator

from packaging.version import Version

from pipeline.errors import MachineError, ModelError, PipelineError

EXTRAS = {
    "torch": ("torch", "onnxscript", "safetensors"),
    "tensorflow": ("tensorflow", "tf2onnx"),
    "huggingface": ("torch", "onnxscript", "transformers"),
}
# Before 2.11, the exporter silently ignores our translations, and its results are wrong.
_OLDEST = {"torch": "2.11"}
_REASON_LENGTH = 400
# The exporters keep their state in globals, so they could not run side by side in any case.
_quiet_lock = threading.RLock()


def require(extra: str, purpose: str) -> None:
    """Import the packages of an extra, or give the command that installs them."""
    for package in EXTRAS[extra]:
        try:
            with quietly():
                module = importlib.import_module(package)
        except (ImportError, OSError) as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
            state = "is not installed" if is_absent else f"does not load: {reason_of(error)}"
            raise MachineError(
                f"{purpose} needs {package}, which {state}.\n"
                f'Run `pip install ".[{extra}]"` in the checkout of tvm-pipeline, '
                f"or `pip install {' '.join(EXTRAS[extra])}`."
            ) from error
        if upgrade := upgrade_for(package, version := module.__version__):
            raise MachineError(f"{purpose} needs a later {package} than {version}.\n{upgrade}")


def upgrade_for(package: str, version: str) -> str | None:
    """The remedy, if that version is too old. People often have a framework before our extra."""
    oldest = _OLDEST.get(package)
    if oldest and Version(version).release < Version(oldest).release:
        return f'Run `pip install "{package}>={oldest}"`.'
    return None


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Whoever holds such an object has imported its module, so this imports nothing."""
    home = sys.modules.get(module)
    return any(isinstance(value, getattr(home, name, ())) for name in classes)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Frameworks warn, log and print, some of it from C++ straight to the descriptors."""
    with _quiet_lock, contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        _flush()
        nowhere = stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):  # A daemon may have closed it.
                stack.callback(_restore, descriptor, os.dup(descriptor))
                os.dup2(nowhere.fileno(), descriptor)
        # sys.stderr stays: a log handler that is made meanwhile would keep a stand-in for good.
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield


def _restore(descriptor: int, saved: int) -> None:
    _flush()
    os.dup2(saved, descriptor)
    os.close(saved)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def reason_of(error: BaseException) -> str:
    """One plain line of a message that may fill a screen."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[\d;]*m", "", str(error)).splitlines()]
    # These only announce the message that follows them.
    preambles = ("Exception encountered", "in user code", "File ", "The following operation")
    telling = [line for line in lines if line and not line.startswith(preambles)] or [""]
    if lines and lines[0].startswith(("in user code", "The following operation")):
        telling = [line for line in telling if re.match(r"\w*(Error|Exception): ", line)] or telling
    text = telling[0].removeprefix(f"{type(error).__name__}: ")[:_REASON_LENGTH]
    if isinstance(error, PipelineError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@contextlib.contextmanager
def explained(what: str, remedy: str, kind: type[PipelineError] = ModelError) -> Iterator[None]:
    """Report a failure of other people's code as one of our errors."""
    try:
        yield
    except (PipelineError, MemoryError):
        raise
    except (Exception, SystemExit) as error:  # A script may parse its arguments when imported.
        raise kind(f"{what}: {reason_of(error)}\n{remedy}") from error
