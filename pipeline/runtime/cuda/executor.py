"""Run a model on a GPU: as a CUDA graph where it can be one, and else on the virtual machine.

The virtual machine always works in CUDA's default stream. Its pool of buffers is shared by the
whole process and knows nothing of streams, and it reads values back through that stream. The
replayer has buffers of its own, so it works in the caller's stream.
"""

import ctypes
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm_ffi

from pipeline.errors import (
    DeviceError,
    DeviceMemoryError,
    EmulatorError,
    MachineError,
    PipelineError,
    UsageError,
)
from pipeline.runtime.cuda import calls
from pipeline.runtime.cuda.context import Context, Data
from pipeline.runtime.cuda.memory import DeviceMemory
from pipeline.runtime.cuda.replay import (
    REPLAYER,
    Kind,
    Plan,
    Replayer,
    kind_of,
    late_failure,
    location,
)
from pipeline.runtime.cuda.states import NO_STATES, CallsOnStates, GpuStates, GpuTensor
from pipeline.runtime.executors import (
    CUDA,
    NATIVE_ERRORS,
    MachineExecutor,
    overlap,
)
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import WeightInfo
from pipeline.runtime.gpus import FORKED, Gpu
from pipeline.runtime.weights import ALIGNMENT

# Makes an output, from its shape and the name of its type.
Allocate = Callable[[tuple[int, ...], str], Data]
_Results = list[tvm_ffi.Tensor]
# What models held on a GPU that has faulted. It is never freed, not even at the exit.
_abandoned: list[object] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_abandoned))
# An entry for each fork that led to this process. In a sandbox, `os.getpid` takes over 1 µs.
_forks: list[None] = []
os.register_at_fork(after_in_child=lambda: _forks.append(None))


