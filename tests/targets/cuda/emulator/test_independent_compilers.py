"""Our kernels and the emulator could share a misreading of PTX. Triton and CUTLASS could not."""

import ctypes
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline import EmulatorError
from targets.cuda import nvrtc
from tests.targets.cuda.emulator.launching import launch

# The last tile of rows is partial, so some copies fill with zeros.
HEIGHT, WIDTH, DEPTH = 100, 128, 160


def folder_of(package):
    if (found := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs {package}, from the test-frameworks extra")
    return Path(found.origin).parent


def factor(shape, dtype):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.fixture(scope="module")
def triton_products(tmp_path_factory):
    folder_of("triton")
    script = Path(__file__).with_name("triton_products.py")
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    return json.loads(subprocess.check_output([sys.executable, script], env=environment))


def run_product(ptx, shared, kind, checked):
    """The product, numpy's, and the counts."""
    dtype = "e" if kind == "f16" else "f"
    a, b = factor((HEIGHT, DEPTH), dtype), factor((DEPTH, WIDTH), dtype)
    sizes = np.array([HEIGHT, WIDTH // 64, DEPTH // 32], np.int32)
    arrays = [a, b, np.zeros((HEIGHT, WIDTH), "f"), sizes]
    arrays += [sizes] * (len(set(re.findall(r"k_param_\d", ptx))) - len(arrays))  # Unused scratch.
    results, counts = launch(ptx.encode(), arrays, (2, 2), 128, shared, checked)
    if kind == "tf32":
        a, b = ((x.view(np.uint32) >> 13 << 13).view("f") for x in (a, b))
    return results[2], a.astype("d") @ b.astype("d"), counts


@pytest.mark.parametrize(
    ("kind", "instructions"),
    [
        ("f16", ["m16n8k16.row.col.f32.f16", "x4.shared", "x4.trans.shared", "cp.async.cg"]),
        ("tf32", ["m16n8k8.row.col.f32.tf32", "x4.shared", "cp.async.cg"]),
    ],
)
def test_triton_s_product(triton_products, kind, instructions):
    ptx, shared = triton_products[kind]
    assert [name for name in instructions if name not in ptx] == []
    result, expected, counts = run_product(ptx, shared, kind, checked=True)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    assert counts.tensor_core_flops == 2 * 128 * WIDTH * DEPTH
    assert counts.main_loop.sector_use == 1
    if kind == "f16":  # Triton swizzles for ldmatrix, by its own model of the banks.
        assert counts.main_loop.shared_wavefronts > counts.main_loop.bank_conflicts == 0


MUTATIONS = {
    "no waits": (r"cp\.async\.wait_group\s+\d+;", ""),
    "waits that leave one more group": (r"(?<=wait_group)\s+([1-9])", lambda n: f" {int(n[1]) + 1}"),
    "no barriers": (r"bar(rier)?\.sync\s+0;", ""),
}  # fmt: skip


@pytest.mark.parametrize("kind", ["f16", "tf32"])
@pytest.mark.parametrize("name", MUTATIONS)
def test_triton_s_product_fails_without_its_synchronisation(triton_products, name, kind):
    ptx, shared = triton_products[kind]
    broken = re.sub(*MUTATIONS[name], ptx)
    with pytest.raises(EmulatorError, match="race"):
        run_product(broken, shared, kind, checked=True)
    assert np.isnan(run_product(broken, shared, kind, checked=False)[0]).any()


# Every index comes from CuTe's own tables of which lane holds which element.
CUTE_PRODUCT = """
#include <cute/atom/mma_traits_sm75.hpp>
using namespace cute;
using Atom = SM75_16x8x8_F32F16F16F32_TN;
using Traits = MMA_Traits<Atom>;
extern "C" __global__ void k(half_t* a, half_t* b, float* c) {
  int lane = threadIdx.x;
  union { half_t halves[6]; uint32_t words[3]; } x;
  float d[4];
  for (int i = 0; i < 4; i++) x.halves[i] = a[Traits::ALayout{}(lane, i)];
  for (int i = 0; i < 2; i++) x.halves[4 + i] = b[Traits::BLayout{}(lane, i)];
  for (int i = 0; i < 4; i++) d[i] = c[Traits::CLayout{}(lane, i)];
  Atom::fma(d[0], d[1], d[2], d[3], x.words[0], x.words[1], x.words[2], d[0], d[1], d[2], d[3]);
  for (int i = 0; i < 4; i++) c[Traits::CLayout{}(lane, i)] = d[i];
}
"""


def cute_ptx(source):
    cuda = nvrtc.cuda_file("include/cuda_fp16.h").parent
    folders = [folder_of("cutlass_library") / "source" / "include", cuda, cuda / "cccl"]
    options = [b"-arch=compute_75", b"-default-device", *(b"-I" + bytes(f) for f in folders)]
    library, program, size = nvrtc._nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
    failed = library.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )
    part = "ProgramLog" if failed else "PTX"
    getattr(library, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(library, f"nvrtcGet{part}")(program, text)
    assert not failed, text.value.decode()
    return text.value


def test_cutlass_s_product_for_turing():
    ptx = cute_ptx(CUTE_PRODUCT)
    assert b"m16n8k8.row.col.f32.f16" in ptx
    # CuTe's matrices are column-major, and its B is N by K.
    a, b, c = factor((8, 16), "e"), factor((8, 8), "e"), factor((8, 16), "f")
    (*_, d), _ = launch(ptx, [a, b, c])
    np.testing.assert_allclose(d.T, a.T.astype("d") @ b.astype("d") + c.T, atol=1e-5)
