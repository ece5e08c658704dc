"""The largest products are summed exactly, by our kernels and by the reference."""

import numpy as np
import pytest

import pipeline
from frontends.graph.storage import StoredModel
from pipeline.verification.oracle.reference import Reference
from tests.support.models import parse_model

DEPTH = 64


@pytest.mark.parametrize("weight", [127, -128])
def test_sums_that_would_saturate_in_16_bits(weight, tmp_path):
    model = parse_model(
        f"""g (uint8[8,{DEPTH}] x, float[8,{DEPTH}] f) =>
              (int32[8,32] a, float[8,32] b, float[8,32] c, uint8[8,32] d) {{
            a = MatMulInteger(x, m)
            b = com.microsoft.QGemm(x, s, none, m, each, zeros)
            c = com.microsoft.DynamicQuantizeMatMul(f, m, each)
            d = QLinearMatMul(x, s, none, m, s, zero, step, middle) }}""",
        21,
        m=np.full((DEPTH, 32), weight, np.int8), s=np.float32(1), each=np.ones(32, np.float32),
        none=np.uint8(0), zero=np.int8(0), zeros=np.zeros(32, np.int8), middle=np.uint8(128),
        step=np.float32(255 * DEPTH),
    )  # fmt: skip
    inputs = {"x": np.full((8, DEPTH), 255, np.uint8), "f": np.full((8, DEPTH), 255, np.float32)}
    compiled = pipeline.compile(model, target="cpu", verify=False)
    reference = Reference(StoredModel(model, tmp_path))
    for *sums, steps in compiled.run(inputs).values(), reference.run(inputs):
        assert all((each == 255 * weight * DEPTH).all() for each in sums)
        assert (steps == 128 + weight).all()