class GpuExecutor(MachineExecutor):
    """Runs a model on a GPU.

    Without `pooled`, every buffer has its exact size, so that a checker sees overruns.
    """

    def __init__(
        self,
        artifact: Artifact,
        gpu: Gpu,
        pooled: bool = True,
        siblings: Sequence["GpuExecutor"] = (),
    ) -> None:
        self.device, self.gpu_index, self._gpu = gpu.device, gpu.index, gpu
        self.plan_name = artifact.manifest.target.name
        self._pooled, self._forks = pooled, len(_forks)
        self._instrument: tvm_ffi.Function | None = None
        self._idle: deque[Context] = deque()
        # It has one, unless there is an `_obstacle`. In a list, so that `_release` can drop it.
        self._replayers: list[Replayer] = []
        with self._on_device():
            super().__init__(artifact, CUDA, gpu.index, pooled)
            self.memory = DeviceMemory(gpu.index)
            release = (self._idle, self._weights, self._replayers, self._release_unused)
            context = calls.primary_context(gpu.index)
            weakref.finalize(self, _release, context, *release).atexit = False
            self._table = artifact.manifest.weights
            self._weights += self._weights_of(artifact, siblings)
            self._obstacle = self._find_obstacle()
            if self._obstacle is None:
                create = self._library.module.get_function(REPLAYER, query_imports=True)
                native = create(self._new_machine(), gpu.index, self._weights)
                self._replayers.append(Replayer(native))
            # Other streams will read the machine's constants.
            calls.call("cuStreamSynchronize", calls.DEFAULT_STREAM)

    @property
    def why_no_graph(self) -> str | None:
        return self._obstacle or str(self._replayers[0].why_no_graph()) or None

    def instrument(self, callback: tvm_ffi.Function) -> None:
        self._obstacle, self._instrument = "it is being profiled", callback
        for context in list(self._idle):
            context.machine = None

    def synchronize(self) -> None:
        """Waits for all of the process's work on the GPU. Raises if a check in it has failed."""
        with self._on_device():
            calls.call("cuCtxSynchronize")
            for replayer in self._replayers:
                replayer.raise_late_failure()

    def run(self, inputs: Sequence[np.ndarray], out: Sequence[np.ndarray | None]) -> list[Any]:
        return self.run_in_stream(inputs, out, np.empty, stream=None, wait=True)

    def new_state(self, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        return GpuTensor(self.memory, self._on_device, shape, dtype)

    def on_states(self, states: Sequence[GpuTensor]) -> CallsOnStates:
        """An executor that updates these in place, and takes and gives only the other tensors."""
        own = GpuStates(states, self._updated_inputs)
        return CallsOnStates(self.device, self.run_in_stream, own)

    def run_in_stream(
        self,
        inputs: Sequence[Data],
        out: Sequence[Data | None],
        allocate: Allocate,
        stream: int | None,
        wait: bool,
        states: GpuStates = NO_STATES,
    ) -> list[Data]:
        """An output goes into its entry of `out` if that has the right shape.

        The work is ordered in `stream`. Unless `wait` is set or an output is an array, it may not
        have ended when this returns.
        """

        def outputs_for(results: Iterable[Kind]) -> list[Data]:
            return [
                given if given is not None and given.shape == shape else allocate(shape, dtype)
                for given, (shape, dtype) in zip(out, results, strict=not states.outputs)
            ]

        inputs = [np.asarray(x, order="C") if isinstance(x, np.ndarray) else x for x in inputs]
        for plan in self._plans_to_try([*map(kind_of, inputs)], states):
            with self._on_device():
                outputs = outputs_for(plan.results)
                given = *states.input_addresses, *map(location, (*inputs, *outputs))
                if self._replayers[0].run(
                    plan.number, stream, wait, *given, *states.output_addresses
                ):
                    return outputs

        with self._on_device(), self._context_in(stream) as context:
            staged = context.staged(inputs, [_can_be_lent(data, out) for data in inputs])
            results = self._on_machine(context, [*states.inputs, *staged])[: len(out)]
            outputs = outputs_for(map(kind_of, results))
            # New outputs may be memory that the caller's stream is still using.
            context.order(context.stream, calls.DEFAULT_STREAM)
            arriving = context.deliver(results, outputs, calls.DEFAULT_STREAM)
            context.order(calls.DEFAULT_STREAM, context.stream)
            self._limit_pool([*staged, *results])
            context.end(wait or bool(arriving))
            for array, pinned in arriving:
                array[...] = pinned
            return outputs

    def plan_for(self, inputs: Iterable[Kind]) -> Plan | None:
        """The plan for these inputs, or None if they have to go to the virtual machine."""
        if self._obstacle:
            return None
        with self._on_device():
            return self._replayers[0].plan(inputs)

    def replay_at(self, plan: int, stream: int, addresses: Sequence[int]) -> bool:
        """Starts a call on the caller's memory. False if it has to go through `run_in_stream`."""
        if self._obstacle or self._forks != len(_forks):
            return False
        try:
            return self._replayers[0].run(plan, stream, False, *addresses)
        except NATIVE_ERRORS as error:
            raise self._as_ours(error) from error

    def run_watched(self, inputs: _Results, watch: Callable[..., Any]) -> _Results:
        """One run on a machine of its own, with `watch` as the instrument. Nothing is copied."""
        with self._on_device(), self._context_in(None) as context:
            try:
                machine = self._new_machine()
                machine["set_instrument"](watch)
                results = self._main(context, machine, inputs)
                calls.call("cuStreamSynchronize", calls.DEFAULT_STREAM)
                context.end(True)
                return results
            finally:
                machine = None
                self._release_unused()

    def uploaded(self, array: np.ndarray) -> tvm_ffi.Tensor:
        """A finished copy of a compact array. The context must be current."""
        tensor = self.memory.empty(array.shape, array.dtype.name)
        if array.size:
            copy = tensor.data_ptr(), array.ctypes.data, array.nbytes, calls.DEFAULT_STREAM
            calls.call(calls.TO_DEVICE, *copy)
            # The array may be freed next, and CUDA does not promise to have read it by then.
            calls.call("cuStreamSynchronize", calls.DEFAULT_STREAM)
        return tensor

    def _weights_of(self, artifact: Artifact, siblings: Sequence["GpuExecutor"]) -> _Results:
        """Each is uploaded once, however many layers and entry points use it."""

        def key(weight: WeightInfo) -> object:
            return weight.offset, weight.moves, weight.dtype, math.prod(weight.shape)

        known = {
            key(weight): tensor
            for sibling in siblings
            for weight, tensor in zip(sibling._table, sibling._weights, strict=True)
        }
        for weight in self._table:
            if key(weight) not in known:
                known[key(weight)] = self.uploaded(weight.array_in(artifact.weights))
        return [self.memory.view(known[key(each)], each.shape, each.dtype) for each in self._table]

    def _plans_to_try(self, inputs: list[Kind], states: GpuStates) -> Iterator[Plan]:
        if states.last_plan and states.last_plan[0] == inputs and not self._obstacle:
            yield states.last_plan[1]
        if plan := self.plan_for([*states.kinds, *inputs]):
            if states.inputs:
                states.last_plan = inputs, plan
            yield plan

    def _find_obstacle(self) -> str | None:
        if not self._pooled:
            return "it is being checked"
        if not self._library.module.implements_function(REPLAYER, query_imports=True):
            return "an earlier release built it"
        return None

    def _on_machine(self, context: Context, inputs: _Results) -> _Results:
        if context.machine is None:
            context.machine = self._new_machine()
            if self._instrument is not None:
                context.machine["set_instrument"](self._instrument)
        return self._main(context, context.machine, inputs)

    def _main(self, context: Context, machine: tvm_ffi.Module, inputs: _Results) -> _Results:
        context.order(context.stream, calls.DEFAULT_STREAM)
        # TVM lets a second thread launch a kernel before the first has raised its shared memory.
        with (
            self._library.launching,
            tvm_ffi.use_raw_stream(self.memory.device, calls.DEFAULT_STREAM),
        ):
            results = machine["main"](*inputs, *self._weights)
        return [results] if self._has_one_output else list(results)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        if self._forks != len(_forks):
            raise DeviceError(FORKED)
        with super()._on_device(), calls.InContext(calls.primary_context(self.gpu_index)):
            yield

    @contextmanager
    def _context_in(self, stream: int | None) -> Iterator[Context]:
        if stream is not None and calls.is_capturing(stream):
            raise _in_a_capture()
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self.memory, self._pooled)
        try:
            context.begin(stream)
            yield context
        except BaseException:
            context.abandon()
            raise
        finally:
            self._idle.append(context)

    def _as_ours(self, error: Exception) -> PipelineError:
        return late_failure(error) or super()._as_ours(error)

    def _explain(self, message: str) -> PipelineError:
        gpu, words = self._gpu, message.lower().replace("_", " ")
        where = f"cuda:{gpu.index} ({gpu.name})"
        if "the caller's stream is being captured" in message:
            return _in_a_capture()
        if "PTX emulator: " in message:
            return EmulatorError(
                "on the emulator: " + message.split("PTX emulator: ")[1].split("\n grid=")[0]
            )
        if _is_out_of_memory(message) and "cuMemAllocHost" in message:
            return MachineError("this machine is out of pinned memory.\nUse a smaller batch.")
        if _is_out_of_memory(message):
            return DeviceMemoryError(
                f"{where} is out of memory; it has {gpu.memory_bytes / 2**30:.1f} GiB in all.\n"
                "Use a smaller batch, stop other programs on it, or choose another with --device."
            )
        if "insufficient" in words or "unsupported ptx version" in words:
            return DeviceError(
                f"the NVIDIA driver is too old to compile the model's code for {where}.\n"
                f"Upgrade it, or compile with --target cuda:sm_{gpu.architecture}."
            )
        if (
            "no binary for gpu" in words
            or "no kernel image" in words
            or "jit compiler not found" in words
        ):
            return DeviceError(
                f"the model has no code for {where}.\n"
                f"Compile it with --target cuda:sm_{gpu.architecture}."
            )
        if "cuda" in words and "ErrorContext" not in message:
            return DeviceError(
                f"{where} failed: {message}\nAfter a fault in any library's kernel, CUDA works "
                "again only in a new process. Check the GPU with nvidia-smi, and the model with "
                "`tvm-pipeline verify --device emulator:checked`."
            )
        return super()._explain(message)


