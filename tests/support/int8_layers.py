"""Int8 layers as tasks, their exact sums, and a library of chosen kernels for them."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import tvm
import tvm_ffi

from targets.cpu.backend import CpuBackend
from targets.cpu.candidates import candidates
from targets.ir.conv_task import (
    NO_WINDOW,
    RARE_WIDE_PAIRS,
    ConvShape,
    ConvTask,
    KernelOperand,
    Window,
    epilogue_sum,
)
from targets.ir.dtypes import INT8, TaskTypes
from targets.ir.formula_task import Parameter
from targets.ir.strided import dense_strides
from targets.ir.terms import Symbol
from targets.ir.views import BATCH, CHANNEL, COLUMN, PLANE, ROW, View
from targets.options import BuildOptions


@dataclass(frozen=True)
class Layer:
    """A convolution with int32 results. Its tensors are channels-last, unless `is_planar`."""

    channels: int
    filters: int
    sizes: tuple[int, ...]
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    groups: int = 1
    dtype: str = "uint8"
    zero: int = 0
    batch: int = 1
    is_dynamic: bool = False
    is_planar: bool = False
    wide_pairs: float = 1.0

    @property
    def outputs(self):
        span = (self.taps - 1) * self.dilation + 1
        return tuple((size + 2 * self.pad - span) // self.stride + 1 for size in self.sizes)

    @property
    def weight_shape(self):
        return self.filters, self.channels // self.groups, *[self.taps] * len(self.sizes)

    @property
    def order(self):
        rank = len(self.sizes)
        return tuple(range(rank + 2)) if self.is_planar else (0, *range(2, rank + 2), 1)

    def task(self):
        batch = Symbol(0, 1) if self.is_dynamic else self.batch
        axes = BATCH, CHANNEL, *(PLANE, ROW, COLUMN)[-len(self.sizes) :]

        def tensor(dtype, *shape):
            placement = View.of(axes, shape).placement(dense_strides(shape, self.order))
            return KernelOperand(Parameter(dtype, tuple(shape[d] for d in self.order)), placement)

        windows = [
            Window(*sizes, self.taps, self.stride, self.dilation, self.pad, self.pad)
            for sizes in zip(self.sizes, self.outputs, strict=True)
        ]
        planes, rows, columns = [NO_WINDOW, NO_WINDOW, *windows][-3:]
        return ConvTask(
            ConvShape(batch, self.channels, self.filters, rows, columns, self.groups, planes),
            tensor(self.dtype, batch, self.channels, *self.sizes),
            epilogue_sum("int32"),
            (),
            tensor("int32", batch, self.filters, *self.outputs),
            TaskTypes(INT8, "int32", "int32"),
            source_zero=self.zero,
            wide_pairs=self.wide_pairs,
        )

    def sums(self, source, weights):
        """From [batch, channels, ...], in float64, where they are exact."""
        padding = [(0, 0), (0, 0), *[(self.pad, self.pad)] * len(self.sizes)]
        padded = np.pad(source.astype(float) - self.zero, padding)
        total = 0
        for tap in itertools.product(range(self.taps), repeat=len(self.sizes)):
            under = (
                slice(
                    at * self.dilation, at * self.dilation + (n - 1) * self.stride + 1, self.stride
                )
                for at, n in zip(tap, self.outputs, strict=True)
            )
            window = padded[(..., *under)].reshape(self.batch, self.groups, weights.shape[1], -1)
            total += weights[(..., *tap)].reshape(self.groups, -1, weights.shape[1]) @ window
        return total.reshape(self.batch, self.filters, *self.outputs).astype(np.int64)

    def samples(self, random):
        """Sources and weights: typical ones with some outliers, any at all, and the extremes."""
        shape, low = (self.batch, self.channels, *self.sizes), np.iinfo(self.dtype).min
        typical = np.clip(random.standard_t(3, shape) * 15 + random.integers(256), 0, 255)
        weights = random.integers(-128, 128, self.weight_shape)
        ends = np.where(np.arange(self.filters) % 2, 127, -128).reshape(-1, *[1] * (len(shape) - 1))
        # In twos and fours, these add up to just what 16 bits hold, and to just more.
        edges = random.choice([-65, -64, -33, -32, 0, 32, 33, 64, 65], self.weight_shape[1:])
        for source, factors in (
            (typical, weights),
            (random.integers(0, 256, shape), weights),
            (random.choice([0, 255], shape), random.choice([-128, 127], self.weight_shape)),
            (random.choice([0, 96, 160, 255], shape), np.broadcast_to(ends, self.weight_shape)),
            (np.full(shape, 255), np.broadcast_to(ends, self.weight_shape)),
            (
                random.choice([0, 254, 255], shape),
                random.normal(0, 25, weights.shape).clip(-99, 99),
            ),
            (random.choice([254, 255], shape), np.broadcast_to(edges, self.weight_shape)),
        ):
            yield (source.astype(int) + low).astype(self.dtype), factors.astype(np.int8)

    def arguments(self, kernel, source, weights):
        """The source, the packed weights, room for any derived ones, and room for the result."""
        derived = [kernel.derived.result] if kernel.derived else []
        shape = np.array((self.batch, self.filters, *self.outputs))[[*self.order]]
        return [
            np.ascontiguousarray(source.transpose(self.order)),
            kernel.pack(weights),
            *(np.zeros(each.shape, each.dtype) for each in derived),
            np.full(shape, -1, np.int32),
        ]


# With sizes that no tile, word or vector divides.
PICTURE = Layer(3, 20, (13, 11), taps=5, stride=2, pad=2, zero=114, is_planar=True)
MATMUL = Layer(264, 300, (11,), dtype="int8", zero=-3, batch=3, is_dynamic=True)
STRIDED = Layer(36, 70, (9, 7), stride=2, zero=200)
GROUPED = Layer(10, 2, (3, 4, 5), taps=2, dilation=2, pad=1, groups=2, dtype="int8", zero=5)
DEPTHWISE = Layer(19, 19, (6, 31), taps=3, pad=1, groups=19, zero=7)
FEW_CHANNELS = Layer(4, 4, (9, 10), taps=5, stride=2, pad=2, groups=4, dtype="int8", zero=-128)
SQUARES = Layer(18, 40, (13, 10), taps=3, pad=1, zero=255, batch=2, is_dynamic=True)
BOUNDED = [replace(each, wide_pairs=RARE_WIDE_PAIRS) for each in (PICTURE, MATMUL, STRIDED)]


def kernel_for(layer, cpu, words=""):
    """The first candidate with these words in its name."""
    return next(c for c in candidates(layer.task(), cpu, True) if words in c.name).build()


def functions_of(kernels):
    """The kernels are named `kernel0` and so on, and their derivations `derive0`."""
    derivations = {f"derive{i}": k.derived.function for i, k in enumerate(kernels) if k.derived}
    functions = {f"kernel{i}": kernel.function for i, kernel in enumerate(kernels)} | derivations
    return {name: each.with_attr("global_symbol", name) for name, each in functions.items()}


def write_library(kernels, cpu, path):
    CpuBackend(cpu, BuildOptions(cpu)).write_library(tvm.IRModule(functions_of(kernels)), path)


def run_kernel(library, number, kernel, layer, source, weights):
    arguments = layer.arguments(kernel, source, weights)
    tensors = [*map(tvm_ffi.from_dlpack, arguments)]
    if kernel.derived:
        library.get_function(f"derive{number}", query_imports=True)(*tensors[1:3])
    library.get_function(f"kernel{number}", query_imports=True)(*tensors)
    return arguments[-1].transpose(np.argsort(layer.order))
