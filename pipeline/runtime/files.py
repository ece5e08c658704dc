"""Write a file whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pipeline.errors import MachineError, UsageError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    final = path.resolve()  # Through a link, not over it.
    draft = final.with_name(f".{secrets.token_hex(8)}.part")
    try:
        if final.exists() and not final.is_file():
            raise UsageError(f"{path} is not an ordinary file.\nName a file to write.")
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if final.exists():
                shutil.copymode(final, draft)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise MachineError(
                f"cannot write {path}: the disk is full.\nFree some space."
            ) from error
        raise UsageError(f"cannot write {path}: {error.strerror}.\nChoose another path.") from error
