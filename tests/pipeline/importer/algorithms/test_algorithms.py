"""Each graph is built once with dynamic sizes, and run on both sides of every switch of method."""

import numpy as np
import pytest

import pipeline
from pipeline.runtime.devices import DeviceChoice
from pipeline.runtime.format.artifact import read_artifact
from pipeline.workers.emulation import EmulatedExecutor
from tests.support.devices import CUDA
from tests.support.models import assert_close, parse_model, run_onnxruntime

rng = np.random.default_rng(0)


def boxes(*shape):
    """On a coarse grid, so that some are equal, some empty and some flipped."""
    corners = rng.integers(0, 24, (*shape, 2))
    return np.concatenate([corners, corners + rng.integers(-2, 9, corners.shape)], -1)


def test_top_k_keeps_equal_elements_in_order(check):
    def tied(rows, length, k):
        x = rng.integers(-40, 40, (rows, length))
        return {"x": np.where(x > 38, np.inf, x), "wide": x << 57, "k": [k]}

    sizes = (2, 1100, 7), (1, 700, 700), (3, 47, 9), (2, 64, 1), (1, 1, 1), (2, 5, 0), (0, 9, 2)
    compiled = check(
        """g (float[r,n] x, int64[r,n] wide, int64[1] k) => (top, at, low, where) {
            top, at = TopK(x, k)
            low, where = TopK <largest = 0> (wide, k) }""",
        *(tied(*each) for each in sizes),
        generic="TopK",
    )
    inputs = {"x": np.float32([[1, np.nan, -0.0, np.inf, 0]]), "wide": np.int64([[0] * 5])}
    assert compiled.run(inputs | {"k": np.int64([5])})["at"].tolist() == [[1, 3, 0, 2, 4]]


def test_top_k_of_fixed_sizes(check):
    check(
        """g (float[2,1030] x, double[9,3] y) => (a, b, c, d) <int64[1] k = {4}> {
            a, b = TopK(x, k)
            c, d = TopK <axis = 0> (y, k) }""",
        {},
        {"x": np.full((2, 1030), -np.inf), "y": np.zeros((9, 3))},
        {"x": np.arange(2060).reshape(2, -1)},
        generic="TopK",
    )


def test_unique_rows_and_long_scans(check):
    check(
        """g (int64[n,2] x) => (rows, first, inverse, counts, found, sums) <int64 zero = {0}> {
            rows, first, inverse, counts = Unique <axis = 0, sorted = 0> (x)
            found = NonZero(x)
            sums = CumSum <exclusive = 1, reverse = 1> (x, zero) }""",
        *({"x": rng.integers(-3, 4, (n, 2)) * 2**40} for n in (1100, 128, 33, 1)),
        generic="CumSum NonZero Unique",
    )


def test_suppression_over_several_tiles(check):
    def given(images, classes, count, most, least):
        scores = rng.integers(0, 20, (images, classes, count)) / 20
        return {"boxes": boxes(images, count), "scores": scores, "most": [most], "least": [least]}

    sizes = (2, 2, 200, 999, 0.1), (1, 3, 130, 20, 0.5), (1, 1, 9, 0, 0), (1, 2, 0, 5, 0), (1, 2, 9, 5, 2)  # fmt: skip
    check(
        """g (float[b,n,4] boxes, float[b,c,n] scores, int64[1] most, float[1] least) => (kept)
            <float[1] overlap = {0.25}> {
            kept = NonMaxSuppression(boxes, scores, most, overlap, least) }""",
        *(given(*each) for each in sizes),
        generic="NonMaxSuppression",
    )


def test_updates_that_meet_are_applied_in_order(check):
    def given(count):
        places = rng.integers(-7, 7, (count, 3))
        return {"rows": places[:, :1], "places": places, "updates": (count, 3)}

    check(
        """g (float[7,3] x, int64[n,1] rows, int64[n,3] places, float[n,3] updates) => (a, b) {
            a = ScatterND(x, rows, updates)
            b = ScatterElements <reduction = "add"> (x, places, updates) }""",
        *map(given, (70, 1, 0)),
        fraction=0,
        generic="ScatterElements ScatterND",
    )


@pytest.mark.parametrize(
    ("node", "inputs", "bytes_for_each"),
    [
        ("y, z = TopK(x, k)", {"x": rng.random(4096)}, 200),
        ("y = NonMaxSuppression(b, x, k, half, half)  z = NonZero(x)",
         {"x": rng.random((1, 1, 4096)) ** 16, "b": boxes(1, 4096)}, 200),
    ],
)  # fmt: skip
def test_no_block_of_a_gpu_walks_a_whole_row(node, inputs, bytes_for_each, tmp_path):
    """Blocks are given up after fewer branches than the row has elements."""
    inputs = {name: array.astype(np.float32) for name, array in inputs.items()}
    declared = ", ".join(f"float{[*array.shape]} {name}" for name, array in inputs.items())
    model = parse_model(
        f"g ({declared}) => (y, z) {{ {node} }}", k=np.int64([8]), half=np.float32([0.5])
    )
    pipeline.compile(model, target=CUDA, verify=False).save(tmp_path / "model.tvmp")
    executor = EmulatedExecutor(read_artifact(tmp_path / "model.tvmp"), DeviceChoice("emulator"))
    job = "tests.support.cuda.emulated:run_impatiently"
    outputs, counts = executor.call(job, ([*inputs.values()], 2000))
    assert_close(dict(zip("yz", outputs, strict=True)), run_onnxruntime(model, inputs))
    assert 0 < counts.global_read_bytes <= bytes_for_each * 4096


def test_unpooling_takes_rising_and_scattered_indices_and_keeps_the_last(check):
    def inputs(side, order):
        count = 6 * side * side
        indices = order(np.arange(count) * 4 + rng.integers(0, 9, count)) % (4 * count)
        return {"x": (2, 3, side, side), "i": indices.reshape(2, 3, side, side)}

    check(
        """g (float[2,3,n,n] x, int64[2,3,n,n] i) => (y) {
            y = MaxUnpool <kernel_shape = [2,2], strides = [2,2]> (x, i) }""",
        inputs(1, np.asarray),
        inputs(23, np.asarray),
        inputs(23, rng.permutation),
        generic="MaxUnpool",
    )
