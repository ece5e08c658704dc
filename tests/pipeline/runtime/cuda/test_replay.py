"""CUDA graphs, buffers and stream order, under a driver that does work only when it has to."""

import dataclasses
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline.runtime.cuda import calls
from targets.cuda.compiler.toolkit import cuda_file
from targets.cuda.emulator.driver_calls import Behaviour, driver_that, take_calls
from tests.support.cuda.emulated import memory_in_use, on_emulator
from tests.support.cuda.gpu_libraries import (
    DeviceArray,
    TensorFlowTensor,
    calls_made,
    capturing,
    fetched,
    stand_in_torch,
    synchronize,
)
from tests.support.devices import CUDA
from tests.support.models import parse_model

W = np.arange(16, dtype="f")
# Unfused, these are four launches, of which only the first and the last touch the caller's data.
CHAIN = "a = Add(x, w)  b = Add(a, w)  c = Add(b, w)  y = Sub(c, z)"
MODELS = {
    "static": f"g (float[2,16] x, float[2,16] z) => (y) {{ {CHAIN} }}",
    "dynamic": f"g (float[n,16] x, float[n,16] z) => (y) {{ {CHAIN} }}",
    "aliases": """g (float[2,16] x) => (y, same, again, given, weight) <int64[1] flat = {32}> {
        y = Add(x, w)  same = Identity(y)  again = Reshape(y, flat)
        given = Identity(x)  weight = Identity(w) }""",
    "sizes": """g (int64 x) => (y) <int64 one = {1}> {
        r = Range(one, x, one)  n = ReduceMax <keepdims = 0> (r)  y = Range(one, n, one) }""",
    "branch": """g (bool c, float[16] x) => (y) { y = If(c) <
        then_branch = t () => (float[16] a) { a = Add(x, w) },
        else_branch = e () => (float[16] b) { b = Sub(x, w) }> }""",
    "random": "g (float[16] x) => (y) { y = RandomUniformLike(x) }",
    "workspace": "g (float[2,16] x) => (y) { y = Softmax(x) }",
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")

    def build(name):
        if not (path := folder / f"{name}.tvmp").exists():
            model = parse_model(MODELS[name], w=W)
            pipeline.compile(model, target=CUDA, opt_level=0, verify=False).save(path)
        return path

    return build


def pairs(count, rows=2):
    rng = np.random.default_rng(rows)
    return [tuple(rng.integers(99, size=(2, rows, 16)).astype("f")) for _ in range(count)]


def chain(x, z):
    return x + 3 * W - z


def arrays_go_through_pinned_memory_and_one_graph(model):
    (first, *later), out = pairs(4), np.empty((2, 16), "f")
    kept = model(*first)
    for (x, z), given in zip(later, (None, {"y": out}, None), strict=True):
        take_calls()
        np.testing.assert_array_equal(model(x, z, out=given), chain(x, z))
        assert calls_made() == {"uploads": 2, "graph_launches": 1, "downloads": 1, "waits": 1}
    np.testing.assert_array_equal(kept, chain(*first))
    np.testing.assert_array_equal(out, chain(*later[1]))


def torch_tensors_are_neither_copied_nor_waited_for(model):
    with stand_in_torch() as torch:
        for torch.stream in (calls.new_stream(), 0):
            data = pairs(4)
            tensors = [tuple(map(torch.tensor, pair)) for pair in data]
            out = torch.empty((2, 16), "float32")
            results = [model(*tensors[0])]
            take_calls()
            results += [model(*tensors[1]), model(*tensors[2])]
            assert calls_made() == {"allocations": 2, "node_updates": 4, "graph_launches": 2}
            assert model(*tensors[3], out={"y": out}) is out
            assert calls_made() == {"node_updates": 2, "graph_launches": 1}
            model(*tensors[3], out={"y": out})
            assert calls_made() == {"graph_launches": 1}
            for result, pair in zip([*results, out], data, strict=True):
                np.testing.assert_array_equal(torch.numpy(result), chain(*pair))


def a_repeated_call_needs_only_addresses(model):
    with stand_in_torch() as torch:
        streams, data = [calls.new_stream(), calls.new_stream(), 0], pairs(6)
        model(*map(torch.tensor, data[0]))
        torch.exports, results = 0, []
        for index, pair in enumerate(data):
            torch.stream = streams[index % 3]
            out = {"y": torch.empty((2, 16), "float32")} if index % 2 else None
            results.append(model(*map(torch.tensor, pair), out=out))
        assert torch.exports == 0
        for result, pair in zip(results, data, strict=True):
            np.testing.assert_array_equal(torch.numpy(result), chain(*pair))

        x, z = map(torch.tensor, data[0])
        assert model(x, z, out={"y": z}) is z
        np.testing.assert_array_equal(torch.numpy(z), chain(*data[0]))
        for shape, dtype in [((1, 16), "float32"), ((2, 16), "int64")]:
            with pytest.raises(pipeline.InputError):
                model(x, z, out={"y": torch.empty(shape, dtype)})
            with pytest.raises(pipeline.InputError):
                model(x, torch.empty(shape, dtype))


def calls_in_two_streams_do_not_mix(model):
    """They share the model's buffers, and the second is ordered behind the first."""
    with stand_in_torch() as torch:
        streams, results = [calls.new_stream(), calls.new_stream()], []
        for index, (x, z) in enumerate(pairs(5)):
            torch.stream = streams[index % 2]
            results.append((model(torch.tensor(x), z), chain(x, z)))
        model(x, z)
        for result, expected in results:
            np.testing.assert_array_equal(fetched(result.tensor, calls.new_stream()), expected)


def one_tensor_can_be_given_twice(model):
    with stand_in_torch() as torch:
        for same, (x, z) in zip((True, False, True), pairs(3), strict=True):
            first = torch.tensor(x)
            result = model(first, first if same else torch.tensor(z))
            np.testing.assert_array_equal(torch.numpy(result), chain(x, x if same else z))
        assert model.run({"x": first, "z": z}, out={"y": first})["y"] is first
        np.testing.assert_array_equal(torch.numpy(first), chain(x, z))


def other_libraries_follow_dlpack(model):
    for offset in (0, 0, 64, 4):
        for x, z in pairs(2):
            inputs, out = (DeviceArray(x, offset), DeviceArray(z)), DeviceArray(x, offset)
            take_calls()
            assert model(*inputs, out={"y": out}) is out
            made = calls_made()
            np.testing.assert_array_equal(out.numpy(), chain(x, z))
        copies = {"device_copies": 2} if offset == 4 else {}
        assert made.keys() - {"node_updates"} == {"graph_launches", "waits", *copies}
        assert made.items() >= copies.items()
    np.testing.assert_array_equal(model.run({"x": inputs[0], "z": z})["y"], chain(x, z))
    for wrong, complaint in [(x[:1], "has shape"), (x.astype("d"), "has dtype float64")]:
        with pytest.raises(pipeline.InputError, match=rf'out\["y"\] {complaint}'):
            model(*inputs, out={"y": DeviceArray(wrong)})


def tensorflow_is_not_given_a_stream(model):
    for x, z in pairs(3):
        outputs = model.run({"x": TensorFlowTensor(x), "z": TensorFlowTensor(z)})
        np.testing.assert_array_equal(outputs["y"], chain(x, z))


def a_refused_graph_leaves_single_launches(model):
    with driver_that(Behaviour.REFUSES_GRAPHS):
        for x, z in pairs(3):
            take_calls()
            np.testing.assert_array_equal(model(x, z), chain(x, z))
    assert calls_made() == {"uploads": 2, "launches": 4, "downloads": 1, "waits": 1}
    assert "out of memory" in model._bound().why_no_graph


def a_refused_update_gets_a_new_graph(model):
    with driver_that(Behaviour.REFUSES_UPDATES), stand_in_torch() as torch:
        results = [model(*map(torch.tensor, pair)) for pair in pairs(3)]
        assert take_calls().instantiations == 3
        for result, pair in zip(results, pairs(3), strict=True):
            np.testing.assert_array_equal(torch.numpy(result), chain(*pair))


def a_call_inside_a_capture_is_refused(model):
    with stand_in_torch() as torch:
        torch.stream = calls.new_stream()
        inputs = [torch.tensor(each) for each in pairs(1)[0]]
        out = {"y": model(*inputs)}
        outside = pytest.raises(pipeline.UsageError, match=r"outside torch\.cuda\.graph")
        with capturing(torch.stream), outside:
            model(*inputs, out=out)


def results_may_be_other_tensors(model):
    with stand_in_torch() as torch:
        for x, _ in pairs(2):
            expected = x + W, x + W, (x + W).ravel(), x, W
            np.testing.assert_equal(model(x), expected)
            np.testing.assert_equal(tuple(map(torch.numpy, model(torch.tensor(x)))), expected)
        given = torch.tensor(x)
        out = dict(zip((spec.name for spec in model.outputs), model(given), strict=True))
        np.testing.assert_equal(
            [*map(torch.numpy, model(given, out=out | {"y": given}))], [*expected]
        )
        with pytest.raises(pipeline.InputError, match="share memory"):
            model(given, out=out | {"y": out["same"]})


def any_number_of_shapes_is_replayed_in_bounded_memory(model):
    held = []
    for rows in (200, *range(200), *range(200, 0, -1), *range(200)):
        ((x, z),) = pairs(1, rows)
        np.testing.assert_array_equal(model(x, z), chain(x, z))
        made = take_calls()
        assert (made.graph_launches, made.launches, made.waits) == (rows > 0, 0, 1)
        held.append((made.live_handles, made.live_pinned_bytes, memory_in_use(0)))
    assert len({each[1:] for each in held}) == 1
    # A shape that comes once only borrows a graph. Those that come again get 32 between them.
    assert [held[turn][0] - held[0][0] for turn in (200, 400, 600)] == [0, 62, 62]


def new_shapes_make_the_host_wait_only_to_grow(model):
    with stand_in_torch() as torch:
        torch.stream, sizes = calls.new_stream(), (9, 2, 7, 2, 3, 40)
        data = [pairs(1, rows)[0] for rows in sizes]
        results, waits = [], []
        for pair in data:
            results.append(model(*map(torch.tensor, pair)))
            waits.append(take_calls().waits)
        assert waits == [0, 0, 0, 0, 0, 1]
        for result, pair in zip(results, data, strict=True):
            np.testing.assert_array_equal(torch.numpy(result), chain(*pair))


def the_machine_keeps_the_callers_order(model):
    """Each call goes through the default stream and back."""
    model._bound().instrument(lambda *_: None)
    with stand_in_torch() as torch:
        for rows in (1, 5):
            model(*pairs(1, rows)[0])
        for rows in (2, 3, 4):
            ((x, z),), torch.stream = pairs(1, rows), calls.new_stream()
            inputs = torch.tensor(x), torch.tensor(z)
            take_calls()
            result = model(*inputs)
            assert calls_made() == {"allocations": 1, "launches": 4, "device_copies": 1}
            np.testing.assert_array_equal(torch.numpy(result), chain(x, z))


def threads_have_their_own_buffers(model):
    def work(rows):
        for x, z in pairs(12, 1 + rows % 3):
            np.testing.assert_array_equal(model(x + rows, z), chain(x + rows, z))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert take_calls().graph_launches == 72


def sizes_may_follow_values(model):
    for turn, limit in enumerate((5, 5, 7, 5, 3)):
        np.testing.assert_array_equal(model(np.array(limit)), np.arange(1, limit - 1))
        made = take_calls()
        assert turn != 0 or (made.graph_launches, made.instantiations) == (0, 0)
        assert turn != 1 or (made.graph_launches, made.launches, made.waits) == (3, 0, 3)
    assert "values" in model._bound().why_no_graph


def a_branch_is_taken_anew(model):
    for taken in (True, True, False, True):
        np.testing.assert_array_equal(model(np.array(taken), W), 2 * W * taken)
    assert "branch" in model._bound().why_no_graph


def a_graph_draws_new_numbers(model):
    checked = pipeline.Model(model._artifact, dataclasses.replace(model._choice, checked=True))
    drawn, expected = ([each(W) for _ in range(3)] for each in (model, checked))
    np.testing.assert_array_equal(drawn, expected)
    assert len(np.unique(drawn)) == 48
    assert take_calls().graph_launches == 3


def a_generic_workspace_is_part_of_the_plan(model):
    for x, _ in pairs(3):
        expected = np.exp(x / 99) / np.exp(x / 99).sum(1, keepdims=True)
        np.testing.assert_allclose(model(x / 99), expected, rtol=1e-5)
    made = take_calls()
    assert (made.graph_launches, made.launches, made.allocations) == (3, 0, 1)


SCENARIOS = {
    arrays_go_through_pinned_memory_and_one_graph: "static",
    torch_tensors_are_neither_copied_nor_waited_for: "static",
    a_repeated_call_needs_only_addresses: "static",
    calls_in_two_streams_do_not_mix: "static",
    one_tensor_can_be_given_twice: "static",
    other_libraries_follow_dlpack: "static",
    tensorflow_is_not_given_a_stream: "static",
    a_refused_graph_leaves_single_launches: "static",
    a_refused_update_gets_a_new_graph: "static",
    a_call_inside_a_capture_is_refused: "static",
    results_may_be_other_tensors: "aliases",
    any_number_of_shapes_is_replayed_in_bounded_memory: "dynamic",
    new_shapes_make_the_host_wait_only_to_grow: "dynamic",
    the_machine_keeps_the_callers_order: "dynamic",
    threads_have_their_own_buffers: "dynamic",
    sizes_may_follow_values: "sizes",
    a_branch_is_taken_anew: "branch",
    a_graph_draws_new_numbers: "random",
    a_generic_workspace_is_part_of_the_plan: "workspace",
}


def play(_progress, scenario, path):
    gc.collect()  # An earlier model would free its memory in the middle of the counts.
    model = pipeline.load(path)
    assert model.device == "emulator"
    take_calls()
    scenario(model)
    synchronize()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_the_emulator(built, scenario):
    on_emulator(play, scenario, built(SCENARIOS[scenario]))


def drop_a_model_that_is_running(_progress, path):
    def held():
        made = take_calls()
        return made.live_handles, made.live_pinned_bytes, memory_in_use(0)

    assert pipeline.load(path).device == "emulator"
    gc.collect()
    with stand_in_torch() as torch:
        torch.stream, ((x, z),) = calls.new_stream(), pairs(1)
        given, out = torch.tensor(x), torch.empty((2, 16), "float32")
        before, model = held(), pipeline.load(path)
        model(x, z)
        model(given, z, out={"y": out})
        del model
        assert held() == before
        np.testing.assert_array_equal(torch.numpy(out), chain(x, z))


def test_a_model_ends_its_work_and_frees_everything(built):
    on_emulator(drop_a_model_that_is_running, built("static"))


def fill_the_gpu(_progress, path):
    """Five tensors of 16,384 rows fit, so long as the memory is not grown with room to spare."""
    model = pipeline.load(path)
    for rows in (15000, 16384, 30000, 16384):
        ((x, z),) = pairs(1, rows)
        if rows == 30000:
            with pytest.raises(pipeline.DeviceMemoryError):
                model(x, z)
        else:
            np.testing.assert_array_equal(model(x, z), chain(x, z))
    return take_calls().graph_launches


def test_graphs_go_on_when_memory_is_short(built):
    assert on_emulator(fill_the_gpu, built("dynamic"), memory_bytes=int(5.5 * 2**20)) == 3


def test_the_calls_are_declared_as_in_nvidias_header_for_cuda_12():
    header = cuda_file("include/cudaTypedefs.h").read_text()
    for name, parameters in calls.PARAMETERS.items():
        versions = re.findall(rf"PFN_{name.removesuffix('_v2')}_v(\d+)\)\((.*)\);", header)
        _, declared = max((int(v), each) for v, each in versions if int(v) <= 12000)
        kinds = [_kind(each) for each in declared.split(",") if each != "void"]
        assert [each.__name__ for each in parameters] == kinds, name


def _kind(declaration):
    for pattern, kind in [
        (r"(Status|CUdevice_v1) \*", "LP_c_int"),
        (r"char \*\*", "LP_c_char_p"),
        (r"\*\*|CU\w+ \*", "LP_c_void_p"),
        (r"size_t|unsigned long long", "c_ulong"),
        (r"unsigned char", "c_ubyte"),
        (r"Mode|CUdevice_v1|CUresult", "c_int"),
        (r"\*|CU", "c_void_p"),
        (r"unsigned int", "c_uint"),
    ]:
        if re.search(pattern, declaration):
            return kind
    return "c_int"
