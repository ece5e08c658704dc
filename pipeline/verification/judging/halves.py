"""Which of a graph's values a build in a lower precision rounds, and what that does to them."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import onnx

from frontends.graph.traversal import all_nodes, names_read, nested_graphs
from pipeline.runtime.format.manifest import Manifest, Rounding
from pipeline.verification.oracle.parts import Arrays, EvaluatedGraph

Rounder = Callable[[np.ndarray], np.ndarray]

HALF_MAX = float(np.finfo(np.float16).max)
SMALLEST_NORMAL_HALF = float(np.finfo(np.float16).smallest_normal)
# The first two inputs of these are factors. A bias is added in float32.
_PRODUCTS = (
    "Conv", "ConvTranspose", "Gemm", "MatMul", "FusedConv", "FusedGemm", "FusedMatMul",
    "TransposeMatMul", "MatMulNBits",
)  # fmt: skip
# Any input of these may be one.
_WITH_PRODUCTS = ("Einsum", "Attention", "LSTM", "GRU", "RNN", "DeformConv")


def factors_of(node: onnx.NodeProto) -> list[str]:
    """The inputs that it multiplies in a matmul or a convolution. Most nodes have none."""
    if node.op_type in _PRODUCTS:
        return node.input[:2]
    return [*filter(None, node.input)] if node.op_type.endswith(_WITH_PRODUCTS) else []


def with_short_mantissa(array: np.ndarray, bits: int) -> np.ndarray:
    """Rounds to so many significant bits, and keeps the range of float32, as tf32 and bf16 do."""
    mantissa, exponent = np.frexp(array)
    digits = np.rint(np.ldexp(mantissa, bits))
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(digits, exponent - bits), np.float32)


def as_half(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(array.astype(np.float16), np.float32)


def with_overflow(array: np.ndarray) -> np.ndarray:
    """Makes the values that are too large for fp16 infinite, and leaves the others alone."""
    half = as_half(array)
    return np.where(np.isinf(half), half, array)


def with_underflow(array: np.ndarray) -> np.ndarray:
    """Rounds the values that are subnormal in fp16, and leaves the others alone."""
    return np.where(np.abs(array) < SMALLEST_NORMAL_HALF, as_half(array), array)


def magnitude(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def overflows(array: np.ndarray) -> bool:
    return array.dtype == np.float32 and bool(np.isinf(as_half(np.array(magnitude(array)))))


def underflows(array: np.ndarray) -> bool:
    return array.dtype == np.float32 and 0 < magnitude(array) < SMALLEST_NORMAL_HALF


class RoundedValues:
    """Finds, among a graph's tensors, those that the build rounds.

    The manifest names whole nodes. A kernel may still spare a value, such as one inside a function,
    so a conclusion must be checked against the build's results.
    """

    def __init__(self, whole: EvaluatedGraph, rounding: Rounding) -> None:
        self.whole = whole
        self._functions = {(f.domain, f.name) for f in whole.graph.model.functions}
        self._makers = {name: node for node in whole.steps for name in node.output}
        self._constant = functools.cache(lambda name: whole.evaluate([name], {})[name])
        self._matmuls, self._results, self._tables = (
            self._steps_with(set(names))
            for names in (rounding.matmuls, rounding.results, rounding.tables)
        )

    @staticmethod
    def of(whole: EvaluatedGraph, manifest: Manifest) -> "RoundedValues":
        """An artifact of format 1 does not record its rounding, so any of its nodes may round."""
        nodes = tuple(node.name for node in whole.steps if node.name not in manifest.keep_fp32)
        assumed = Rounding(nodes, results=nodes if manifest.precision == "fp16" else ())
        return RoundedValues(whole, manifest.rounding or assumed)

    def inlined(self) -> "RoundedValues":
        """The same for the graph with its local functions inlined."""
        names = (tuple(each) for each in (self._matmuls, self._results, self._tables))
        return RoundedValues(self.whole.inlined(), Rounding(*names))

    def _steps_with(self, names: set[str]) -> set[str]:
        """The steps that are one of these nodes, or that hold one."""

        def holds_one(step: onnx.NodeProto) -> bool:
            inner = [step, *(node for body in nested_graphs(step) for node in all_nodes(body))]
            # A function's nodes are named after the node that calls it, and a slash.
            calls = tuple(f"{n.name}/" for n in inner if (n.domain, n.op_type) in self._functions)
            is_named = any(node.name in names for node in inner)
            return is_named or bool(calls and any(name.startswith(calls) for name in names))

        return {step.name for step in self.whole.steps if holds_one(step)}

    def multiplies(self, node: onnx.NodeProto) -> bool:
        """Whether it has a matmul or a convolution whose operands the build rounds."""
        return node.name in self._matmuls and (bool(factors_of(node)) or self.hides_nodes(node))

    def hides_nodes(self, node: onnx.NodeProto) -> bool:
        return (node.domain, node.op_type) in self._functions or any(nested_graphs(node))

    def _is_narrowed(self, name: str, reader: onnx.NodeProto) -> bool:
        if maker := self._makers.get(name):
            return maker.name in self._results
        return name not in self.whole.inputs and reader.name in self._tables

    def read_by(self, node: onnx.NodeProto) -> Arrays:
        """The node's inputs that the build rounds, with their right values."""
        whole, read = self.whole, names_read(node)
        factors = list(node.input[:2]) if node.op_type in _PRODUCTS else read
        rounded = factors if self.multiplies(node) else []
        names = [name for name in read if name in rounded or self._is_narrowed(name, node)]
        arrays = {
            name: whole.values[name] if name in whole.values else self._constant(name)
            for name in names
            if name in whole.values or (name not in self._makers and whole.is_plain(name))
        }
        return {name: array for name, array in arrays.items() if array.dtype == np.float32}

    def run(self, nodes: Iterable[onnx.NodeProto], rounding: Rounder) -> Arrays:
        """All values, after these nodes have run on rounded inputs. Raises `ReferenceFailure`."""
        values = dict(self.whole.values)
        for node in nodes:
            rounded = {n: rounding(values.get(n, x)) for n, x in self.read_by(node).items()}
            given = {name: array for name, array in values.items() if name not in node.output}
            values |= self.whole.evaluate([n for n in node.output if n in values], given | rounded)
        return values

    def origin(
        self, name: str, is_outside: Callable[[np.ndarray], bool]
    ) -> tuple[onnx.NodeProto, str] | None:
        """Where a value first left half's range: the node, and its output. None if no node did."""
        values, found = self.whole.values, None
        while name in self._makers:
            found = self._makers[name], name
            read = (n for n in names_read(found[0]) if n in values and is_outside(values[n]))
            name = next(read, "")
        return found
