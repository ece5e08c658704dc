"""A digest of everything that shapes a build, by which the cache knows it again."""

import copy
import hashlib
import pickletools
import platform

from frontends.graph.entries import read_entries
from frontends.graph.storage import DATA_FILE
from pipeline.building.buildable import Buildable
from pipeline.installation import (
    code_digest,
    file_digest,
    file_stamps,
    installed_version,
    source_files,
)
from targets.options import BuildOptions

# Those that import a model, fold its constants or generate its code.
_TOOLS = (
    "tvm-pipeline", "apache-tvm", "apache-tvm-ffi", "numpy", "onnx", "onnxruntime",
    "onnxruntime-gpu", "onnxslim", "nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-nvrtc",
    "nvidia-cuda-runtime", "nvidia-nvfatbin", "nvidia-cuda-nvcc-cu12", "nvidia-nvfatbin-cu12",
    "ziglang",
)  # fmt: skip


def build_key(
    model: Buildable,
    expressions: bytes,
    options: BuildOptions,
) -> str:
    """`expressions` are the packed tensor expressions; ONNX definitions are part of the graph."""
    graph = model.reference
    bare = copy.deepcopy(graph.model)
    bare.ClearField("metadata_props")  # Other labels or preprocessing need no other build.
    parts = (
        hashlib.sha256(bare.SerializeToString(deterministic=True)).hexdigest(),
        file_digest(graph.folder / DATA_FILE),
        read_entries(graph.model),
        model.input_shapes,
        model.sizes,
        model.undefined,
        hashlib.sha256(expressions).hexdigest(),
        [file_stamps(source_files(module)) for module in _names_in(expressions)],
        options,
        _tool_versions(),
        code_digest(),
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _tool_versions() -> list[object]:
    return [*map(installed_version, _TOOLS), platform.python_version(), platform.machine()]


def _names_in(pickled: bytes) -> list[str]:
    """A pickle only names the modules that are installed, or that a function imports as it runs."""
    texts = (value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str))
    return sorted(filter(str.isidentifier, {text.partition(".")[0] for text in texts}))
