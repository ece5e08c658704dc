"""Compare a CUDA build that is too large to emulate, kernel by kernel. It runs in the worker.

A launch runs a sample of its blocks. If what they wrote is a tensor of the reference, the rest of
the result is filled in from there, so that the next kernel has all its input. If it is not, the
launch runs its other blocks too, and what comes of them goes on to the outputs.
"""

import ctypes
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from frontends.graph.traversal import names_read
from pipeline.errors import PipelineError
from pipeline.progress import Progress
from pipeline.runtime.cuda.executor import GpuExecutor
from pipeline.runtime.executors import byte_size
from pipeline.runtime.format.manifest import KernelInfo
from pipeline.verification.emulated.layouts import Written, excess, excess_in, place, ranked_views
from pipeline.verification.oracle.parts import Arrays, cut_part
from pipeline.verification.oracle.reference import Reference, ReferenceFailure, Standard
from pipeline.workers.emulated_kernels import (
    SKIP_CALL,
    finish_launches,
    hold_to_tensors,
    is_kernel,
    tensors_on_device,
)
from pipeline.workers.emulation import open_in_worker
from targets.cuda.emulator.sampling import Blocks, choose_blocks
from targets.ir.dtypes import BF16, BYTE_TYPES, as_floats

_BLOCKS = 12
# As the emulator fills new memory. No arithmetic gives this NaN.
_UNWRITTEN = 0xFF
_FLOATS = {BF16.dtype: np.uint16, "float16": np.uint16, "float32": np.uint32, "float64": np.uint64}
_KEPT_BYTES, _KEPT_TENSORS = 1 << 30, 3
_CANDIDATES = 8
# An error of this many tolerances in one kernel is a fault, wherever the outputs might end up.
_CLEARLY_WRONG = 10
# A layout is recognised in wrong values if its error is at most this share of the next best's.
_RECOGNISED = 0.5
# An 8-bit tensor is found within a few steps, and then only this share may round otherwise.
_BYTE_FRACTION, _MOST_STEPPED = 0.01, 0.01

# The build's kernels, its inputs, what it is held to, and the seconds that it may take.
Request = tuple[Sequence[KernelInfo], Sequence[np.ndarray], Standard, float]


def _bytes_of(tensor: tvm_ffi.Tensor) -> np.ndarray:
    """The emulator's device memory is this process's own."""
    if not (length := byte_size(tensor)):
        return np.empty(0, np.uint8)
    return np.ctypeslib.as_array((ctypes.c_uint8 * length).from_address(tensor.data_ptr()))


def _array_of(tensor: tvm_ffi.Tensor) -> np.ndarray:
    return _bytes_of(tensor).view(str(tensor.dtype)).reshape(tuple(tensor.shape))


class _Tensors:
    """The reference's tensors, each computed when it is wanted, from those that are still kept."""

    def __init__(self, standard: Standard, inputs: Arrays) -> None:
        self._standard, self._inputs = standard, inputs
        self._kept: Arrays = {}

    def get(self, names: Sequence[str]) -> list[np.ndarray]:
        known = self._inputs | self._kept
        if wanted := [name for name in names if name not in known]:
            part, feeds = cut_part(self._standard.graph, wanted, known)
            results = Reference(part, self._standard.definitions).run(feeds)
            self._kept |= zip(wanted, results, strict=True)
        found = [self._kept[name] for name in names]
        while (
            len(self._kept) > _KEPT_TENSORS + len(names)
            and sum(array.nbytes for array in self._kept.values()) > _KEPT_BYTES
        ):
            del self._kept[next(iter(self._kept))]
        return found


