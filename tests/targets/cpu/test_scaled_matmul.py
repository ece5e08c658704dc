"""A constant factor after a matmul of two activations needs no kernel, and changes no digit."""

import numpy as np
import pytest

import pipeline
from tests.support import oracle
from tests.support.kernels import kinds
from tests.support.models import assert_close, parse_model, run_onnxruntime

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("double", "f8")])
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Mul(p, odd)", ["matmul"]),
        ("y = Mul(odd, p)", ["matmul"]),
        ("y = Div(p, even)", ["matmul"]),
        ("s = Mul(p, odd)  y = Transpose <perm = [0,2,1]> (s)", ["matmul"]),
        ("y = Div(p, odd)", ["fused", "matmul"]),  # A reciprocal would be rounded.
        ("s = Mul(p, odd)  y = Add(s, p)", ["fused", "matmul"]),
    ],
)
def test_the_matmul_scales_its_sums_where_that_is_exact(kind, dtype, nodes, expected):
    model = parse_model(
        f"g ({kind}[2,n,9] a, {kind}[9,21] b) => (y) {{ p = MatMul(a, b)  {nodes} }}",
        odd=np.array(-4.9, dtype),
        even=np.array(-8, dtype),
    )
    compiled = pipeline.compile(model, target="cpu", verify=False)
    assert kinds(compiled) == expected
    for rows in (1, 30):
        a, b = (RNG.integers(-9, 10, shape).astype(dtype) for shape in ((2, rows, 9), (9, 21)))
        fraction = 1e-7 if "Add" in nodes else 0
        inputs = {"a": a, "b": b}
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), fraction)


def test_two_factors_make_two_kernels_and_an_attention_stays_whole():
    model = oracle.check(
        "cpu",
        """g (float[8,8] a, float[8,8] b, float[8,8] c) => (x, y, z)
             <float two = {2}, float three = {3}> {
            p = MatMul(a, b)  x = Mul(p, two)
            q = MatMul(b, c)  y = Mul(q, three)
            scores = MatMul(c, a)  shares = Softmax(scores)  r = MatMul(shares, b)
            z = Mul(r, three) }""",
    )
    assert sorted(kinds(model)) == ["attention", "fused", "matmul", "matmul"]
