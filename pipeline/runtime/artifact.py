"""The `.tvmp` file: an uncompressed zip whose weights can be mapped. See docs/artifact.md."""

import hashlib
import json
import mmap
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.errors import ArtifactError
from pipeline.runtime.files import replacing
from pipeline.runtime.manifest import FORMAT_VERSION, Manifest

MANIFEST = "manifest.json"
LIBRARY = "library.so"
WEIGHTS = "weights.bin"
SOURCE = "source/model.onnx"

PAGE_BYTES = 4096
# A zip's local header: 26 bytes, then the lengths of the name and of the extra fields.
_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD_BYTES = 20
# The extra field that Android's zipalign uses for padding; readers skip it.
_PADDING_FIELD = 0xD935
_REBUILD = "Copy or compile it again."


@dataclass(frozen=True)
class Artifact:
    """`weights` is mapped copy-on-write: DLPack cannot pass on a read-only buffer."""

    manifest: Manifest
    library: memoryview
    weights: memoryview
    source: memoryview | None


def map_file(file: BinaryIO) -> memoryview:
    if file.seek(0, 2) == 0:
        return memoryview(bytearray())
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def write_artifact(artifact: Artifact, path: Path) -> None:
    members = {LIBRARY: artifact.library, WEIGHTS: artifact.weights}
    if artifact.source is not None:
        members[SOURCE] = artifact.source
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    manifest = json.dumps({**artifact.manifest.to_json(), "sha256": checksums}, indent=1)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_entry(MANIFEST), manifest)
        for name, content in members.items():
            entry = _entry(name)
            if name == WEIGHTS:
                header = _LOCAL_HEADER.size + len(name) + _ZIP64_FIELD_BYTES + 4
                padding = -(file.tell() + header) % PAGE_BYTES
                entry.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                member.write(content)


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o644 << 16
    return entry


def read_artifact(path: Path) -> Artifact:
    """Checks every member, and loads no code."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            description = json.loads(archive.read(MANIFEST))
            _check_version(path, description["format_version"])
            members = _members(path, archive, map_file(file), description["sha256"])
        manifest = Manifest.from_json(description)
        return Artifact(manifest, members[LIBRARY], members[WEIGHTS], members.get(SOURCE))
    except (
        zipfile.BadZipFile,
        OSError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        struct.error,
    ) as error:
        if path.suffix.lower() == ".onnx":
            raise ArtifactError(
                f"{path} is a model, not a compiled artifact.\n"
                "Run `tvm-pipeline compile` on it first."
            ) from error
        raise ArtifactError(
            f"{path} is damaged, or is not a .tvmp artifact ({error}).\n{_REBUILD}"
        ) from error


def _check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}.\n"
            "Upgrade tvm-pipeline."
        )


def _members(
    path: Path, archive: zipfile.ZipFile, whole: memoryview, checksums: dict[str, Any]
) -> dict[str, memoryview]:
    members = {}
    for name, checksum in checksums.items():
        entry = archive.getinfo(name)
        lengths = _LOCAL_HEADER.unpack_from(whole, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if entry.compress_type != zipfile.ZIP_STORED or (name == WEIGHTS and start % PAGE_BYTES):
            # Another zip tool has repacked the file. It is still whole, but cannot be mapped.
            members[name] = _aligned_copy(archive.read(name))
        else:
            members[name] = whole[start : start + entry.file_size]
        if hashlib.sha256(members[name]).hexdigest() != checksum:
            raise ArtifactError(
                f"{path} is damaged: {name} does not match its checksum.\n{_REBUILD}"
            )
    return members


def _aligned_copy(content: bytes) -> memoryview:
    copy = mmap.mmap(-1, len(content) + 1, access=mmap.ACCESS_COPY)
    copy.write(content)
    return memoryview(copy)[: len(content)]
