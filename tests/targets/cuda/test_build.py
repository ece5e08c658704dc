import ctypes
import zipfile

import pytest

import pipeline
from pipeline.target_names import resolve_target
from targets.cuda.compiler.nvrtc import compile_fatbin
from targets.cuda.compiler.toolkit import minimum_driver
from tests.support.cuda.choosing import compile_for
from tests.support.cuda.emulated import NOT_INITIALIZED, in_new_process, on_emulator
from tests.support.cuda.fatbins import CUBIN, PTX, fatbin_entries
from tests.support.cuda.taking_turns import CROWDED_REGISTERS, Crowded
from tests.support.models import parse_model

UNSUPPORTED_PTX = 222


def test_the_library_holds_cubins_and_ptx_but_no_source(cuda_artifact):
    library = zipfile.ZipFile(cuda_artifact).read("library.so")
    assert sorted(fatbin_entries(library)) == [(PTX, 80), (CUBIN, 80), (CUBIN, 86)]
    assert b"__global__" not in library


def test_spills_are_reported():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) hungry(float* p) {
        float v[80];
        for (int i = 0; i < 80; i++) v[i] = p[i * 1024 + threadIdx.x];
        __syncthreads();
        for (int i = 0; i < 80; i++) p[i * 1024 + (threadIdx.x ^ 1)] = v[i]; }"""
    resources = compile_fatbin(source, (80,)).resources["hungry"]
    assert resources.registers == 32
    assert resources.spill_bytes > 0


def test_a_kernel_that_spills_gives_up_its_room_for_other_blocks(tmp_path):
    model = parse_model("g (float[256,256] x) => (y) { y = MatMul(x, w) }", w=(256, 256))
    crowded = Crowded(**vars(resolve_target("cuda:t4")))
    compiled = compile_for(crowded, model, "cuda:t4", "fp32", emit=tmp_path)
    assert ".minnctapersm 1\n" in (tmp_path / "6-kernels.ptx").read_text()
    assert all(kernel.spill_bytes == 0 for kernel in compiled.kernels)
    assert max(kernel.registers for kernel in compiled.kernels) > CROWDED_REGISTERS


@pytest.mark.parametrize("architecture", [80, 88], ids=["CUDA 12's assembler", "NVRTC's own"])
def test_no_assembler_fuses_a_product_that_the_emulator_rounds(architecture):
    def built(product):
        source = f'extern "C" __global__ void k(float* p) {{ *p = {product} - p[3]; }}'
        return compile_fatbin(source, (architecture,))

    plain, rounded = built("p[1] * p[2]"), built("__fmul_rn(p[1], p[2])")
    assert "fma" not in plain.ptx
    assert plain.image == rounded.image


STORE = 'extern "C" __global__ void k(float* p) { *p = 1; }'


def load_on_the_stand_in(_progress, image):
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    cuda.cuCtxSetCurrent(context)
    return cuda.cuModuleLoadData(ctypes.byref(ctypes.c_void_p()), image)


def test_only_cuda_12_s_assembler_makes_code_for_driver_525(monkeypatch):
    """There is no cubin for this GPU, so the driver must also be able to compile the PTX."""
    older = compile_fatbin(STORE, (80,))
    monkeypatch.setattr("targets.cuda.compiler.nvrtc.cuda_12_assembler", lambda _: None)
    newer = compile_fatbin(STORE, (80, 90))
    assert newer.resources["k"].registers > 0
    statuses = [
        on_emulator(load_on_the_stand_in, each.image, architecture=90, driver_version=12000)
        for each in (older, newer)
    ]
    assert statuses == [0, UNSUPPORTED_PTX]
    assert [minimum_driver(each.assembler, (80,)) for each in (older, newer)] == [525, 580]


def compile_twice(_progress):
    cuda = ctypes.CDLL("libcuda.so.1")
    first, second = (compile_fatbin(STORE, (88,)).resources for _ in range(2))
    assert first == second and first["k"].registers > 0
    return cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


def test_nvrtc_leaves_the_driver_and_its_cache_alone():
    assert in_new_process("stand-in", compile_twice) == NOT_INITIALIZED


def test_a_compiler_error_is_ours_and_is_quoted():
    with pytest.raises(pipeline.InternalError, match=r"(?s)_80.*undefined_name"):
        compile_fatbin("__global__ void k() { undefined_name(); }", (80,))


def test_a_halo_too_wide_for_shared_memory_needs_no_patch():
    model = parse_model(
        "g (float[1,1,420,420] x) => (float[1,2,20,20] y) { y = Conv <dilations = [200,200]> (x, w) }",
        w=(2, 1, 3, 3),
    )
    compiled = pipeline.compile(model, target="cuda:sm_75")
    assert [kernel.name for kernel in compiled.kernels] == ["implicit_conv_0"]
    assert compiled.verification.passed
