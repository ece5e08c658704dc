"""Our kernels and the emulator could share a misreading of PTX. Triton and CUTLASS could not."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from pipeline import EmulatorError
from tests.support.cuda.launching import TensorMap, launch, ptx_of

# The last tile of rows is partial, so some copies fill with zeros.
HEIGHT, WIDTH, DEPTH = 100, 128, 160


def folder_of(package):
    if (found := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs {package}, from the test-frameworks extra")
    return Path(found.origin).parent


def factor(shape, dtype):
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.fixture(scope="module")
def triton_products(tmp_path_factory):
    folder_of("triton")
    script = Path(__file__).parents[3] / "support/cuda/triton_products.py"
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    return json.loads(subprocess.check_output([sys.executable, script], env=environment))


def run_product(product, checked, mutation=None):
    """The product, numpy's, and the counts."""
    ptx = re.sub(*mutation, product["ptx"]) if mutation else product["ptx"]
    dtype = {"fp16": "e", "bf16": ml_dtypes.bfloat16, "fp32": "f", "i8": "b"}[product["kind"]]
    a, b = factor((HEIGHT, DEPTH), dtype), factor((DEPTH, WIDTH), dtype)
    sizes = np.array([HEIGHT, WIDTH // 64, DEPTH // 32], np.int32)
    arrays = [a, b, np.zeros((HEIGHT, WIDTH), "i" if dtype == "b" else "f"), sizes]
    arrays += [sizes] * (len(set(re.findall(r"k_param_\d", ptx))) - len(arrays))  # Unused scratch.
    grid, threads = (128 // product["rows"], 2), 2 * product["rows"]
    results, counts = launch(ptx.encode(), arrays, grid, threads, product["shared"], checked)
    if product["kind"] == "fp32":
        a, b = ((x.view(np.uint32) >> 13 << 13).view("f") for x in (a, b))
    left = np.abs(a.astype("d")) if product["absolute"] else a.astype("d")
    return results[2], left @ b.astype("d"), counts


@pytest.mark.parametrize(
    ("kind", "instructions"),
    [
        ("f16", ["m16n8k16.row.col.f32.f16", "x4.shared", "x4.trans.shared", "cp.async.cg"]),
        ("bf16", ["m16n8k16.row.col.f32.bf16"]),
        ("tf32", ["m16n8k8.row.col.f32.tf32", "x4.shared", "cp.async.cg"]),
    ],
)
def test_triton_s_product(triton_products, kind, instructions):
    assert [name for name in instructions if name not in triton_products[kind]["ptx"]] == []
    result, expected, counts = run_product(triton_products[kind], checked=True)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    assert (counts.tensor_core_flops, counts.wgmma_flops) == (2 * 128 * WIDTH * DEPTH, 0)
    assert counts.main_loop.sector_use == 1
    if kind == "f16":  # Triton swizzles for ldmatrix, by its own model of the banks.
        assert counts.main_loop.shared_wavefronts > counts.main_loop.bank_conflicts == 0


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("s8", "mma.sync.aligned.m16n8k32"), ("hopper s8", "m64n64k32.s32.s8")],
)
def test_triton_s_product_of_integers(triton_products, name, instruction):
    assert instruction in triton_products[name]["ptx"]
    result, expected, counts = run_product(triton_products[name], checked=True)
    np.testing.assert_array_equal(result, expected)
    assert counts.integer_tensor_core_flops == counts.tensor_core_flops == 2 * 128 * WIDTH * DEPTH


MUTATIONS = {
    "no waits": (r"cp\.async\.wait_group\s+\d+;", ""),
    "waits that leave one more group": (r"(?<=wait_group)\s+([1-9])", lambda n: f" {int(n[1]) + 1}"),
    "no barriers": (r"bar(rier)?\.sync\s+0;", ""),
}  # fmt: skip


@pytest.mark.parametrize("kind", ["f16", "tf32"])
@pytest.mark.parametrize("name", MUTATIONS)
def test_triton_s_product_fails_without_its_synchronisation(triton_products, name, kind):
    with pytest.raises(EmulatorError, match="race"):
        run_product(triton_products[kind], True, MUTATIONS[name])
    assert np.isnan(run_product(triton_products[kind], False, MUTATIONS[name])[0]).any()


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("hopper f16", r"m64n64k16.f32.f16.f16 {.*}, %rd"),
        ("hopper tf32", r"m64n64k8.f32.tf32.tf32 {.*}, %rd"),
        ("hopper bf16 from registers", r"m64n64k16.f32.bf16.bf16 {.*}, {"),
    ],
)
def test_triton_s_product_for_hopper(triton_products, name, instruction):
    assert re.search(instruction, triton_products[name]["ptx"])
    for checked in (False, True):
        result, expected, counts = run_product(triton_products[name], checked)
        np.testing.assert_allclose(result, expected, atol=1e-4)
        assert counts.wgmma_flops == counts.tensor_core_flops == 2 * 128 * WIDTH * DEPTH
        assert counts.main_loop.shared_wavefronts > 0


