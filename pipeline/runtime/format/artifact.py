"""The `.tvmp` file: a zip whose weights can be mapped. See docs/formats.md."""

import dataclasses
import hashlib
import json
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.errors import ArtifactError, UsageError
from pipeline.runtime.format.files import check_replaceable, replacing
from pipeline.runtime.format.manifest import FORMAT_VERSION, Manifest
from pipeline.runtime.format.mappings import (
    map_file,
    map_watched,
    pieces,
    private_memory,
    read_private,
)

MANIFEST = "manifest.json"
LIBRARY = "library.so"
WEIGHTS = "weights.bin"
PROBE = "probe.bin"
TOKENIZER = "tokenizer.json"
SOURCE = "source/model.onnx"
SOURCE_DATA = "source/model.data"
_ENTRIES = "entries/"

PAGE_BYTES = 4096
# A zip's local header: 26 bytes, then the lengths of the name and of the extra fields.
_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD_BYTES = 20
# The extra field that Android's zipalign uses for padding; readers skip it.
_PADDING_FIELD = 0xD935
# A fatbin shrinks to a quarter. It is not compressed inside the library, where the emulator reads
# the very bytes that a GPU would load.
_COMPRESSED_LIBRARY_BYTES = 1 << 20
_REBUILD = "Copy or compile it again."


@dataclass(frozen=True)
class Artifact:
    """`weights` is writable, or mapped copy-on-write: DLPack cannot pass on a read-only buffer.

    `library` is the main plan's, and `other_libraries` are those of the manifest's `other_plans`.
    """

    manifest: Manifest
    library: memoryview
    weights: memoryview
    source: memoryview | None
    source_data: memoryview | None = None
    other_libraries: tuple[memoryview, ...] = ()
    probe_data: memoryview | None = None
    # If processes are to share the weights, what names this code and these weights among them.
    sharing_key: str | None = None
    # The code and the probes of the manifest's `entries`, but for the first one's code.
    entry_members: Mapping[str, memoryview] = dataclasses.field(default_factory=dict)

    def entry(self, position: int) -> "Artifact":
        """An artifact for one entry point, which takes and gives its states like other tensors."""
        prefix, members = f"{_ENTRIES}{position}/", self._code()
        members |= {name.removeprefix(prefix): each for name, each in self.entry_members.items()}
        manifest = self.manifest.entries[position].manifest
        entry = Artifact.of_members(manifest, members | {WEIGHTS: self.weights})
        key = self.sharing_key and f"{_checksum(entry.library)}-{self.sharing_key.split('-')[1]}"
        return dataclasses.replace(entry, sharing_key=key)

    def with_entries(self, entries: Sequence["Artifact"]) -> "Artifact":
        """With these in the places of its entry points. They have the same weights as it has."""
        members: dict[str, memoryview] = {}
        points = []
        for position, (point, entry) in enumerate(zip(self.manifest.entries, entries, strict=True)):
            own = entry._code() if position else {}
            own |= {} if entry.probe_data is None else {PROBE: entry.probe_data}
            members |= {f"{_ENTRIES}{position}/{name}": each for name, each in own.items()}
            points.append(dataclasses.replace(point, manifest=entry.manifest))
        manifest = dataclasses.replace(self.manifest, entries=tuple(points))
        return dataclasses.replace(self, manifest=manifest, entry_members=members)

    def require_stateless(self, action: str) -> None:
        if self.manifest.entries:
            raise stateful_refusal(action)

    def plan(self, position: int) -> "Artifact":
        """An artifact with only this one of the target's plans, and no probe."""
        library, manifest = (self.library, *self.other_libraries)[position], self.manifest
        own = Artifact(
            manifest.plan(position), library, self.weights, self.source, self.source_data
        )
        entries = [self.entry(i).plan(position) for i in range(len(manifest.entries))]
        return own.with_entries(entries) if entries else own

    @property
    def source_bytes(self) -> int:
        return 0 if self.source is None else len(self.source) + len(self.source_data or b"")

    def without_source(self) -> "Artifact":
        return dataclasses.replace(self, source=None, source_data=None)

    def required_source(self) -> memoryview:
        if self.source is None:
            raise ArtifactError(
                "the artifact does not hold its source model: it was saved with --no-source, or is "
                "a bundle's.\nverify, bench, bisect and rebuild need that, and so does profile "
                "without --inputs. Use one that `compile` wrote without --no-source."
            )
        return self.source

    @property
    def libraries(self) -> list[memoryview]:
        """Those of every plan and entry point."""
        members = {**self._code(), **self.entry_members}
        return [content for name, content in members.items() if name.endswith(".so")]

    def _code(self) -> dict[str, memoryview]:
        members = {LIBRARY: self.library}
        for plan, library in zip(self.manifest.other_plans, self.other_libraries, strict=True):
            members[plan.library] = library
        return members

    def members(self) -> dict[str, memoryview]:
        """The members of the file by name, in the file's order."""
        members = {**self._code(), **self.entry_members, WEIGHTS: self.weights}
        if self.probe_data is not None:
            members[PROBE] = self.probe_data
        if tokenizer := self.manifest.processing.tokenizer:
            members[TOKENIZER] = memoryview(tokenizer.encode())
        if self.source is not None:
            members[SOURCE] = self.source
            if self.source_data:
                members[SOURCE_DATA] = self.source_data
        return members

    @staticmethod
    def of_members(manifest: Manifest, members: dict[str, memoryview]) -> "Artifact":
        if len(manifest.other_plans) != max(len(manifest.target.plans) - 1, 0):
            raise ValueError("its plans are not those of its target")
        if TOKENIZER in members:
            tokenizer = str(members[TOKENIZER], "utf-8")
            processing = dataclasses.replace(manifest.processing, tokenizer=tokenizer)
            manifest = dataclasses.replace(manifest, processing=processing)
        source = members.get(SOURCE), members.get(SOURCE_DATA)
        others = tuple(members[plan.library] for plan in manifest.other_plans)
        probe = members[PROBE] if manifest.probe else None
        artifact = Artifact(manifest, members[LIBRARY], members[WEIGHTS], *source, others, probe)
        if not manifest.entries:
            return artifact
        own = {name: each for name, each in members.items() if name.startswith(_ENTRIES)}
        if any(f"{_ENTRIES}{i}/{LIBRARY}" not in own for i in range(1, len(manifest.entries))):
            raise ValueError("an entry point has no code")
        return dataclasses.replace(artifact, entry_members=own)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the content, since the file may be gone or replaced when it is unpickled."""
        contents = {name: b"".join(pieces(member)) for name, member in self.members().items()}
        return _unpickled, (self.manifest, contents)


def stateful_refusal(action: str) -> UsageError:
    return UsageError(
        f"{action} does not take a model with states or several entry points.\n"
        "Use one that takes its states as inputs, and returns their next values as outputs."
    )


def needs_extra_runtime(library: memoryview) -> bool:
    """Whether it calls into libtvm_runtime_extra.so, as TVM's sorts do. Our kernels never do."""
    return b"tvm.contrib." in bytes(library)


