"""Check and time one build. What it finds is saved at each step, since the next may crash."""

import functools
import importlib.util
import json
import os
import statistics
import sys
import timeit
import traceback
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.diagnostics.hardware_check.contents import (
    DECODER,
    INDICES,
    TOLERANCES,
    Build,
    read_builds,
    read_restored,
    read_sample,
)
from pipeline.diagnostics.hardware_check.generation import stepping
from pipeline.loading import model_from
from pipeline.runtime.ffi import import_ffi_without_torch
from pipeline.runtime.model import Model

# JSON has no infinity. This stands for a NaN or a wrong shape.
_NO_LIKENESS = 1e30
_QUEUED_ROUNDS = 3
_CALLS_IN_A_ROUND, _CALLS_OF_A_LARGE_BATCH = 50, 6


def error_of(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest, as a fraction of its output's largest value."""
    if [each.shape for each in results] != [each.shape for each in expected]:
        return _NO_LIKENESS
    pairs = zip(results, expected, strict=True)
    errors = [np.abs(result - wanted).max() / np.abs(wanted).max() for result, wanted in pairs]
    return float(np.nan_to_num(np.max(errors), nan=_NO_LIKENESS, posinf=_NO_LIKENESS))


class Trial:
    def __init__(self, pack: zipfile.ZipFile, build: Build, path: Path, device: str) -> None:
        self._pack, self._build, self._path, self._device = pack, build, path, device
        self._calls = _CALLS_OF_A_LARGE_BATCH if build.batch else _CALLS_IN_A_ROUND
        self._found: dict[str, Any] = {"problems": [], "errors": {}}
        self._samples = [
            (
                read_sample(pack, build, sample, "inputs"),
                read_sample(pack, build, sample, "expected"),
            )
            for sample in range(build.samples)
        ]

    def run(self) -> None:
        # tvm_ffi would compile an add-on for an older PyTorch.
        import_ffi_without_torch()
        if self._build.network == DECODER:
            with self._step("generating"):
                self._check_generation(self._loaded())
            return
        has_torch, model = False, None
        # PyTorch's CUDA libraries need a real driver, and nothing is timed on the emulator.
        if "TVM_PIPELINE_EMULATOR_GPU" not in os.environ and importlib.util.find_spec("torch"):
            with self._step("importing PyTorch"):
                has_torch = importlib.import_module("torch").cuda.is_available()
        with self._step("running from host arrays"):
            loaded = self._loaded()
            self._check(loaded)
            model = loaded
        if model is None:
            return
        with self._step("running calls that do not wait"):
            self._check_queued(model)
        if model.device == "emulator":
            return
        with self._step("timing"):
            self._found["host_ms"] = self._wall_ms(model)
            if has_torch:
                self.time(model, self._device)
            self._note_graphs(model)

    def time(self, model: Model, device: str) -> None:
        from pipeline.diagnostics.hardware_check import timing

        build, (inputs, expected) = self._build, self._samples[-1]
        self._found["pytorch"] = timing.versions()
        engines = {"": timing.ours(model, inputs, device)}
        if build.layer_exponents is not None:
            with self._step("running PyTorch"):
                engines["pytorch_"] = timing.pytorch(build, inputs, device, is_tuned=True)
                if build.precision == "fp32":  # Our default, against theirs.
                    engines["defaults_"] = timing.pytorch(build, inputs, device, is_tuned=False)
        self._found |= timing.medians_ms(engines, self._calls)
        # After hundreds of runs, so that a rare race has had its chance.
        self._found["errors"]["from tensors"] = error_of(engines.pop("").results(), expected)
        for name, engine in engines.items():
            self._found["speedup"] = self._found["pytorch_ms"] / self._found["ms"]
            error = self._found[f"{name}error"] = error_of(engine.results(), expected)
            # It rounds more often than we do. Far more than that, and it did other work.
            if error > 10 * TOLERANCES["tf32" if name == "defaults_" else build.precision]:
                raise RuntimeError(f"PyTorch's own results are off by {error:.1e} of their scale")

    def _wall_ms(self, model: Model) -> float:
        inputs, _ = self._samples[-1]
        seconds = timeit.repeat(lambda: model(*inputs), repeat=self._calls, number=1)
        return statistics.median(seconds) * 1e3

    def _loaded(self) -> Model:
        artifact = read_restored(self._pack, self._build)
        self._found["versions"] = artifact.manifest.versions
        self._found["target"] = artifact.manifest.target.name
        return model_from(artifact, self._device)

    def _check(self, model: Model) -> None:
        """The first call with a shape borrows or makes a graph, and the second has its own."""
        for sample, (inputs, expected) in enumerate(self._samples):
            feeds = {spec.name: array for spec, array in zip(model.inputs, inputs, strict=True)}
            for call in range(2):
                results = [*model.run(feeds).values()]
                self._found["errors"][f"sample {sample}, call {call}"] = error_of(results, expected)
                self._save()
        self._note_graphs(model)

    def _check_generation(self, model: Model) -> None:
        """A lower precision may settle a close call otherwise, so only its logits are judged."""
        for sample, (prompts, (expected,)) in enumerate(self._samples):
            logits = stepping.forced_logits(model, prompts, expected)
            self._found["errors"][f"sample {sample}"] = error_of([logits], [expected])
            if self._build.precision == "fp32":
                self._found["problems"] += stepping.token_faults(model, prompts, expected)
            self._save()
        if model.device != "emulator":  # A row's time is that of one token.
            answer = functools.partial(model.generate, [0], max_new_tokens=self._calls)
            self._found["host_ms"] = min(timeit.repeat(answer, number=1)) / self._calls * 1e3
        self._note_graphs(model)

    def _check_queued(self, model: Model) -> None:
        from pipeline.diagnostics.hardware_check.queued_calls import queued_calls  # It loads TVM.

        executor: Any = model._bound()
        names, samples = [spec.name for spec in model.inputs], self._samples * _QUEUED_ROUNDS
        with queued_calls(executor) as queue:
            if INDICES in names:
                faults = queue.faults_with_a_bad_index(*samples[-1], names.index(INDICES))
                self._found["problems"] += faults
            for call, results in enumerate(queue.outputs_of(samples)):
                self._found["errors"][f"queued call {call}"] = error_of(results, samples[call][1])

    def _note_graphs(self, model: Model) -> None:
        executor: Any = model._bound()
        if model.entries:
            executor = model._bound_entries().executors[[*model.entries].index("step")]
        self._found["why_no_graph"] = executor.why_no_graph
        self._found["graph"] = "no" if executor.why_no_graph else "yes"

    @contextmanager
    def _step(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._found["problems"].append(f"while {doing}: {traceback.format_exc(limit=-3)}")
        self._save()

    def _save(self) -> None:
        self._path.write_text(json.dumps(self._found))


def main() -> None:
    pack, name, findings, device = sys.argv[1:]
    with zipfile.ZipFile(pack) as archive:
        (build,) = (each for each in read_builds(archive) if each.name == name)
        Trial(archive, build, Path(findings), device).run()


if __name__ == "__main__":
    main()
