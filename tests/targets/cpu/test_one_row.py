import pipeline
from tests.support.models import assert_close, parse_model, random_inputs, run_onnxruntime


def test_a_layer_that_is_planned_for_one_row_takes_any_number():
    text = "g (float[n,202] x) => (y) { a = Gemm(x, w, b)  c = Tanh(a)  y = MatMul(c, v) }"
    model = parse_model(text, w=(202, 168), b=(168,), v=(168, 301))
    compiled = pipeline.compile(model, target="cpu", verify=False, optimize_for=[{"x": (1, 202)}])
    for rows in (1, 2, 13):
        inputs = random_inputs(compiled.inputs, rows)
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 2e-5)
