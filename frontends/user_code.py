"""Import the Python files and modules that the user names."""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from frontends.frameworks import explained, quietly
from pipeline.errors import UsageError


@contextlib.contextmanager
def imported(name: str, flag: str) -> Iterator[ModuleType]:
    """A file or a dotted module. Within the block, its neighbours can be imported too."""
    path = Path(name).expanduser().absolute()
    is_file = name.endswith(".py") or "/" in name
    if is_file and not path.is_file():
        raise UsageError(f"cannot read {name}: No such file.\nCheck the path given to {flag}.")
    folders = [str(Path.cwd())]
    if is_file:
        folders = [str(_package_root(path)), *folders, str(path.parent)]
    sys.path[:0] = folders
    importlib.invalidate_caches()
    try:
        remedy = f"Check that Python can import what {flag} names."
        with explained(f"cannot import {name}", remedy, UsageError), quietly():
            module = _run_file(path) if is_file else importlib.import_module(name)
        yield module
    finally:
        for folder in folders:
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)


def _package_root(path: Path) -> Path:
    return next(folder for folder in path.parents if not (folder / "__init__.py").exists())


def _run_file(path: Path) -> ModuleType:
    """Run it anew each time, under a name that takes no other module's place."""
    package = path.parent.relative_to(_package_root(path)).parts  # For its relative imports.
    unique = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    loader = SourceFileLoader(".".join([*package, unique]), str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    # Not from cached bytecode, which misses an edit made within the same second.
    exec(loader.source_to_code(path.read_bytes(), path), vars(module))
    return module
