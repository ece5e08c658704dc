"""Run scripts: on the graphs with onnxruntime, or on a build, wherever that can run."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frontends.generation.graphs import plain_session
from frontends.graph.entries import entry_model, read_entries, updates_of
from frontends.graph.storage import StoredModel
from pipeline.data.onnx_signature import tensor_spec
from pipeline.progress import Progress
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.artifact import Artifact, read_artifact
from pipeline.runtime.model import Model
from pipeline.verification.generation.scripts import Script
from pipeline.verification.options import CheckOptions
from pipeline.verification.running import device_for, too_large, under_qemu
from pipeline.workers.emulation import EmulatedExecutor
from pipeline.workers.on_gpu import GpuWorker
from pipeline.workers.qemu import needs_qemu

# By script, the logits of each call that there was time for.
Played = list[list[np.ndarray]]


def _capacity(script: Script, context: int) -> int:
    """A little more than is filled, so that a read past the end would show."""
    return min(script.tokens.shape[1] + 5, context)


class GraphPlayer:
    """`watch` adds outputs to an entry's graph, and `see` then gets all the outputs of each run."""

    def __init__(
        self,
        graph: StoredModel,
        watch: Callable[[Any], None] = lambda _model: None,
        see: Callable[[Mapping[str, np.ndarray]], None] = lambda _outputs: None,
    ) -> None:
        self._entries, self._see = {}, see
        for entry in read_entries(graph.model):
            if not entry.pinned:
                watch(model := entry_model(graph.model, entry.name))
                session = plain_session(graph.with_graph(model), packs=True)
                self._entries[entry.name == "encode"] = model.graph, session

    def play(self, script: Script) -> np.ndarray:
        """[calls, rows, vocabulary]."""
        decode = self.started(script)
        return np.stack([decode(call.feeds(script.tokens)) for call in script.calls])

    def started(self, script: Script) -> Callable[[Mapping[str, np.ndarray]], np.ndarray]:
        """With a new cache, and the encoder run. The function gives the logits of a call."""
        sizes = {"batch": len(script.tokens), "capacity": script.tokens.shape[1]}
        states: dict[str, np.ndarray] = {}

        def run(is_encoder: bool, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
            graph, session = self._entries[is_encoder]
            specs = [tensor_spec(value) for value in graph.input if value.name not in inputs]
            for spec in (spec for spec in specs if spec.name not in states):
                states[spec.name] = np.zeros(spec.shape_at(sizes), spec.dtype)
            results = session.run(None, {s.name: states[s.name] for s in specs} | dict(inputs))
            for output, state in updates_of(graph):
                states[graph.input[state].name] = results[output]
            self._see(outputs := dict(zip((v.name for v in graph.output), results, strict=True)))
            return outputs

        if "input_ids" in script.source:
            sizes["source_tokens"] = script.source["input_ids"].shape[1]
        if script.source:
            run(True, script.source)
        return lambda inputs: run(False, inputs)["logits"]


def play_build(
    artifact: Artifact, scripts: Sequence[Script], options: CheckOptions
) -> tuple[str, Played]:
    """The device, and the logits. Raises `Skipped`."""
    seconds = options.emulation_limit or math.inf
    if needs_qemu(artifact.manifest.target):
        model = Model(artifact, DeviceChoice("cpu"), lambda e, *_: under_qemu(e, options.choice))
        return "qemu", _play(model, artifact, scripts, seconds)
    choice = device_for(artifact, options.choice)
    if artifact.manifest.target.kind == "cpu":
        return "cpu", _play(Model(artifact, choice), artifact, scripts, math.inf)
    if choice.kind != "emulator":
        gpu = GpuWorker(artifact, choice)
        return gpu.device, gpu.call(f"{__name__}:play_on_gpu", scripts)
    try:
        job, limit = f"{__name__}:play_on_emulator", 2 * options.emulation_limit or None
        return "emulator", EmulatedExecutor(artifact, choice).call(job, (scripts, seconds), limit)
    except TimeoutError as error:
        raise too_large(f"it was stopped after running for {limit:g} s") from error


def play_on_gpu(
    _progress: Progress, path: Path, choice: DeviceChoice, scripts: Sequence[Script]
) -> Played:
    artifact = read_artifact(path, share_weights=True)
    return _play(Model(artifact, choice), artifact, scripts, math.inf)


def play_on_emulator(
    _progress: Progress, path: Path, checked: bool, request: tuple[Sequence[Script], float]
) -> Played:
    artifact = read_artifact(path, share_weights=True)
    return _play(Model(artifact, DeviceChoice("cuda", checked=checked)), artifact, *request)


def _play(model: Model, artifact: Artifact, scripts: Sequence[Script], seconds: float) -> Played:
    """Each script has an equal share of the time that is left, and stops before it overruns."""
    assert artifact.manifest.generation
    context, end, played = (
        artifact.manifest.generation.context_length,
        time.monotonic() + seconds,
        [],
    )
    seconds_per_token = 0.0
    for done, script in enumerate(scripts):
        rows, logits = len(script.tokens), list[np.ndarray]()
        played.append(logits)
        deadline = time.monotonic() + (end - time.monotonic()) / (len(scripts) - done)
        state = model.new_state(batch=rows, capacity=_capacity(script, context))
        for call in script.calls:
            if time.monotonic() + seconds_per_token * rows * call.count > deadline:
                break
            if script.source and not logits:
                state.run(script.source, entry="encode")
            start, entry = time.monotonic(), "step" if call.count == 1 else "prompt"
            logits.append(state.run(call.feeds(script.tokens), entry=entry)["logits"])
            if call.count > 1:
                seconds_per_token = (time.monotonic() - start) / (rows * call.count)
    return played