WAIT = r"wgmma\.wait_group\.sync\.aligned "
HOPPER_MUTATIONS = {
    "no wait in the loop": (WAIT + "1;", "", "no wgmma.wait_group .* write of address"),
    "a lax wait in the loop": (f"({WAIT})1;", r"\g<1>2;", "no wgmma.wait_group .* write of address"),
    "no last wait": (WAIT + "0;", "", "no wgmma.wait_group .* read of its sums"),
    "a lax last wait": (f"({WAIT})0;", r"\g<1>1;", "no wgmma.wait_group .* read of its sums"),
    "no commit": (r"wgmma\.commit_group.*;", "", "no wgmma.wait_group"),
    "no barrier after the wait": (rf"(?s)({WAIT}1;.*?)bar\.sync\s+0;", r"\1", "race.* wgmma"),
    "no proxy fence": (r"fence\.proxy\.async.*;", "", "no fence.proxy.async"),
    "no register fence": (r"wgmma\.fence.*;", "", "no wgmma.fence"),
    "no waits for copies": (*MUTATIONS["no waits"], "no wait between a cp.async and this wgmma"),
    "another target": ("sm_90a", "sm_90", "needs PTX for sm_90a"),
}  # fmt: skip


@pytest.mark.parametrize("name", HOPPER_MUTATIONS)
def test_triton_s_product_for_hopper_fails_without_its_synchronisation(triton_products, name):
    *mutation, complaint = HOPPER_MUTATIONS[name]
    with pytest.raises(EmulatorError, match=complaint):
        run_product(triton_products["hopper f16"], True, mutation)


