"""Time the matmuls of SmolLM2-135M with packed weights, beside onnxruntime and the memory's speed.

    python scripts/benchmark_blocks.py [--threads 2] [--seconds 2] [--rows 1 4 256] [FORMAT ...]

A format is BITSxBLOCK, such as 4x32, and then -exact for a file without accuracy_level=4. The
weights are random, and far larger than the cache. One dynamic build serves every number of rows.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from benchmark_race import race
from generation_benchmark.engines import bandwidth
from onnx import helper, numpy_helper

import pipeline
from pipeline.runtime.format.artifact import read_artifact
from pipeline.scratch import scratch_folder

LAYERS, WIDTH, KEYS, INNER, WORDS = 30, 576, 192, 1536, 49152
COLUMNS = "Format", "Rows", "Ours, ms", "onnxruntime, ms", "Speed-up", "GB/s of weights"


def stack(bits: int, block: int, is_exact: bool) -> onnx.ModelProto:
    """Without attention and norms. As in a decoder, only the last row gets logits."""
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def add(operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        nodes.append(helper.make_node(operator, names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(array: np.ndarray) -> str:
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def layer(x: str, depth: int, filters: int) -> str:
        blocks = filters, -(-depth // block)
        codes = np.frombuffer(random.bytes(filters * blocks[1] * block * bits // 8), np.uint8)
        scales = random.uniform(0.2, 0.5, blocks) / 2**bits / depth**0.5
        return add(
            "MatMulNBits", x, codes.reshape(*blocks, -1), scales.astype("f2").astype("f4"),
            domain="com.microsoft", K=depth, N=filters, bits=bits, block_size=block,
            accuracy_level=0 if is_exact else 4,
        )  # fmt: skip

    x = "x"
    for _ in range(LAYERS):
        q, k, v = (layer(x, WIDTH, filters) for filters in (WIDTH, KEYS, KEYS))
        mixed = add("Add", q, add("Concat", add("Relu", k), add("Relu", v), k, axis=1))
        x = add("Add", x, layer(mixed, WIDTH, WIDTH))
        gated = add("Mul", layer(x, WIDTH, INNER), layer(x, WIDTH, INNER))
        x = add("Add", x, layer(gated, INNER, WIDTH))
    logits = layer(add("Gather", x, np.array([-1])), WIDTH, WORDS)
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", WIDTH])]
    outputs = [helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, [1, WORDS])]
    graph = helper.make_graph(nodes, "stack", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def report(name: str, folder: Path, arguments: argparse.Namespace) -> None:
    bits, block = map(int, name.removesuffix("-exact").split("x"))
    files = {"ours": folder / "stack.tvmp", "onnxruntime": folder / "stack.onnx"}
    onnx.save(stack(bits, block, name.endswith("-exact")), files["onnxruntime"])
    model = pipeline.compile(files["onnxruntime"], target="cpu", records=(), verify=False)
    model.save(files["ours"])
    size = len(read_artifact(files["ours"]).weights)
    memory = bandwidth(arguments.threads)["bandwidth"] / 1e9
    for rows in arguments.rows:
        feeds = {"x": np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)}
        ms, _ = race(files, feeds, arguments.threads, arguments.seconds)
        speed = size / ms["ours"] / 1e6
        times = (f"{each:.2f}" for each in (*ms.values(), ms["onnxruntime"] / ms["ours"]))
        streamed = f"{speed:.0f} of {memory:.0f}" if rows == 1 else ""
        print("| " + " | ".join([name, str(rows), *times, streamed]) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time matmuls with packed weights.")
    parser.add_argument("formats", nargs="*", default=["4x32", "8x64", "4x32-exact", "8x64-exact"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 256])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="for each engine")
    arguments = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "| --- " * len(COLUMNS) + "|")
    for name in arguments.formats:
        with scratch_folder() as folder:
            report(name, folder, arguments)


if __name__ == "__main__":
    main()