def _is_out_of_memory(message: str) -> bool:
    return "out of memory" in message.lower().replace("_", " ")


def _in_a_capture() -> UsageError:
    return UsageError(
        "the model was called in a stream that is being captured.\n"
        "Call it outside torch.cuda.graph: it replays CUDA graphs of its own."
    )


def _can_be_lent(data: Data, out: Sequence[Data | None]) -> bool:
    """Whether kernels can read an input where it is, to the end of the call."""
    if not isinstance(data, tvm_ffi.Tensor) or data.data_ptr() % ALIGNMENT:
        return False
    return not any(overlap(data, each) for each in out if isinstance(each, tvm_ffi.Tensor))


def _release(
    cuda_context: int,
    contexts: deque[Context],
    weights: _Results,
    replayers: list[Replayer],
    release_unused: Callable[[], None],
) -> None:
    """Work ends before its memory goes, and a virtual machine before the pool is emptied."""
    with calls.InContext(cuda_context):
        if not calls.call_quietly("cuStreamSynchronize", calls.DEFAULT_STREAM):
            # Nothing can be freed, and TVM's own runtime, which format 1 uses, would abort.
            _abandoned.append((contexts, weights, replayers))
            return
        while contexts:
            contexts.pop().close()
        replayers.clear()
        weights.clear()
        release_unused()