def run_tma_product(product, checked, mutation=None):
    """Its boxes overhang the matrices' last rows and their depth."""
    ptx = re.sub(*mutation, product["ptx"]) if mutation else product["ptx"]
    a, b = factor((HEIGHT, 2 * DEPTH + 32), "e"), factor((2 * DEPTH + 32, WIDTH), "e")
    sizes = np.array([HEIGHT, WIDTH // 64, len(b) // 32], np.int32)
    left, right = (TensorMap(x, *each) for x, each in zip((a, b), product["maps"], strict=True))
    # Each descriptor is followed by its shape and strides, which this kernel does not read.
    unread = [sizes] * 4
    arrays = [left, *unread, right, *unread, np.zeros((HEIGHT, WIDTH), "f"), sizes, sizes, sizes]
    results, counts = launch(
        ptx.encode(), arrays, (1, 2), 256, product["shared"], checked, "by_descriptors"
    )
    return results[10], a.astype("d") @ b.astype("d"), counts


@pytest.mark.parametrize(("depth", "swizzle"), [(16, 1), (32, 2), (64, 3)])
def test_triton_s_product_with_tma(triton_products, depth, swizzle):
    product = triton_products[f"tma {depth}"]
    assert ("cp.async.bulk.tensor" in product["ptx"], product["maps"][0][1]) == (True, swizzle)
    for checked in (False, True):
        result, expected, counts = run_tma_product(product, checked)
        np.testing.assert_allclose(result, expected, atol=2e-4)
        assert counts.main_loop.sector_use == 1


TRY_WAIT = r"mbarrier\.try_wait[^;]*;\s*@!complete bra[^;]*;"
EXPECT = r"(expect_tx[^;]*, )(\d+);"
TMA_MUTATIONS = {
    "no wait": (TRY_WAIT, "", "no mbarrier wait between a bulk copy and this wgmma"),
    "a wait for one phase only": (r"(try_wait[^;]*, )%r\d+;", r"\g<1>0;", "no mbarrier wait"),
    "too few bytes expected": (EXPECT, r"\g<1>16384;", "bring 24576 bytes"),
    "too many bytes expected": (EXPECT, r"\g<1>32768;", "deadlock: an mbarrier"),
    "no initialization": (r"@%p\d+ mbarrier\.init[^;]*;", "", "without mbarrier.init"),
    "no barriers": (*MUTATIONS["no barriers"], "race"),
    "no wait for the products": (WAIT + "1;", "", "no wgmma.wait_group .* write of address"),
}


@pytest.mark.parametrize("name", TMA_MUTATIONS)
def test_triton_s_product_with_tma_fails_without_its_synchronisation(triton_products, name):
    *mutation, complaint = TMA_MUTATIONS[name]
    with pytest.raises(EmulatorError, match=complaint):
        run_tma_product(triton_products["tma 64"], True, mutation)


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


def cute_ptx(source, architecture):
    return ptx_of(source, architecture, [folder_of("cutlass_library") / "source" / "include"])


def test_cutlass_s_product_for_turing():
    ptx = cute_ptx(CUTE_PRODUCT, "75")
    assert b"m16n8k8.row.col.f32.f16" in ptx
    # CuTe's matrices are column-major, and its B is N by K.
    a, b, c = factor((8, 16), "e"), factor((8, 8), "e"), factor((8, 16), "f")
    (*_, d), _ = launch(ptx, [a, b, c])
    np.testing.assert_allclose(d.T, a.T.astype("d") @ b.astype("d") + c.T, atol=1e-5)


# Each block takes another of CuTe's atoms, and the same bytes. The last one packs and multiplies.
CUTE_INTEGERS = """
#include <cute/atom/mma_atom.hpp>
#include <cutlass/numeric_conversion.h>
using namespace cute;
template <class Atom>
__device__ void multiply(unsigned char* a, unsigned char* b, int* c) {
  using Traits = MMA_Traits<Atom>;
  auto left = make_tensor<typename Traits::ValTypeA>(size<1>(typename Traits::ALayout{}));
  auto right = make_tensor<typename Traits::ValTypeB>(size<1>(typename Traits::BLayout{}));
  auto sums = make_tensor<int>(size<1>(typename Traits::CLayout{}));
  for (int i = 0; i < size(left); i++) left(i) = a[typename Traits::ALayout{}(threadIdx.x, i)];
  for (int i = 0; i < size(right); i++) right(i) = b[typename Traits::BLayout{}(threadIdx.x, i)];
  for (int i = 0; i < size(sums); i++) sums(i) = c[typename Traits::CLayout{}(threadIdx.x, i)];
  MMA_Atom<Atom>{}.call(sums, left, right, sums);
  for (int i = 0; i < size(sums); i++) c[typename Traits::CLayout{}(threadIdx.x, i)] = sums(i);
}
template <class T>
__device__ void narrow(int* from, void* to) {
  static_cast<cutlass::Array<T, 4>*>(to)[threadIdx.x] = cutlass::NumericArrayConverter<T, int, 4>()(
      reinterpret_cast<cutlass::Array<int, 4>*>(from)[threadIdx.x]);
}
extern "C" __global__ void k(unsigned char* a, unsigned char* b, int* c, int* wide, int* out) {
  PRODUCTS
  if (blockIdx.x) return;
  narrow<int8_t>(wide, out), narrow<uint8_t>(wide, out + 32);
  uint32_t x = reinterpret_cast<uint32_t*>(a)[threadIdx.x], y = reinterpret_cast<uint32_t*>(b)[threadIdx.x];
  SM61_DP4A::fma(out[64 + threadIdx.x], x, y, wide[threadIdx.x]);
}
"""
# An atom, its rows and depth, and the types of its factors.
INTEGER_ATOMS = (
    ("SM75_8x8x16_S32S8S8S32_TN", 8, 16, "bb"),
    ("SM80_8x8x16_S32U8S8S32_TN", 8, 16, "Bb"),
    ("SM80_16x8x16_S32S8U8S32_TN", 16, 16, "bB"),
    ("SM80_16x8x32_S32S8S8S32_TN", 16, 32, "bb"),
    ("SM80_16x8x32_S32U8S8S32_TN", 16, 32, "Bb"),
    ("SM80_16x8x32_S32U8U8S32_TN_SATURATE", 16, 32, "BB"),
)


def test_cutlass_s_integer_instructions():
    products = "".join(
        f"if (blockIdx.x == {i}) multiply<{atom}>(a, b, c + {i} * 128);"
        for i, (atom, *_) in enumerate(INTEGER_ATOMS)
    )
    ptx = cute_ptx(CUTE_INTEGERS.replace("PRODUCTS", products), "80")
    assert all(name in ptx for name in (b"cvt.pack.sat.s8", b"cvt.pack.sat.u8", b"dp4a"))
    a, b, c = factor(512, "B"), factor(256, "B"), factor((len(INTEGER_ATOMS), 128), "i")
    c[:, ::3] = 2**31 - 1  # These sums wrap around, or saturate.
    wide = factor(128, "h").astype("i") // 64
    arrays = [a, b, c, wide, np.zeros((3, 32), "i")]
    (_, _, sums, _, out), _ = launch(ptx, arrays, len(INTEGER_ATOMS))
    for (atom, rows, depth, kinds), before, after in zip(INTEGER_ATOMS, c, sums, strict=True):
        left = a.view(kinds[0])[: depth * rows].reshape(depth, rows).astype(int)
        right = b.view(kinds[1])[: depth * 8].reshape(depth, 8).astype(int)
        exact = (right.T @ left).ravel() + before[: 8 * rows]
        expected = np.minimum(exact, 2**31 - 1) if "SATURATE" in atom else exact
        np.testing.assert_array_equal(after[: 8 * rows], expected.astype("i"), atom)
    np.testing.assert_array_equal(out[0].view("b"), wide.clip(-128, 127))
    np.testing.assert_array_equal(out[1].view("B"), wide.clip(0, 255))
    dots = (a[:128].view("b").astype(int) * b[:128].view("b")).reshape(32, 4).sum(1)
    np.testing.assert_array_equal(out[2], dots + wide[:32])


# CuTe lays out both tiles, makes their descriptors, and says which thread holds which sum.
CUTE_WARPGROUP_PRODUCT = """
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
using namespace cute;
using namespace SM90::GMMA;
template <Major kMajor, class Atom>
__device__ void multiply_tiles(half_t* a, half_t* b, float* c) {
  using Mma = MMA_64x128x16_F32F16F16_SS<kMajor, kMajor>;
  extern __shared__ __align__(1024) half_t tiles[];
  auto left = make_tensor(make_smem_ptr(tiles), tile_to_shape(Atom{}, Shape<_64, _64>{}));
  auto right = make_tensor(make_smem_ptr(tiles + 4096), tile_to_shape(Atom{}, Shape<_128, _64>{}));
  _Pragma("unroll 1") for (int i = threadIdx.x; i < 8192; i += 128) {
    right(i / 64, i % 64) = b[i];
    if (i < 4096) left(i / 64, i % 64) = a[i];
  }
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  float d[64] = {};
  warpgroup_arrive();
  _Pragma("unroll 1") for (int k = 0; k < 4; k++) {
    Mma::fma(make_gmma_desc<kMajor>(local_tile(left, Shape<_64, _16>{}, make_coord(0, k))),
             make_gmma_desc<kMajor>(local_tile(right, Shape<_128, _16>{}, make_coord(0, k))), SUMS);
  }
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  _Pragma("unroll") for (int i = 0; i < 64; i++) {
    warpgroup_fence_operand(d[i]);
    c[CLayout_64x128{}(threadIdx.x, i)] = d[i];
  }
}
""".replace("SUMS", ", ".join(f"d[{i}]" for i in range(64)))


def test_cutlass_s_layouts_for_hopper():
    """Those that the products of Triton above do not use."""
    layouts = [("K", "INTER"), ("K", "SW32"), ("MN", "INTER"), ("MN", "SW32")]
    cases = "".join(
        f"if (blockIdx.x == {i}) multiply_tiles<Major::{major}, Layout_{major}_{swizzle}_Atom<half_t>>"
        f"(a, b, c + {i} * 8192);"
        for i, (major, swizzle) in enumerate(layouts)
    )
    kernel = f'extern "C" __global__ void k(half_t* a, half_t* b, float* c) {{ {cases} }}'
    a, b = factor((64, 64), "e"), factor((128, 64), "e")
    arrays = [a, b, np.zeros((len(layouts), 128, 64), "f")]
    ptx = cute_ptx(CUTE_WARPGROUP_PRODUCT + kernel, "90a")
    (*_, results), _ = launch(ptx, arrays, len(layouts), 128, shared=24576)
    for layout, result in zip(layouts, results, strict=True):
        np.testing.assert_allclose(
            result.T, a.astype("d") @ b.astype("d").T, atol=1e-4, err_msg=str(layout)
        )


# Every thread waits on the mbarrier, with no block barrier after it, and reads by CuTe's layout.
CUTE_TENSOR_COPY = """
#include <cute/tensor.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
using namespace cute;
extern "C" __global__ void k(const __grid_constant__ TmaDescriptor map, half_t* out) {
  extern __shared__ __align__(1024) half_t tile[];
  uint64_t& full = *reinterpret_cast<uint64_t*>(tile + 1024);
  if (threadIdx.x == 0) prefetch_tma_descriptor(&map), initialize_barrier(full, 1);
  __syncthreads();
  if (threadIdx.x == 32) {
    set_barrier_transaction_bytes(full, 2048);
    SM90_TMA_LOAD_2D::copy(&map, &full, uint64_t(TMA::CacheHintSm90::EVICT_NORMAL), tile, 8, -2);
  }
  if (WAITS) wait_barrier(full, 0);
  const auto layout = tile_to_shape(SM90::GMMA::Layout_K_SW128_Atom<half_t>{}, Shape<_16, _64>{});
  const auto copied = make_tensor(make_smem_ptr(tile), layout);
  _Pragma("unroll 1") for (int i = threadIdx.x; i < 1024; i += 64) out[i] = copied(i / 64, i % 64);
}
""".replace("WAITS", "blockIdx.x == 0 || threadIdx.x >= 32")


def test_cutlass_s_tensor_copy():
    """In a second block, one warp does not wait."""
    ptx, matrix = cute_ptx(CUTE_TENSOR_COPY, "90a"), factor((12, 56), "e")
    arrays = [TensorMap(matrix, (16, 64), swizzle=3), np.ones((16, 64), "e")]
    (_, copied), _ = launch(ptx, arrays, 1, 64, shared=2056)
    np.testing.assert_array_equal(copied, np.pad(matrix[:, 8:], [(2, 2), (0, 16)]))
    with pytest.raises(EmulatorError, match="race"):
        launch(ptx, arrays, 2, 64, shared=2056)
