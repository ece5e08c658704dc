"""Ways in which a real driver differs from a forgiving one. Each runs on the stand-in, and on a GPU."""

import ctypes
import gc
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import pipeline
from pipeline.runtime.gpus import query_driver
from targets.cuda.emulator.driver_calls import take_calls
from tests.support.artifacts import CUDA_FORMAT_1, needs_x86
from tests.support.cuda.emulated import NOT_INITIALIZED, in_new_process, on_emulator
from tests.support.devices import CUDA, needs_gpu
from tests.support.models import (
    assert_close,
    parse_model,
    random_inputs,
    run_onnxruntime,
    small_upscaler,
)

MACHINES = ["stand-in", pytest.param("gpu", marks=needs_gpu)]
TRAP = b""".version 8.0
    .target sm_75
    .address_size 64
    .visible .entry k() { trap; }"""


def driver():
    return ctypes.CDLL("libcuda.so.1")


def current_context():
    context = ctypes.c_void_p()
    driver().cuCtxGetCurrent(ctypes.byref(context))
    return context.value


def use_gpu(index):
    context = ctypes.c_void_p()
    assert driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), index) == 0
    assert driver().cuCtxSetCurrent(context) == 0


def run_and_compare(model, batch=2):
    inputs = random_inputs(model.inputs, batch)
    assert_close(model.run(inputs), run_onnxruntime(small_upscaler(batch="batch"), inputs))


def fault_in_another_library():
    use_gpu(0)
    cuda, module, function = driver(), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuModuleLoadData(ctypes.byref(module), TRAP) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(function), module, b"k") == 0
    cuda.cuLaunchKernelEx((ctypes.c_uint * 14)(1, 1, 1, 1, 1, 1), function, None, None)
    assert cuda.cuCtxSynchronize() != 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4)) != 0


def drop_after_a_fault(_progress, path):
    model = pipeline.load(path)
    for batch in (2, 2, 2, 3):
        run_and_compare(model, batch)
    fault_in_another_library()
    for batch in (2, 5):
        with pytest.raises((pipeline.DeviceError, pipeline.EmulatorError)):
            run_and_compare(model, batch)
    del model
    gc.collect()
    return "alive"


@pytest.mark.parametrize("machine", MACHINES)
def test_a_model_can_be_dropped_after_a_sticky_fault(machine, cuda_artifact):
    assert in_new_process(machine, drop_after_a_fault, cuda_artifact) == "alive"


def mix_formats_and_drop_after_a_fault(progress, first, second):
    models = [pipeline.load(path) for path in (first, second)]
    for model in models * 3:
        run_and_compare(model)
    return drop_after_a_fault(progress, first), models.clear()


@needs_x86
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("order", [1, -1])
def test_format_1_runs_beside_a_new_build_and_survives_a_fault(machine, order, cuda_artifact):
    paths = [CUDA_FORMAT_1, cuda_artifact][::order]
    assert in_new_process(machine, mix_formats_and_drop_after_a_fault, *paths)[0] == "alive"


@needs_x86
def test_format_1_needs_driver_580():
    assert pipeline.inspect(CUDA_FORMAT_1).minimum_driver == 580
    with pytest.raises(pipeline.DeviceError, match=r"CUDA 12\.0.*\n.*driver 580"):
        on_emulator(drop_after_a_fault, CUDA_FORMAT_1, architecture=90, driver_version=12000)


