"""Open what `torch.save`, `torch.jit.save` and safetensors write. No pickle runs unless trusted."""

import contextlib
import copy
import pickle
import re
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.jit._serialization import load as load_script  # Not public in PyTorch 2.16.

from frontends.frameworks import explained, reason_of
from frontends.graph.files import head
from frontends.protocol import ExportRequest
from frontends.pytorch.state_dicts import load_weights, state_dicts_in
from frontends.tracing.building import call_factory, model_code
from pipeline.errors import ModelError, UsageError

_AGAIN = "Download or save it again."
# A file of `torch.save` that is not a zip starts with a pickle of this number.
_OLD_FORMAT_MARK = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MOST_CLASSES = 200


@contextlib.contextmanager
def opened(source: Any, kind: str, request: ExportRequest) -> Iterator[torch.nn.Module]:
    """The module, with its weights. Within the block, its code can import its neighbours."""
    with model_code(request.model) as (code, factory):
        content = _read(source, kind, request.trust_pickle, code)
        whole = content if isinstance(content, torch.nn.Module) else None
        if isinstance(content, Mapping) and not state_dicts_in(content, names_only=True):
            held = (content[key] for key in sorted(content, key=lambda key: key != "model"))
            whole = next((v for v in held if isinstance(v, torch.nn.Module)), None)
        name = source if isinstance(source, Path) else "the source"
        if whole is not None:
            yield whole
        elif not state_dicts_in(content):
            raise ModelError(f"{name} holds no module or state dict.\nSave model.state_dict().")
        elif factory is None:
            raise UsageError(
                f"{name} is a state dict, which holds weights but no code.\n"
                "Name the model's class with --model file.py:Class or module:factory (model=)."
            )
        else:
            module = _built(factory, request.model_args)
            load_weights(module, content)
            yield module


def _built(factory: Any, arguments: Any) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):  # Initialising weights draws on the user's generator.
        is_built = isinstance(factory, torch.nn.Module)
        module = copy.deepcopy(factory) if is_built else call_factory(factory, arguments)
    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            f"--model gave a {type(module).__name__}, not a torch.nn.Module.\n"
            "Name a module's class, or a function that returns a module."
        )
    return module


def _read(source: Any, kind: str, trusted: bool, code: types.ModuleType | None) -> Any:
    if not isinstance(source, Path):
        return source
    with explained(f"{source} is truncated or damaged", _AGAIN), source.open("rb") as file:
        if kind == "safetensors":
            return safetensors.torch.load_file(source)
        if kind == "pickle" and not trusted:
            return _read_weights(source)
    if kind == "script":
        remedy = "If it uses operators of your own, register them in the file of --custom-ops."
        with explained(f"cannot load {source}", remedy), source.open("rb") as file:
            return load_script(file, map_location="cpu")
    remedy = "Name the file that defines its classes with --model FILE.py."
    with explained(f"cannot unpickle {source}", remedy), source.open("rb") as file:
        unpickler = _unpickler(code)
        if not head(source).startswith(b"PK") and _OLD_FORMAT_MARK not in head(source, 32):
            return unpickler(file).load()
        own: Any = types.ModuleType("pickle")
        own.Unpickler, own.load = unpickler, lambda f, **options: unpickler(f, **options).load()
        return torch.load(file, map_location="cpu", pickle_module=own, weights_only=False)


def _unpickler(code: types.ModuleType | None) -> type[pickle.Unpickler]:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                # A training script saves its classes as members of `__main__`.
                if not hasattr(code, name):
                    raise
                return getattr(code, name)

    return Unpickler


class _Inert:
    """Stands in for any class or function that a checkpoint names, and does nothing."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def _read_weights(path: Path) -> Any:
    """Checkpoints also hold settings and scores, as objects that we need not rebuild."""
    replaced: list[tuple[type, str]] = []
    while True:
        try:
            with torch.serialization.safe_globals([*replaced]), path.open("rb") as file:
                content = torch.load(file, map_location="cpu", weights_only=True)
            break
        except pickle.UnpicklingError as error:
            if "not in the zipfile format" in str(error):
                raise UsageError(
                    f"{path} is in the format from before PyTorch 1.6, and PyTorch "
                    f"{torch.__version__} cannot load that without letting it run code.\n"
                    "If you trust it, pass --trust-pickle (trust_pickle=True)."
                ) from error
            found = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not found or len(replaced) > _MOST_CLASSES:
                raise _needs_trust(path, reason_of(error.__context__ or error)) from error
            replaced.append((type("Inert", (_Inert,), {}), found[1]))
    names = [name for _, name in replaced]
    has_module = any(name.startswith("torch.nn.modules.") for name in names)
    if names and not state_dicts_in(content, names_only=has_module):
        raise _needs_trust(path, f"it names {names[0]}")
    return content


def _needs_trust(path: Path, evidence: str) -> UsageError:
    return UsageError(
        f"{path} is a pickle of a whole module or of other objects ({evidence}), and loading it "
        "would run code from the file.\nIf you trust it, pass --trust-pickle (trust_pickle=True). "
        "Otherwise use a state dict with --model."
    )