class _Watcher:
    def __init__(self, request: Request) -> None:
        kernels, arrays, self._standard, seconds = request
        self.fault: str | None = None
        self.obstacle: str | None = None
        self._deadline = time.monotonic() + seconds
        graph = self._standard.graph.model.graph
        names = (value.name for value in graph.input)
        self._tensors = _Tensors(self._standard, dict(zip(names, arrays, strict=False)))
        self._nodes = {node.name: node for node in graph.node}
        self._kernels = {kernel.name: kernel for kernel in kernels}
        self._kernels_of_node = Counter(name for kernel in kernels for name in kernel.nodes)
        self._calls: Counter[str] = Counter()

    def watch(self, function: Any, name: str, is_before: bool, result: Any, *given: Any) -> Any:
        if name == "vm.builtin.alloc_tensor" and not is_before:
            for tensor in tensors_on_device([result]):
                _bytes_of(tensor)[:] = _UNWRITTEN
        elif is_kernel(function, name) and not is_before:
            finish_launches()
        elif is_kernel(function, name):
            hold_to_tensors(tensors := tensors_on_device(given))
            kernel = self._kernels.get(name)
            # Only our own kernels are known to have one launch, and their result last.
            is_ours = kernel and kernel.origin != "generic" and kernel.launches == kernel.calls
            if kernel and is_ours and str(tensors[-1].dtype) in _FLOATS:
                self._sample(kernel, lambda: function(*given), tensors[-1])
                return SKIP_CALL
            if kernel and is_ours and str(tensors[-1].dtype) in BYTE_TYPES:
                self._sample_bytes(kernel, lambda: function(*given), tensors[-1])
                return SKIP_CALL
        return None

    def _launch(self, call: Any, blocks: Blocks) -> float:
        start = time.monotonic()
        choose_blocks(blocks, _BLOCKS)
        try:
            call()
            finish_launches()
        finally:
            choose_blocks(Blocks.ALL)
        return time.monotonic() - start

    def _sample(self, kernel: KernelInfo, call: Any, tensor: tvm_ffi.Tensor) -> None:
        result = np.atleast_1d(as_floats(_array_of(tensor)))
        bits = result.reshape(-1).view(_FLOATS[str(tensor.dtype)])
        was_empty = bits == np.iinfo(bits.dtype).max
        seconds = self._launch(call, Blocks.SAMPLE)
        positions = np.flatnonzero(was_empty & (bits != np.iinfo(bits.dtype).max))
        written = Written(result.shape, positions, result.flat[positions].astype(np.float64))
        names = self._results_of(kernel)
        candidates = [x for x in self._candidates(names, written) if x.dtype.kind == "f"]
        if placements := place(candidates, written, self._standard.fraction):
            is_empty = (bits == np.iinfo(bits.dtype).max).reshape(result.shape)
            for each in placements:
                part = result[each.region]
                np.copyto(
                    part, each.source.reshape(part.shape), "unsafe", where=is_empty[each.region]
                )
            return
        # Where this kernel alone computes a node, nothing but that node's output can be right.
        is_known = self._standard.is_smooth and [*names.values()] == [1] * len(candidates)
        right = next((a for a in candidates if a.size == result.size and is_known), None)
        if self._runs_the_rest(kernel, call, written, seconds):
            is_wrong = right is not None and len(candidates) == 1 and self._is_wrong(right, result)
        else:
            is_wrong = right is not None and self._is_wrong_sample(right, written)
        if is_wrong:
            self.fault = f'kernel {kernel.name} does not compute "{next(iter(names))}" rightly'
        if self.fault or self.obstacle:
            raise RuntimeError("the sample ends here")

    def _sample_bytes(self, kernel: KernelInfo, call: Any, tensor: tvm_ffi.Tensor) -> None:
        """No byte can mark an element as unwritten, so the sample runs over two unlike fillings."""
        result = np.atleast_1d(_array_of(tensor))
        before = result.copy()
        np.invert(before, out=result)
        self._launch(call, Blocks.SAMPLE)
        first, result[...] = result.copy(), before
        seconds = self._launch(call, Blocks.SAMPLE)
        positions = np.flatnonzero(result == first)
        written = Written(result.shape, positions, result.flat[positions].astype(np.float64))
        candidates = self._candidates(self._results_of(kernel), written)
        alike = [x for x in candidates if x.dtype == result.dtype]
        if placements := place(alike, written, _BYTE_FRACTION):
            # The sample is replaced too, or else its steps would spread from layer to layer.
            right = result.copy()
            for each in placements:
                right[each.region] = each.source.reshape(right[each.region].shape)
            if np.mean(right.flat[positions] != written.values) <= _MOST_STEPPED:
                result[...] = right
                return
        if not self._runs_the_rest(kernel, call, written, seconds):
            raise RuntimeError("the sample ends here")

    def _candidates(self, names: Iterable[str], written: Written) -> list[np.ndarray]:
        try:
            return self._tensors.get([*names]) if len(written.positions) else []
        except ReferenceFailure:
            return []

    def _runs_the_rest(
        self, kernel: KernelInfo, call: Any, written: Written, seconds: float
    ) -> bool:
        """After a sample that took `seconds`. If there is no time for it, that is the obstacle."""
        count, left = len(written.positions), self._deadline - time.monotonic()
        if count and seconds * math.prod(written.shape) / count > left:
            self.obstacle = f"a sample of kernel {kernel.name} matches nothing in the reference"
            return False
        self._launch(call, Blocks.REST)
        return True

    def _results_of(self, kernel: KernelInfo) -> dict[str, int]:
        """The tensors that this call may store, each with the number of kernels that make it."""
        turn, share = self._calls[kernel.name], len(kernel.nodes) / kernel.calls
        self._calls[kernel.name] += 1
        listed = kernel.nodes[math.floor(turn * share) : math.ceil((turn + 1) * share)]
        nodes = [self._nodes[name] for name in listed if name in self._nodes]
        # If its calls stand for unequal numbers of nodes, this one's last is not known.
        is_exact = share.is_integer()
        read = {name for node in nodes for name in names_read(node)} if is_exact else set()
        found = [
            (name, self._kernels_of_node[node.name] + (not is_exact))
            for node in reversed(nodes)
            for name in node.output
            if name and name not in read
        ]
        return dict(found[:_CANDIDATES])

    def _is_wrong(self, right: np.ndarray, result: np.ndarray) -> bool:
        """Whether the values differ even when sorted, so that no layout can explain it."""
        ours, expected = np.sort(result.astype(np.float64), axis=None), np.sort(right, axis=None)
        return excess(ours, expected, self._standard.fraction) > _CLEARLY_WRONG

    def _is_wrong_sample(self, right: np.ndarray, written: Written) -> bool:
        if not np.isfinite(written.values).all():
            return bool(np.isfinite(right).all())
        (error, view), *others = ranked_views(right, written)
        is_recognised = not others or error <= _RECOGNISED * others[0][0]
        return is_recognised and excess_in(view, written, self._standard.fraction) > _CLEARLY_WRONG


def run_sampled_in_worker(
    _progress: Progress, path: Path, checked: bool, request: Request
) -> tuple[list[np.ndarray], str | None, str | None]:
    """The outputs; or else a kernel's fault, or what stood in the way."""
    (executor, _), watcher = open_in_worker(path, checked), _Watcher(request)
    assert isinstance(executor, GpuExecutor)
    inputs = [executor.memory.empty(array.shape, array.dtype.name) for array in request[1]]
    for tensor, array in zip(inputs, request[1], strict=True):
        _array_of(tensor)[...] = array
    try:
        results = executor.run_watched(inputs, watcher.watch)
    except PipelineError:
        if not (watcher.fault or watcher.obstacle):
            raise
        return [], watcher.fault, watcher.obstacle
    finally:
        hold_to_tensors(())
    return [_array_of(result).copy() for result in results], None, None