def contexts_around_calls(_progress, path):
    gpus = query_driver().gpus

    def call(first_use):
        models.append(models[0] if models else pipeline.load(path, device=f"cuda:{len(gpus) - 1}"))
        if first_use is not None:
            use_gpu(first_use)
        before = current_context()
        run_and_compare(models[0])
        return before, current_context()

    def drop():
        models.clear()
        return current_context()

    def in_new_thread(*work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(*work).result()

    models = []
    return [in_new_thread(call, each) for each in (None, None, None, 0)], in_new_thread(drop)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_thread_keeps_its_context_or_its_lack_of_one(machine, cuda_artifact):
    calls, after_dropping = in_new_process(machine, contexts_around_calls, cuda_artifact, devices=2)
    assert calls[:3] == [(None, None)] * 3
    assert calls[3][0] == calls[3][1] is not None
    assert after_dropping is None


def in_forked_child(work):
    """The text of the error that ended it, or nothing."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            work()
        except BaseException:
            os.write(writing, traceback.format_exc(limit=0, chain=False).encode())
        os._exit(0)
    os.close(writing)
    assert os.waitpid(child, 0)[1] == 0
    return os.read(reading, 10_000).decode()


def fork_after_compiling(_progress, path):
    graph = small_upscaler(batch="batch")
    inputs = random_inputs(pipeline.load(path).inputs)
    expected = run_onnxruntime(graph, inputs)
    compiled, loaded = pipeline.compile(graph), pipeline.load(path)
    assert compiled.target.startswith("cuda") and compiled.verification.passed
    assert driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED

    def serve():
        for model in (compiled, loaded):
            assert_close(model.run(inputs), expected)

    before = in_forked_child(serve)
    loaded.run(inputs)
    after = [in_forked_child(lambda m=model: m.run(inputs)) for model in (compiled, loaded)]
    return before, after


@pytest.mark.parametrize("machine", MACHINES)
def test_compiling_and_loading_leave_cuda_to_forked_children(machine, cuda_artifact):
    before, after = in_new_process(machine, fork_after_compiling, cuda_artifact)
    assert before == ""
    for complaint in after:
        assert "DeviceError" in complaint and "forked" in complaint


def report_as_on_a_gpu(_progress, page):
    steps = []
    with mock.patch("pipeline.measuring.timing.profiling._needs_emulator", return_value=False):
        pipeline.compile(small_upscaler(), report=page, progress=steps.append)
    return steps, driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


@pytest.mark.parametrize("machine", MACHINES)
def test_a_report_times_the_kernels_without_initialising_cuda(machine, tmp_path):
    steps, status = in_new_process(machine, report_as_on_a_gpu, tmp_path / "report.html")
    assert {"timing on emulator", "timing on cuda:0"} & {*steps}
    assert status == NOT_INITIALIZED


@pytest.fixture(scope="module")
def hungry(tmp_path_factory):
    """Its output takes 4 MiB for each input."""
    path = tmp_path_factory.mktemp("hungry") / "model.tvmp"
    graph = "g (float[n,1] x) => (y) <int64[2] size = {1, 1048576}> { y = Expand(x, size) }"
    pipeline.compile(parse_model(graph), target=CUDA, verify=False).save(path)
    return path


def exhaust(model):
    with pytest.raises(pipeline.DeviceMemoryError):
        model(np.ones((2**17, 1), "f"))
    assert (model(np.ones((2, 1), "f")) == 1).all()


def last_error_after_running_out(_progress, path):
    """With this much memory, TVM's pool also fails once, empties itself, and then succeeds."""
    model, errors = pipeline.load(path), []
    for rows in (3, 1, 4):
        model(np.ones((rows, 1), "f"))
        errors.append(driver().cudaGetLastError())
    exhaust(model)
    return [*errors, driver().cudaGetLastError()]


def test_running_out_of_memory_leaves_no_error_for_another_library(hungry):
    found = in_new_process("stand-in", last_error_after_running_out, hungry, memory_bytes=24 << 20)
    assert found == [0, 0, 0, 0]


def pytorch_after_running_out(_progress, path):
    import torch

    x = torch.ones(4, device="cuda")
    exhaust(pipeline.load(path))
    return (x + 1).sum().item()


@needs_gpu
def test_pytorch_launches_after_the_model_has_run_out_of_memory(hungry):
    if not pytest.importorskip("torch").version.cuda:
        pytest.skip("needs a CUDA build of PyTorch")
    assert in_new_process("gpu", pytorch_after_running_out, hungry, with_torch=True) == 8


def calls_with_pytorch_s_tensors(_progress, path):
    import torch

    model, graph = pipeline.load(path), small_upscaler(batch="batch")
    feeds = [random_inputs(model.inputs, seed=seed) for seed in range(8)]
    results = []
    for index, inputs in enumerate(feeds):
        with torch.cuda.stream(torch.cuda.Stream() if index % 3 else None):
            x = torch.from_numpy(inputs["x"]).cuda()
            out = {"y": torch.empty(3, 1, 24, 20, device="cuda")} if index % 2 else None
            results.append(model(x, out=out))
    torch.cuda.synchronize()
    for inputs, y in zip(feeds, results, strict=True):
        assert_close({"y": y.cpu().numpy()}, run_onnxruntime(graph, inputs))
    return model._torch_calls.run([x], None) is not None


@needs_gpu
def test_pytorch_s_own_tensors_take_the_short_way(cuda_artifact):
    if not pytest.importorskip("torch").version.cuda:
        pytest.skip("needs a CUDA build of PyTorch")
    assert in_new_process("gpu", calls_with_pytorch_s_tensors, cuda_artifact, with_torch=True)


def import_tvm_afterwards(_progress, path):
    model = pipeline.load(path)
    run_and_compare(model)
    import tvm

    run_and_compare(model, 3)
    return tvm.__name__ in sys.modules


def test_tvm_s_own_cuda_runtime_can_still_be_loaded(cuda_artifact):
    assert in_new_process("stand-in", import_tvm_afterwards, cuda_artifact)


def waits_for_an_upload(_progress, path):
    executor = pipeline.load(path)._bound()
    use_gpu(0)
    take_calls()
    executor.uploaded(np.ones(3, "f"))
    return take_calls().waits


def test_an_upload_ends_before_its_array_may_be_freed(cuda_artifact):
    """The stand-in reads pageable memory at once, but a real driver need not."""
    assert in_new_process("stand-in", waits_for_an_upload, cuda_artifact) == 1
