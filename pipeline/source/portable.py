"""A prepared model in a form that another process or machine can build."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import onnx

from frontends.frameworks import explained
from frontends.graph.storage import DATA_FILE, StoredModel
from frontends.protocol import Exported
from pipeline.building.custom_kernels import pack_with_user_code
from pipeline.errors import UsageError
from pipeline.runtime.ffi import import_ffi_without_torch
from pipeline.runtime.format.verdict import Verification
from pipeline.settings import PlannedSizes
from pipeline.source.preparing import Prepared
from pipeline.verification.generation.checking import GenerationCheck
from pipeline.verification.inputs.sampling import Inputs


@dataclass(frozen=True)
class PortableModel:
    """A prepared model without its large weights, which travel as its `data_file`."""

    graph: bytes
    input_shapes: dict[str, list[int | str]]
    definitions: bytes | None
    undefined: str | None
    examples: Inputs | None
    export_check: Verification | None
    sizes: PlannedSizes
    generation: GenerationCheck

    @staticmethod
    def of(prepared: Prepared) -> "PortableModel":
        return PortableModel(
            prepared.reference.model.SerializeToString(),
            prepared.input_shapes,
            pack_with_user_code(dict(prepared.definitions)) if prepared.definitions else None,
            prepared.undefined,
            prepared.examples,
            prepared.export_check,
            prepared.sizes,
            prepared.generation,
        )

    def restored(self, data: Path) -> Prepared:
        graph = StoredModel(onnx.ModelProto.FromString(self.graph), data.parent)
        definitions = {} if self.definitions is None else unpack_user_code(self.definitions)
        return Prepared(
            source=graph, reference=graph, input_shapes=self.input_shapes, definitions=definitions,
            undefined=self.undefined, examples=self.examples, exported=Exported(graph.model),
            export_check=self.export_check, sizes=self.sizes, generation=self.generation,
        )  # fmt: skip


def data_file(prepared: Prepared) -> Path:
    return prepared.reference.folder / DATA_FILE


def unpack_user_code(packed: bytes) -> dict:
    import_ffi_without_torch()  # A definition may import tvm.
    what = "cannot load your code in another process"
    with explained(what, "Let it refer only to modules that are installed there.", UsageError):
        return pickle.loads(packed)
