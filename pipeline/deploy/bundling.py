"""Write a folder that runs a model without the compiler, from Python, C++ or a server."""

import dataclasses
import io
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from pipeline.deploy import dockerfiles
from pipeline.deploy.triton.configuration import check_model_name, configuration
from pipeline.deploy.writing import MARK, REQUIREMENTS_FILE, Contents, Editable, write_folder
from pipeline.errors import DeviceError, MachineError, UsageError
from pipeline.loading import ModelOrPath, artifact_from
from pipeline.runtime.format.artifact import Artifact, needs_extra_runtime
from pipeline.runtime.format.generation import refuse_generation
from pipeline.runtime.format.manifest import Manifest, check_tvm_version
from pipeline.runtime.model import Model
from pipeline.runtime.processing.layouts import picture_layout
from targets.link.toolchain import THIS_MACHINE
from targets.link.tvm_runtime import MACHINES, installed, runtime_libraries

_MODEL_FILE, _DOCKERFILE = Path("model.tvmp"), Path("Dockerfile")
_HERE = Path(__file__).parent
_CLI_MODULES = (
    "__init__",
    "answers",
    "console",
    "generating",
    "numbers",
    "overflow_warning",
    "running",
)
_DATA_MODULES = (
    "__init__",
    "input_files",
    "input_folders",
    "label_files",
    "output_files",
    "prompt_files",
)
# The part of the package that runs a model.
_PACKAGE = (
    "__init__.py",
    "errors.py",
    "loading.py",
    "release.py",
    "session/*.py",
    "py.typed",
    "runtime/**/*.py",
    "defaults.py",
    "progress.py",
    *(f"cli/{name}.py" for name in _CLI_MODULES),
    *(f"data/{name}.py" for name in _DATA_MODULES),
)
# Of each distribution: a pattern of its files, and their folder in the bundle.
_THIRD_PARTY = {
    "apache-tvm": {
        "tvm/LICENSE": "licenses/apache-tvm",
        "tvm/NOTICE": "licenses/apache-tvm",
        "tvm/licenses/*": "licenses/apache-tvm",
    },
    "apache-tvm-ffi": {
        "apache_tvm_ffi-*.dist-info/licenses/*": "licenses/apache-tvm-ffi",
        "tvm_ffi/3rdparty/libbacktrace/LICENSE": "licenses/libbacktrace",
    },
}
_HEADERS = {"apache-tvm-ffi": {"tvm_ffi/include/*/": "."}}
_INCLUDE = re.compile(rb'#\s*include\s*[<"]([^>"]+)')
# A library of format 1 has no device layer, and takes TVM's.
_FOR_CUDA_FORMAT_1 = {
    "apache-tvm": {"tvm/lib/libtvm_runtime_cuda.so": "lib"},
    "nvidia-cuda-runtime": {
        "nvidia/cu13/lib/libcudart.so.13": "lib",
        "nvidia_cuda_runtime-*.dist-info/licenses/*": "licenses/nvidia-cuda-runtime",
    },
}


@dataclass(frozen=True)
class Bundled:
    """`folder` has the model's files. For a server, `why_no_batching` is None if it batches.

    `example` has flags for its run.py, and `cpp_example` is the C++ program that suits it.
    """

    folder: Path
    why_no_batching: str | None = None
    example: str = ""
    cpp_example: str = "example model.tvmp"


def bundle(
    model: ModelOrPath,
    folder: str | os.PathLike[str],
    *,
    for_: str | None = None,
    name: str | None = None,
) -> Path:
    """Write a model, or a `.tvmp` file, as a folder that runs without tvm-pipeline installed.

    With `for_="triton"`, the folder is a model repository, and gains the model under `name`.
    An earlier bundle in `folder` is updated. No other file there is changed. Returns the folder.
    """
    write_bundle(model, Path(folder), for_, name)
    return Path(folder)


def write_bundle(model: ModelOrPath, folder: Path, server: str | None, name: str | None) -> Bundled:
    if server not in (None, "triton"):
        raise UsageError(f'cannot bundle for "{server}".\nUse --for triton, or leave it out.')
    if name is not None and not server:
        raise UsageError("only a server's model has a name.\nAdd --for triton, or leave it out.")
    origin = None if isinstance(model, Model) else Path(model)
    artifact = artifact_from(model)
    check_tvm_version(artifact.manifest)
    if server:
        refuse_generation(artifact.manifest.generation, "a Triton bundle")
        artifact.require_stateless("a bundle for Triton")
        name = (origin.stem if origin else "model") if name is None else name
        check_model_name(name)
        contents, reason = _for_triton(artifact, name)
        bundled = Bundled(folder / name, reason)
    else:
        contents, bundled = (
            _for_programs(artifact),
            Bundled(folder, example=_example_flags(artifact.manifest)),
        )
        if artifact.manifest.generation:
            bundled = dataclasses.replace(bundled, cpp_example="step_tokens model.tvmp 20 1 2 3")
    write_folder(bundled.folder, contents, origin)
    return bundled


