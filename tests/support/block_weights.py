"""MatMulNBits layers with random weights, and what they must give."""

from dataclasses import dataclass

import numpy as np

from tests.support.models import parse_model


def in_bytes(codes, bits):
    """Lowest bits first, as onnxruntime packs them."""
    fields = np.unpackbits(codes[..., None].astype(np.uint8), -1, bits, "little")
    return np.packbits(fields.reshape(*codes.shape[:-1], -1), -1, "little")


def rounded_by_block(x, block):
    """What accuracy_level=4 allows."""
    blocks = -(-x.shape[1] // block)
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), blocks, block)
    largest = np.maximum(np.abs(padded).max(-1, keepdims=True), np.float32(1e-30))
    steps = np.rint(padded * (np.float32(127) / largest)).astype(np.float64)
    return (steps * largest / 127).reshape(len(x), blocks * block)[:, : x.shape[1]]


@dataclass
class BlockLayer:
    """`zeros` is "packed", "float" or None."""

    depth: int
    filters: int
    bits: int = 4
    block: int = 32
    zeros: str | None = None
    level: int = 0
    scale_type: type = np.float16
    seed: int = 0

    def __post_init__(self):
        rng, top = np.random.default_rng(self.seed), 2**self.bits
        shape = self.filters, -(-self.depth // self.block)
        self.codes = rng.integers(0, top, (*shape, self.block), np.uint8)
        scales = rng.uniform(2, 4, shape) * rng.choice([-1, 1], shape) / top / self.depth**0.5
        self.scales = scales.astype(self.scale_type).astype(np.float32)
        self.each_zero = {
            None: np.full(shape, top // 2),
            "packed": rng.integers(0, top, shape),
            "float": rng.uniform(0, top - 1, shape).astype(np.float32),
        }[self.zeros]

    def weights(self, name):
        found = {f"{name}_b": in_bytes(self.codes, self.bits), f"{name}_s": self.scales}
        if self.zeros:
            is_packed = self.zeros == "packed"
            found[f"{name}_z"] = (
                in_bytes(self.each_zero, self.bits) if is_packed else self.each_zero
            )
        return found

    def node(self, name, source, *more):
        """As ONNX text. `more` are g_idx and the bias."""
        inputs = [source, f"{name}_b", f"{name}_s", f"{name}_z" if self.zeros else "", *more]
        return (
            f"{name} = com.microsoft.MatMulNBits <K = {self.depth}, N = {self.filters}, "
            f"bits = {self.bits}, block_size = {self.block}, accuracy_level = {self.level}> "
            f"({', '.join(inputs).rstrip(', ')})\n"
        )

    @property
    def floats(self):
        """A row for each filter."""
        values = (self.codes - self.each_zero[..., None].astype(float)) * self.scales[..., None]
        return values.reshape(self.filters, -1)[:, : self.depth]

    def result(self, x, rounds=True):
        is_rounded = rounds and self.level == 4
        x = rounded_by_block(x, min(self.block, 256)) if is_rounded else x
        return (x @ self.floats.T).astype(np.float32)


def side_by_side(layers, rows="n"):
    """A model in which layer i makes the output yi of the input xi. Each may have its own `rows`."""
    rows = rows if isinstance(rows, tuple) else [rows] * len(layers)
    inputs = ", ".join(f"float[{rows[i]},{each.depth}] x{i}" for i, each in enumerate(layers))
    nodes = "".join(each.node(f"y{i}", f"x{i}") for i, each in enumerate(layers))
    weights = {k: v for i, each in enumerate(layers) for k, v in each.weights(f"y{i}").items()}
    outputs = ", ".join(f"y{i}" for i in range(len(layers)))
    return parse_model(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", 21, **weights)
