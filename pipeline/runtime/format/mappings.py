"""A file's content in memory, also when another program writes into that file, as `cp` does."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import BinaryIO

from pipeline.errors import ArtifactError

_CHUNK_BYTES = 16 * 2**20


class _WatchedMapping(mmap.mmap):
    """A mapping of content that is seldom read.

    After a change, reading would mislead or end in SIGBUS.
    """

    def watch(self, file: BinaryIO) -> None:
        self._name, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._now()

    def check(self) -> None:
        if self._now() != self._stamp:
            raise ArtifactError(
                f"{self._name} was overwritten after it was loaded, so its source model is gone.\n"
                "Load it again."
            )

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def map_file(file: BinaryIO, access: int = mmap.ACCESS_COPY) -> memoryview:
    if file.seek(0, 2) == 0:
        return memoryview(bytearray())
    return memoryview(mmap.mmap(file.fileno(), 0, access=access))


def map_watched(file: BinaryIO) -> memoryview:
    """Read-only. `pieces` refuses it once the file has changed."""
    mapping = _WatchedMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.watch(file)
    return memoryview(mapping)


def private_memory(size: int) -> memoryview:
    """Memory that is writable and starts on a page boundary."""
    mapping = mmap.mmap(-1, size + 1, access=mmap.ACCESS_COPY)
    # With large pages, weights stream from memory faster. A kernel may have been built without.
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)[:size]


def read_private(file: BinaryIO, start: int, size: int) -> memoryview:
    if start + size > file.seek(0, os.SEEK_END):
        raise EOFError("it ends too soon")
    content = private_memory(size)
    file.seek(start)
    file.readinto(content)  # type: ignore[attr-defined]
    return content


def pieces(content: memoryview) -> Iterator[memoryview]:
    """The content in order. The pages of a read-only mapping are given back once they are read."""
    for start in range(0, len(content), _CHUNK_BYTES):
        if isinstance(content.obj, _WatchedMapping):
            content.obj.check()
        yield content[start : start + _CHUNK_BYTES]
        if content.readonly and isinstance(content.obj, mmap.mmap):
            content.obj.madvise(mmap.MADV_DONTNEED)