def _for_programs(artifact: Artifact) -> Contents:
    manifest = artifact.manifest
    own = [_HERE / "CMakeLists.txt", *_files_in(_HERE / "cpp")]
    return {
        REQUIREMENTS_FILE: _requirements(["numpy>=2.1", *_for_preprocessing(manifest)]),
        **_runtime_files(artifact),
        Path("third_party/include.zip"): _zipped_headers(own),
        **{path.relative_to(_HERE): path for path in own},
        Path("run.py"): _HERE / ("generate.py" if manifest.generation else "run.py"),
        _DOCKERFILE: Editable(
            dockerfiles.for_run_script(manifest.target, _example_flags(manifest))
        ),
        _MODEL_FILE: artifact.without_source(),
    }


def _example_flags(manifest: Manifest) -> str:
    if manifest.generation is None:
        return "--inputs in.npz -o out.npz"
    if manifest.generation.speech:
        return "--inputs speech.wav"
    return "--prompt Hello" if manifest.processing.tokenizer else "--tokens 1,2,3"


def _for_triton(artifact: Artifact, name: str) -> tuple[Contents, str | None]:
    from pipeline.deploy.batching.proof import why_no_batching  # It loads onnx, which is slow.

    reason, version = why_no_batching(artifact), Path("1")
    manifest = dataclasses.replace(artifact.manifest, independent_rows=reason is None)
    return {
        # Older Tritons need numpy 1, so whichever the server has must do.
        REQUIREMENTS_FILE: _requirements(["numpy>=1.26"]),
        **{version / place: path for place, path in _runtime_files(artifact).items()},
        version / "model.py": _HERE / "triton/backend.py",
        version / _MODEL_FILE: dataclasses.replace(artifact.without_source(), manifest=manifest),
        _DOCKERFILE: Editable(dockerfiles.for_triton(manifest.target, name)),
        Path("config.pbtxt"): Editable(configuration(manifest, reason)),
    }, reason


def _runtime_files(artifact: Artifact) -> dict[Path, Path]:
    """Each file's place in the bundle, and where it is now."""
    package = _HERE.parent
    modules = (path for pattern in _PACKAGE for path in package.glob(pattern))
    own = {path.relative_to(package.parent): path for path in modules}
    return own | _libraries(artifact) | _installed_files(_THIRD_PARTY)


def _libraries(artifact: Artifact) -> dict[Path, Path]:
    """Those for the processor family that the model was built for."""
    manifest, machine = artifact.manifest, artifact.manifest.target.machine
    needs_tvm_s_cuda = manifest.target.kind == "cuda" and "ptxas" not in manifest.versions
    if machine not in MACHINES or (needs_tvm_s_cuda and machine != THIS_MACHINE):
        raise DeviceError(
            f"the model was built for {machine}, and its libraries cannot be had here.\n"
            "Bundle it where it was built, or `rebuild` it."
        )
    files = {Path("lib", path.name): path for path in runtime_libraries(machine)}
    if not any(map(needs_extra_runtime, artifact.libraries)):
        del files[Path("lib/libtvm_runtime_extra.so")]
    return files | _installed_files(_FOR_CUDA_FORMAT_1) if needs_tvm_s_cuda else files


def _zipped_headers(sources: list[Path]) -> bytes:
    """The headers of TVM that these files include, directly or not. CMake unpacks them."""
    available, pending, file = _installed_files(_HEADERS), [*sources], io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        while pending:
            for name in map(bytes.decode, _INCLUDE.findall(pending.pop().read_bytes())):
                if header := available.pop(Path(name), None):
                    entry = zipfile.ZipInfo(name)
                    entry.external_attr = 0o644 << 16
                    archive.writestr(entry, header.read_bytes(), zipfile.ZIP_DEFLATED)
                    pending.append(header)
    return file.getvalue()


def _installed_files(wanted: dict[str, dict[str, str]]) -> dict[Path, Path]:
    files: dict[Path, Path] = {}
    for name, patterns in wanted.items():
        root = Path(str(installed(name).locate_file("")))
        for pattern, folder in patterns.items():
            if not (found := sorted(root.glob(pattern))):
                raise MachineError(f"the installed {name} lacks {pattern}.\nReinstall it.")
            for each in found:
                files |= {folder / path.relative_to(each.parent): path for path in _files_in(each)}
    return files


def _files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())


def _requirements(others: list[str]) -> str:
    # Exactly the release that the bundled libraries are used with here.
    needed = [f"apache-tvm-ffi=={installed('apache-tvm-ffi').version}", *others]
    return MARK + "".join(f"{each}\n" for each in needed)


def _for_preprocessing(manifest: Manifest) -> list[str]:
    needed = []
    shapes = [spec.shape for spec in (*manifest.inputs, *manifest.outputs)]
    # Two dynamic axes are a batch of sequences more often than a grey picture.
    has_pictures = any(picture_layout(s) and (len(s) > 2 or isinstance(s[0], int)) for s in shapes)
    if manifest.processing.pictures.input if manifest.generation else has_pictures:
        needed.append("pillow>=11")
    if manifest.processing.tokenizer:
        needed.append("tokenizers>=0.20")
    if manifest.generation and manifest.generation.chat_template:
        needed.append("jinja2>=3.1.6")
    if manifest.generation and manifest.generation.speech:
        needed += ["soundfile>=0.13", "soxr>=0.5"]
    return needed