def _unpickled(manifest: Manifest, contents: dict[str, bytes]) -> Artifact:
    members = {name: memoryview(content) for name, content in contents.items()}
    return Artifact.of_members(manifest, members | {WEIGHTS: _aligned_copy(contents[WEIGHTS])})


def _checksum(content: memoryview) -> str:
    digest = hashlib.sha256()
    for piece in pieces(content):
        digest.update(piece)
    return digest.hexdigest()


def check_artifact_path(path: Path) -> None:
    check_replaceable(path, "an artifact", lambda old: old.suffix == ".tvmp" or holds_artifact(old))


def write_artifact(artifact: Artifact, path: Path) -> None:
    check_artifact_path(path)
    members, is_cuda = artifact.members(), artifact.manifest.target.kind == "cuda"
    checksums = {name: _checksum(content) for name, content in members.items()}
    manifest = json.dumps({**artifact.manifest.to_json(), "sha256": checksums}, indent=1)
    libraries = (name for name in members if is_cuda and name.endswith(".so"))
    large = {name for name in libraries if len(members[name]) > _COMPRESSED_LIBRARY_BYTES}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # Compressed only if a reader needs zlib anyway.
        archive.writestr(_entry(MANIFEST, is_compressed=bool(large)), manifest)
        for name, content in members.items():
            entry = _entry(name, is_compressed=name in large)
            if name == WEIGHTS:
                header = _LOCAL_HEADER.size + len(name) + _ZIP64_FIELD_BYTES + 4
                padding = -(file.tell() + header) % PAGE_BYTES
                entry.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                member.writelines(pieces(content))


def _entry(name: str, is_compressed: bool) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED if is_compressed else zipfile.ZIP_STORED
    entry.external_attr = 0o644 << 16
    return entry


def holds_artifact(path: Path) -> bool:
    """Whether the file is an artifact, judged by its first bytes and not by its name."""
    try:
        with path.open("rb") as file:
            start = file.read(_LOCAL_HEADER.size + len(MANIFEST))
    except OSError:
        return False
    return start.startswith(b"PK") and start.endswith(MANIFEST.encode())


def read_artifact(path: Path, share_weights: bool = False) -> Artifact:
    """Checks every member, and loads no code. Only shared weights still depend on the file."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            methods = {entry.compress_type for entry in archive.infolist()}
            if not methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise ValueError("a member is compressed in an unknown way")
            description = json.loads(archive.read(MANIFEST))
            _check_version(path, description["format_version"])
            members = _members(path, archive, file, description["sha256"], share_weights)
        artifact = Artifact.of_members(Manifest.from_json(description), members)
        key = "-".join(description["sha256"][name] for name in (LIBRARY, WEIGHTS))
        return dataclasses.replace(artifact, sharing_key=key if share_weights else None)
    except (
        zipfile.BadZipFile,
        OSError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        AttributeError,
        struct.error,
        zlib.error,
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
    path: Path,
    archive: zipfile.ZipFile,
    file: BinaryIO,
    checksums: dict[str, Any],
    share_weights: bool,
) -> dict[str, memoryview]:
    members = {}
    for name, checksum in checksums.items():
        entry = archive.getinfo(name)
        lengths = _LOCAL_HEADER.unpack(read_private(file, entry.header_offset, _LOCAL_HEADER.size))
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if entry.compress_type != zipfile.ZIP_STORED or (name == WEIGHTS and start % PAGE_BYTES):
            # Also if another zip tool has repacked the file. It is whole, but cannot be mapped.
            members[name] = _aligned_copy(archive.read(name))
        elif name == SOURCE_DATA or (name == WEIGHTS and share_weights):
            whole = map_watched(file) if name == SOURCE_DATA else map_file(file)
            members[name] = whole[start : start + entry.file_size]
        else:
            members[name] = read_private(file, start, entry.file_size)
        if _checksum(members[name]) != checksum:
            raise ArtifactError(
                f"{path} is damaged: {name} does not match its checksum.\n{_REBUILD}"
            )
    return members


def _aligned_copy(content: bytes) -> memoryview:
    copy = private_memory(len(content))
    copy[:] = content
    return copy
