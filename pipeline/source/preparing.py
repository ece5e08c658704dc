"""The first stage: any source to an ONNX graph that is known to match it."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import onnx

from frontends.custom.attaching import attach_definitions, used_definitions
from frontends.custom.definitions import Definitions, label
from frontends.custom.undefined import undefined_nodes, undefined_operators_message
from frontends.discovery import choose_frontend, resolve_source
from frontends.dynamic.deriving import FrozenSizeError
from frontends.frameworks import explained
from frontends.graph.entries import read_entries
from frontends.graph.limits import check_declared_sizes
from frontends.graph.naming import listed, respelt
from frontends.graph.storage import StoredModel
from frontends.loading import check_consistency, load_source, reference_graph
from frontends.normalize.legacy_operators import OLDEST_RUNNABLE_OPSET
from frontends.normalize.opset import convert_opset
from frontends.normalize.shapes import pin_input_shapes
from frontends.onnx_frontend import OnnxFrontend
from frontends.protocol import Exported, ExportRequest
from frontends.tracing.float32_ends import with_float32_ends
from pipeline.building.buildable import Buildable
from pipeline.data.input_files import InputFiles, resolve_examples
from pipeline.data.onnx_metadata import write_processing
from pipeline.data.onnx_signature import tensor_spec
from pipeline.errors import ModelError, UsageError, VerificationError
from pipeline.progress import Progress
from pipeline.quantizing.decoders.choosing import quantize_decoder
from pipeline.quantizing.request import Request
from pipeline.runtime.format.verdict import Verification
from pipeline.settings import Names, SourceSettings, changed_values, values_of
from pipeline.source.dynamic_axes import with_derived_shapes
from pipeline.source.export_check import Original, check_graph
from pipeline.source.generation import generation_graph
from pipeline.source.processing import Stated, settled_processing, warn_of_unreproduced
from pipeline.source.single_sizes import single_size_guards, with_guards
from pipeline.source.states import check_calls, declare_named_states
from pipeline.verification.checking import load_definitions
from pipeline.verification.entries import examples_with_states
from pipeline.verification.explaining import differences
from pipeline.verification.generation.checking import GenerationCheck, check_export
from pipeline.verification.inputs.sampling import Inputs
from pipeline.verification.options import CheckOptions
from pipeline.verification.oracle.reference import Reference, ReferenceFailure

_NOT_FOR_RELAX = frozenset(
    {
        "constant_folding",
        "custom_ops",
        "frontend",
        "model",
        "model_args",
        "opset",
        "states",
        "trust_pickle",
    }
)


@dataclass(frozen=True, kw_only=True)
class Prepared(Buildable):
    """`source` is what the artifact keeps; `input_shapes` turn it into `reference` again.

    `frozen` is the error for an axis that cannot change, if the caller asked to `keep_frozen`.
    """

    source: StoredModel
    examples: Inputs | None
    exported: Exported
    export_check: Verification | None = None
    frozen: str | None = None
    generation: GenerationCheck = field(default_factory=GenerationCheck)

    def with_graph(self, graph: StoredModel | None) -> "Prepared":
        """The `graph`, if there is one, is both compiled and kept."""
        return dataclasses.replace(self, source=graph, reference=graph) if graph else self


def _make_request(folder: Path, settings: SourceSettings) -> ExportRequest:
    """Checks the settings that every frontend shares."""
    opset, input_shapes = settings.opset, settings.input_shapes
    newest = onnx.defs.onnx_opset_version()
    is_known = isinstance(opset, Integral) and OLDEST_RUNNABLE_OPSET <= int(opset) <= newest
    if opset is not None and not is_known:
        raise UsageError(f"cannot write opset {opset!r}.\nUse {OLDEST_RUNNABLE_OPSET} to {newest}.")
    if not isinstance(input_shapes, Mapping | None):
        raise UsageError(
            f'input_shapes is {input_shapes!r}.\nGive a dict, such as {{"x": (1, 3, 224, 224)}}.'
        )
    known = {field.name for field in dataclasses.fields(ExportRequest)}
    values = {n: value for n, value in values_of(SourceSettings, settings).items() if n in known}
    values["input_shapes"] = _shapes(input_shapes or {})
    values |= {name: _names(values[name]) for name in ("input_names", "output_names")}
    return ExportRequest(folder, **values)


def _shapes(given: Mapping[str, Any]) -> dict[str, tuple[int | str, ...]]:
    """Read as the compiler will read them, by pinning them on a graph that has nothing else."""
    model = onnx.ModelProto()
    for name in _names(list(given)):
        model.graph.input.add(name=name).type.tensor_type.elem_type = onnx.TensorProto.UINT8
    pin_input_shapes(model, given)
    check_declared_sizes(model.graph)
    return {spec.name: spec.shape for spec in map(tensor_spec, model.graph.input)}


def _names(given: Names) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given or ())
    if not all(name and isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise UsageError(f"{list(names)} is not a list of names.\nGive each name once, as text.")
    return names


def prepare_source(
    source: Any,
    folder: Path,
    check: CheckOptions | None,
    progress: Progress,
    settings: SourceSettings | None = None,
    keep_frozen: bool = False,
    quantizing: Request | None = None,
) -> Prepared:
    """Raises `VerificationError` if the ONNX differs from the framework. No `check`, no test.

    A decoder is quantized here, as `quantizing` or else a command's whole `settings` ask.
    """
    settings = settings or SourceSettings()
    request, stated = _make_request(folder, settings), Stated.of(settings)
    if settings.task is not None:
        quantizing = quantizing or Request.for_decoder(settings)
        return _for_generation(source, request, settings, quantizing, check, progress)
    if _is_relax_module(source):
        progress("reading the Relax module")
        return _from_relax(source, request, stated, settings)
    # First, since the file may also register the operators that the model needs in order to load.
    definitions = load_definitions(settings.custom_ops)
    source = resolve_source(source)
    chosen = choose_frontend(source, settings.frontend)
    is_onnx = isinstance(chosen, OnnxFrontend)
    progress("reading the model" if is_onnx else "exporting to ONNX")
    examples = request.example_inputs
    arrays = (
        examples.read_arrays() if isinstance(examples, InputFiles) and not is_onnx else examples
    )
    own = dataclasses.replace(request, folder=request.folder / "export", example_inputs=arrays)
    own.folder.mkdir()
    what = f"{type(chosen).__name__} cannot export the model"
    with explained(what, "--debug shows where it failed."):
        exported = chosen.export(source, own)

    def finish(exported: Exported, folder: str) -> Prepared:
        place = request.folder / folder
        prepared = _to_reference(
            exported, request, stated, place, definitions, check, settings.states
        )
        if prepared.frozen and not keep_frozen:
            raise FrozenSizeError(prepared.frozen)
        if check is None or prepared.exported.run is None:
            return prepared
        progress(f"comparing the export with {exported.framework}")
        original = Original(exported.framework, prepared.exported.run)
        result = _check_export(prepared, original, exported.caveat, check)
        if result.status == "passed":
            prepared = _guarded(prepared, original, check)
        if result.status == "passed" and exported.run_calls:
            given = prepared.reference, prepared.definitions, prepared.exported, prepared.examples
            result = check_calls(*given, check, result)
        return dataclasses.replace(prepared, export_check=result)

    prepared = finish(exported, "first")
    result = prepared.export_check
    has_custom = prepared.definitions or prepared.undefined
    if result and not result.passed and exported.alternative and not has_custom:
        progress("trying another exporter")
        with contextlib.suppress(ModelError):  # The first one's fault is the one to report.
            second = finish(exported.alternative(), "second")
            prepared = second if second.export_check and second.export_check.passed else prepared
    if prepared.export_check and prepared.export_check.status == "failed":
        raise _export_mismatch(prepared.export_check, prepared.definitions)
    return prepared


def _for_generation(
    source: Any,
    request: ExportRequest,
    settings: SourceSettings,
    quantizing: Request | None,
    check: CheckOptions | None,
    progress: Progress,
) -> Prepared:
    graph, expected = generation_graph(source, request, settings, check, progress)
    wanted, export_check = GenerationCheck(expected), None
    if quantizing:
        if check and expected:
            progress(f"comparing the export with {expected.reference}")
            export_check = check_export(graph, expected, check)
        graph, yardstick = quantize_decoder(graph, quantizing, request.folder / "packed", progress)
        wanted = GenerationCheck(yardstick=yardstick)
    return Prepared(
        source=graph, reference=graph, input_shapes={}, definitions={}, examples=None,
        exported=Exported(graph.model), export_check=export_check, generation=wanted,
    )  # fmt: skip


def _is_relax_module(source: Any) -> bool:
    """Alone, or with its weights. Whoever has one has imported TVM."""
    first = source[0] if isinstance(source, tuple | list) and source else source
    return "tvm" in sys.modules and isinstance(first, sys.modules["tvm"].IRModule)


def _from_relax(
    source: Any, request: ExportRequest, stated: Stated, settings: SourceSettings
) -> Prepared:
    from pipeline.source.relax_module import stored_module  # It imports TVM.

    for name in changed_values(SourceSettings, settings).keys() & _NOT_FOR_RELAX:
        raise UsageError(f"{name} does not apply to a Relax module.\nLeave it out.")
    graph = stored_module(source, request)
    model = reference_graph(graph.model, request.input_shapes)
    specs, processing = (
        [*map(tensor_spec, model.graph.input)],
        settled_processing(model, None, stated),
    )
    write_processing(graph.model, processing)
    write_processing(model, processing)
    return Prepared(
        source=graph,
        reference=graph.with_graph(model),
        input_shapes={s.name: list(s.shape) for s in specs if s.name in request.input_shapes},
        definitions={},
        undefined=None,
        examples=resolve_examples(specs, request.example_inputs, processing),
        exported=Exported(graph.model),
    )


def _to_reference(
    exported: Exported,
    request: ExportRequest,
    stated: Stated,
    folder: Path,
    definitions: Definitions,
    check: CheckOptions | None,
    states: Mapping[str, str] | None,
) -> Prepared:
    source = load_source(exported.model, folder)
    declare_named_states(source.model, states)
    exported = with_float32_ends(exported, source.model)
    used = used_definitions(source.model, definitions)
    names = [value.name for value in source.model.graph.input]
    shapes = respelt(request.input_shapes, names)
    if exported.run and request.input_names:  # Those under the names that were replaced are in.
        shapes = {name: shape for name, shape in shapes.items() if name in names}
    given = pinned = reference_graph(source.model, shapes, used)
    frozen = None
    try:
        given = with_derived_shapes(source, pinned, used, request.example_inputs, bool(check))
    except FrozenSizeError as error:
        frozen = str(error)
    model = given
    model = convert_opset(model, request.opset) if request.opset else model
    is_converted = model is not given
    model = attach_definitions(model, used) if used else model
    if not frozen:
        check_consistency(model, lambda: _loads_in_onnxruntime(source.with_graph(model), used))
    specs = [*map(tensor_spec, model.graph.input)]
    processing = settled_processing(model, exported.declared, stated)
    warn_of_unreproduced(processing)
    write_processing(source.model, processing)
    write_processing(model, processing)
    # The examples need not have the states.
    needed = [each for entry in read_entries(model)[:1] for each in entry.inputs] or specs
    is_complete = exported.examples is not None and len(exported.examples) >= len(needed)
    # The frontend never saw the user's pictures, so any examples that it has for those are its own.
    if isinstance(request.example_inputs, InputFiles) and request.example_inputs.has_pictures:
        is_complete = False
    examples = exported.examples if is_complete else request.example_inputs
    if isinstance(examples, Mapping):
        examples = respelt(examples, [spec.name for spec in specs])
        # A frontend can trace with examples for some inputs and shapes for the others.
        lacks_some = any(s.name in shapes and s.name not in examples for s in specs)
        if exported.run and lacks_some and not is_complete:
            examples = None
    reference = source.with_graph(model)
    prepared = Prepared(
        source=source if model is pinned else reference,
        reference=reference,
        input_shapes={spec.name: list(spec.shape) for spec in specs if spec.name in shapes},
        definitions=used,
        undefined=undefined_operators_message(model, definitions),
        examples=examples_with_states(reference, used, examples, processing),
        exported=exported,
        frozen=frozen,
    )
    if check and is_converted and not frozen and not exported.run and not used:
        before = dataclasses.replace(prepared, reference=source.with_graph(given))
        check_rewrite(before, reference, check, "converting the opset", "Leave out --opset.")
    return prepared


def _loads_in_onnxruntime(graph: StoredModel, definitions: Definitions) -> bool:
    try:
        Reference(graph, definitions)
    except ReferenceFailure:
        return False
    return True


def _guarded(prepared: Prepared, original: Original, check: CheckOptions) -> Prepared:
    graph, definitions = prepared.reference, prepared.definitions
    if not (guards := single_size_guards(graph, definitions, original, prepared.examples, check)):
        return prepared
    return prepared.with_graph(with_guards(graph, guards))


def _check_export(
    prepared: Prepared, original: Original, caveat: str | None, check: CheckOptions
) -> Verification:
    if undefined := undefined_nodes(prepared.reference.model, prepared.definitions):
        return Verification("skipped", reason=f"{listed(map(label, undefined))} has no definition")
    graph, examples = prepared.reference, prepared.examples
    result = check_graph(graph, prepared.definitions, original, examples, check)
    errors = [output.max_abs_error for output in result.outputs]
    is_rounding = result.status == "failed" and None not in errors
    if caveat and is_rounding and check.atol is None and check.rtol is None:
        reason = f"{caveat}; the largest difference is {max(filter(None, errors), default=0):.3g}"
        return dataclasses.replace(
            result, status="skipped", reason=f"{reason}. Judge it with --atol."
        )
    return result


def _export_mismatch(result: Verification, definitions: Definitions) -> VerificationError:
    remedy = (
        f"Check that the definition of {listed(map(label, definitions))} matches the model."
        if definitions
        else "Look for Python code that depends on the inputs' sizes or on the export itself, and "
        "pin dynamic axes with --input-shapes. --atol and --rtol set the tolerance."
    )
    lines = [
        f"the export is at fault, not the compiler: the ONNX differs from {result.reference} "
        f"(inputs: {result.inputs}).",
        *differences(result),
        remedy,
    ]
    return VerificationError("\n".join(lines), result)


def check_rewrite(
    before: Prepared, after: StoredModel, check: CheckOptions, stage: str, remedy: str
) -> Verification:
    """Raises `VerificationError`, naming the stage, if a rewrite of ours changed the outputs."""
    try:
        original = Original(
            "the graph as it was", Reference(before.reference, before.definitions).run
        )
    except ReferenceFailure as failure:
        return Verification("skipped", reason=str(failure))
    result = check_graph(after, before.definitions, original, before.examples, check)
    if result.status == "failed":
        lines = [f"{stage} changed the model's outputs.", *differences(result), remedy]
        raise VerificationError("\n".join(lines), result)
    return result
