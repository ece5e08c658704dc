"""Check a CUDA build for another processor family, such as a Jetson's, through its twin.

The twin is the same build with host code for this machine. It stands for the artifact only if its
kernels and weights are the same to the bit.
"""

import dataclasses
import platform
import struct

from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import TargetInfo
from pipeline.runtime.format.verdict import Verification

# A magic number, a version, the size of this header, and the size of what follows it.
_FATBIN_HEADER = struct.Struct("<IHHQ")
_FATBIN_START = struct.pack("<IHH", 0xBA55ED50, 1, _FATBIN_HEADER.size)


def needs_twin(target: TargetInfo) -> bool:
    return target.kind == "cuda" and target.machine != platform.machine()


def has_same_kernels(artifact: Artifact, twin: Artifact) -> bool:
    def code_of(each: Artifact) -> object:
        tables = [entry.manifest.weights for entry in each.manifest.entries]
        return [*map(_fatbin, each.libraries)], each.manifest.weights, tables

    ours, theirs = code_of(artifact), code_of(twin)
    return ours == theirs and artifact.weights == twin.weights


def by_twin(verification: Verification) -> Verification:
    """The twin's verdict, with what it does not show."""
    return dataclasses.replace(verification, host=platform.machine())


def _fatbin(library: memoryview) -> bytes:
    content = bytes(library)
    if (start := content.find(_FATBIN_START)) < 0:
        return b""
    *_, header_bytes, body_bytes = _FATBIN_HEADER.unpack_from(content, start)
    return content[start : start + header_bytes + body_bytes]
