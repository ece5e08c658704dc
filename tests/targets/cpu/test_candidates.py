import dataclasses

import pytest
from hypothesis import settings

from pipeline.building.options import at_the_level_needed, build_options
from pipeline.settings import BuildSettings
from targets.cpu.spec import BF16_LEVEL
from targets.options import BuildOptions
from tests.support.candidates import built_with, tasks_of
from tests.support.models import assert_close, parse_model, random_inputs, run_onnxruntime

FAMILIES = {"direct", "winograd", "depthwise", "product", "attention", "fused"}


def every_family(batch):
    """With sizes that no tile divides."""
    return parse_model(
        f"""g (float[{batch},35,19,23] x, float[{batch},2,45,24] q) => (float[?,?,?,?] y, float[?,?,?,?] z, float[?,?,?,?] p, float[?,?,?,?] t) {{
            a = Conv <pads = [1,1,1,1]> (x, w1)  b = Relu(a)
            c = Conv <pads = [1,1,1,1], group = 41> (b, w2)
            y = Conv(c, w3)
            k = Transpose <perm = [0,1,3,2]> (q)
            s = MatMul(q, k)  e = Softmax(s)  z = MatMul(e, q)
            p = MatMul(k, q)
            u = Transpose <perm = [0,2,3,1]> (x)  t = Exp(u) }}""",
        w1=(41, 35, 3, 3), w2=(41, 1, 3, 3), w3=(150, 41, 1, 1),
    )  # fmt: skip


@pytest.mark.parametrize("batch", [1, "n"])
def test_random_layers_are_right_with_any_candidate(batch):
    """A few from along each list. scripts/sweep takes them all."""
    model, options = every_family(batch), build_options("cpu")
    tasks = tasks_of(model, options).values()
    assert {name.split()[0] for task in tasks for name in task.candidates} == FAMILIES
    longest = max(len(task.candidates) for task in tasks)
    assert 20 <= longest <= 60
    is_sweep = settings().max_examples > 100
    for position in range(1, longest) if is_sweep else (1, 4) if batch == 1 else (11,):
        picks = [(task, task.candidates[position % len(task.candidates)]) for task in tasks]
        compiled = built_with(model, options, picks)
        assert {kernel.origin for kernel in compiled.kernels} == {"tuned"}
        inputs = random_inputs(compiled.inputs)
        assert_close(compiled.run(inputs), run_onnxruntime(model, inputs), 5e-5)


def test_without_winograd_it_is_no_candidate_and_its_records_are_ignored():
    model = parse_model(
        "g (float[1,32,20,20] x) => (float[1,32,18,18] y) { y = Conv(x, w) }", w=(32, 32, 3, 3)
    )
    (task,) = tasks_of(model, build_options("cpu")).values()
    without = build_options("cpu", BuildSettings(winograd=False))
    (plain,) = tasks_of(model, without).values()
    assert plain.key == task.key
    assert all(name.startswith("direct") for name in plain.candidates)
    winograd = next(name for name in task.candidates if name.startswith("winograd"))
    (kernel,) = built_with(model, without, [(task, winograd), (plain, winograd)]).kernels
    assert (kernel.name, kernel.origin) == ("direct_conv_0", "rule")


@pytest.mark.parametrize(
    ("node", "precision", "level"),
    [("Relu(x)", "fp32", "x86-64-v4"), ("QuantizeLinear(x, x)", "fp32", "x86-64-v4+vnni"),
     ("Relu(x)", "bf16", "x86-64-v4+bf16")],
)  # fmt: skip
def test_a_build_for_this_processor_needs_only_the_extension_that_it_uses(node, precision, level):
    local = dataclasses.replace(BF16_LEVEL, processor="Zen 4", l2_bytes=123)
    model = parse_model(f"g (float x) => (y) {{ y = {node} }}")
    found = at_the_level_needed(BuildOptions(local, precision=precision), model).target
    assert (found.name, found.l2_bytes) == (level, 123)
    assert ("avx512_vnni" in found.features) == ("+" in level)
    assert at_the_level_needed(BuildOptions(BF16_LEVEL), model).target is BF16_LEVEL
