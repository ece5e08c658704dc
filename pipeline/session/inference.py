"""onnxruntime's `InferenceSession`."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.errors import UsageError
from pipeline.runtime.format.generation import refuse_generation
from pipeline.runtime.model import Model, artifact_of
from pipeline.session.binding import IOBinding, check_output_names, run_on_values
from pipeline.session.descriptions import ModelMetadata, NodeArg, model_metadata, node_arg
from pipeline.session.environment import session_defaults
from pipeline.session.left_out import CHOOSE_PROVIDERS, SAVE_ARTIFACT, left_out, left_out_method
from pipeline.session.opening import Source, open_model
from pipeline.session.options import RunOptions, SessionOptions
from pipeline.session.providers import CPU, CUDA, Provider, Providers, devices_of, read_providers
from pipeline.session.values import OrtDevice, OrtValue

# They steer onnxruntime's own optimizer and its retries.
_KEYWORDS_WITHOUT_EFFECT = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_PROFILE = "pipeline.profile(session.model) times each kernel."
_TUNE = "pipeline.tune writes records, which a session takes as records=."


class InferenceSession:
    """Runs a `.tvmp` artifact, or an ONNX model, which it first compiles and verifies.

    For an ONNX model, the first usable entry of `providers` sets the target. Other keywords go to
    `pipeline.load` or `pipeline.compile`. `model` is the `Model`.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._source, self._settings = path_or_bytes, _as_ours(sess_options)
        self._keywords = ({} if isinstance(path_or_bytes, Model) else session_defaults) | {
            name: value for name, value in options.items() if name not in _KEYWORDS_WITHOUT_EFFECT
        }
        self._providers: Providers = {}
        _warn_of_unwritten_files(self._settings)
        self._open(read_providers(providers or self._settings.providers, provider_options))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
        """Return the named outputs in that order, or all of them."""
        if run_options is not None:
            _check_not_terminated(run_options)
        outputs = self._compiled.run(self._with_typed_lists(input_feed))
        if not output_names:
            return [*outputs.values()]
        try:
            return [outputs[name] for name in output_names]
        except KeyError:
            check_output_names(self._compiled, output_names)
            raise

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, and then call `callback(outputs, user_data, error)` there."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:  # The callback is the only way back to the caller.
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Return the named outputs in that order, or all of them, as values on the CPU."""
        _check_not_terminated(run_options)
        names = output_names or [spec.name for spec in self._compiled.outputs]
        check_output_names(self._compiled, names)
        values = run_on_values(
            self._compiled, input_dict_ort_values, dict.fromkeys(names, OrtDevice())
        )
        return [values[name] for name in names]

    def io_binding(self) -> IOBinding:
        """Return a binding with nothing bound yet."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Run from the binding's inputs into its outputs."""
        _check_not_terminated(run_options)
        if iobinding.session is not self:
            raise UsageError("the binding is another session's.\nMake one with io_binding().")
        iobinding.run()

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs, in the graph's order."""
        return [*map(node_arg, self._compiled.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        """Return the outputs, in the graph's order."""
        return [*map(node_arg, self._compiled.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return none, since weights are compiled in. Feeding one is an error."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """Return what the ONNX model says about itself."""
        return model_metadata(self._compiled.metadata)

    def get_session_options(self) -> SessionOptions:
        """Return the options that the session was made with."""
        return self._settings

    def get_providers(self) -> list[str]:
        """Return the provider that runs the model. As in onnxruntime, the CPU's is always last."""
        return [CPU] if artifact_of(self._compiled).manifest.target.kind == "cpu" else [CUDA, CPU]

    def get_provider_options(self) -> Providers:
        """Return the options that were given for each of `get_providers`."""
        return {name: dict(self._providers.get(name, {})) for name in self.get_providers()}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Move to other providers. An ONNX model is compiled again if its device may change."""
        wanted = read_providers(providers, provider_options)
        stays_on_cpu = self.get_providers() == [CPU] and devices_of(wanted)[:1] == ["cpu"]
        if stays_on_cpu or wanted == self._providers:
            self._providers = wanted
            return
        self._open(wanted, {"device", "target"})

    def end_profiling(self) -> str:
        """Return "", as onnxruntime does when profiling is off."""
        if self._settings.enable_profiling:
            raise left_out("profiler", _PROFILE)
        return ""

    def get_profiling_start_time_ns(self) -> int:
        """Return 0, as onnxruntime does when profiling is off."""
        return 0

    def get_tuning_results(self) -> list[Any]:
        """Return none, since nothing is tuned at run time."""
        return []

    def disable_fallback(self) -> None:
        """Do nothing, since a run that fails is never tried again on another device."""

    def enable_fallback(self) -> None:
        """Do nothing, since a run that fails is never tried again on another device."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Do nothing, since such options are hints for other hardware."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Do nothing, since the runtime drops its CUDA graphs by itself."""

    set_tuning_results = left_out_method("set_tuning_results", _TUNE)
    run_with_ortvaluevector = left_out_method("OrtValueVector", "Use run_with_ort_values.")
    get_input_epdevices = left_out_method("get_input_epdevices", CHOOSE_PROVIDERS)
    get_input_memory_infos = left_out_method("get_input_memory_infos", "Use get_providers.")
    get_output_memory_infos = left_out_method("get_output_memory_infos", "Use get_providers.")
    get_provider_graph_assignment_info = left_out_method(
        "get_provider_graph_assignment_info", "The first of get_providers runs every node."
    )

    def _open(self, providers: Providers, overruled: Collection[str] = ()) -> None:
        keywords = {name: value for name, value in self._keywords.items() if name not in overruled}
        # Subclasses that were written for onnxruntime may use the name `model` themselves.
        self.model = self._compiled = open_model(self._source, self._settings, providers, keywords)
        refuse_generation(artifact_of(self._compiled).manifest.generation, "an InferenceSession")
        artifact_of(self._compiled).require_stateless("an InferenceSession")
        self._providers = providers
        self._float_inputs = {s.name: s.dtype for s in self._compiled.inputs if "float" in s.dtype}

    def _with_typed_lists(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """A list has no type of its own, so whole numbers in it may stand for floats."""
        if isinstance(feed, dict):
            for name, dtype in self._float_inputs.items():
                if type(feed.get(name)) is list:
                    with contextlib.suppress(TypeError, ValueError):  # The model explains these.
                        feed = {**feed, name: np.array(feed[name], dtype)}
        return feed


def _as_ours(settings: Any) -> SessionOptions:
    """onnxruntime's own options are taken too, for their number of threads."""
    if isinstance(settings, SessionOptions):
        return settings
    return SessionOptions(intra_op_num_threads=getattr(settings, "intra_op_num_threads", 0))


def _warn_of_unwritten_files(settings: SessionOptions) -> None:
    for name, remedy in ("enable_profiling", _PROFILE), ("optimized_model_filepath", SAVE_ARTIFACT):
        if getattr(settings, name):
            warnings.warn(str(left_out(name, f"No file is written. {remedy}")), stacklevel=3)


def _check_not_terminated(options: RunOptions | None) -> None:
    if getattr(options, "terminate", False):
        raise UsageError("the run was not started, as its terminate flag is set.\nClear the flag.")
