"""A source for `task="generate"`, as one graph with the entry points prompt, step and encode."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import onnx

from frontends.frameworks import explained
from frontends.generation.rewriting import NEW, GenerationGraphs, generation_graphs
from frontends.generation.source import DecoderSource
from frontends.graph.entries import Entry, State, join_entries
from frontends.graph.storage import DATA_FILE, StoredModel, store_model
from frontends.huggingface.generating import read_decoder
from frontends.protocol import ExportRequest
from pipeline.data.onnx_metadata import write_processing
from pipeline.errors import ModelWarning, UsageError
from pipeline.progress import Progress
from pipeline.settings import SourceSettings, changed_values
from pipeline.source.processing import warn_of_unreproduced
from pipeline.verification.generation.scripts import Expected, Writer, expected_of
from pipeline.verification.options import CheckOptions

_APPLY = frozenset({"frontend", "model", "model_args", "task"})
_PLANNED = {"batch": 1, "tokens": 128, "capacity": 512, "source_tokens": 128}


def generation_graph(
    source: Any,
    request: ExportRequest,
    settings: SourceSettings,
    check: CheckOptions | None,
    progress: Progress,
) -> tuple[StoredModel, Expected | None]:
    """With the source's own logits, so that its framework can let go of it before the build."""
    if settings.task != "generate":
        raise UsageError(f'unknown task "{settings.task}".\nUse generate, or leave it out.')
    for name in sorted(changed_values(SourceSettings, settings).keys() - _APPLY):
        flag = {"example_inputs": "inputs", "constant_folding": "no_constant_folding"}.get(
            name, name
        )
        raise UsageError(
            f"--{flag.replace('_', '-')} does not apply to --task generate.\nLeave it out."
        )
    found = read_decoder(source, request, settings.frontend, progress)
    assert found.processing.generation
    progress("giving the decoder its cache")
    with explained("cannot give the model a cache", "--debug shows where it failed."):
        context = found.processing.generation.context_length
        graphs = generation_graphs(found.decoder, found.encoder, context)
    if graphs.copies_cache:
        warnings.warn(
            f"each step copies the model's cache, because {graphs.copies_cache}. "
            "Long sequences will be slow.",
            ModelWarning,
            stacklevel=2,
        )
    graph = _joined(found, graphs, request.folder / "joined")
    # Such a model's rounding depends on how its tokens are divided between calls.
    depends_on_calls = any("DynamicQuantize" in node.op_type for node in graph.model.graph.node)
    if check is None or depends_on_calls:
        return graph, None
    progress(f"running {found.framework}")
    return graph, expected_of(found.framework, found.scorer, Writer(graph, check.seed).scripts())


def _joined(found: DecoderSource, graphs: GenerationGraphs, folder: Path) -> StoredModel:
    def entry(name: str, model: onnx.ModelProto, **pinned: int) -> Entry:
        inputs, outputs = (
            {v.name for v in part} for part in (model.graph.input, model.graph.output)
        )
        states = [
            State(own, own if own in inputs else None, NEW + own if NEW + own in outputs else None)
            for own in graphs.states
            if own in inputs or NEW + own in outputs
        ]
        planned = {
            axis: min(n, graphs.context) for axis, n in _PLANNED.items() if axis not in pinned
        }
        return Entry(name, model, states, pinned, planned)

    entries = [entry("prompt", graphs.decode), entry("step", graphs.decode, tokens=1)]
    model = join_entries([*entries, *([entry("encode", graphs.encode)] if graphs.encode else [])])
    assert found.processing.generation
    generation = dataclasses.replace(
        found.processing.generation,
        context_length=graphs.context,
        vocabulary_size=graphs.decode.graph.output[0].type.tensor_type.shape.dim[1].dim_value,
    )
    warn_of_unreproduced(found.processing)
    write_processing(model, dataclasses.replace(found.processing, generation=generation))
    return store_model(model, folder, found.decoder.folder / DATA_FILE)
