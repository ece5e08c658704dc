// Hopper's `wgmma`: four warps multiply 64 rows together, and go on while the product runs.
//
// Each warp gets 16 rows of sums, which lie as `mma` has them. The permutations of `Tile` are the
// hardware's swizzles, provided that a tile starts at a multiple of 1024 bytes.

namespace tvmp {

// d = a b + (keep ? d : 0) over 32 bytes of depth, for `Across` fragments. `a` is a warp's fragment
// or a descriptor. tensor_cores.py writes these out, since each width has its own operands.
template <int Across>
struct Warpgroup;

template <class Layout>
__device__ __forceinline__ unsigned long long descriptor(const unsigned char* tile, int top,
                                                         int chunk) {
  constexpr unsigned long long kSwizzle = Layout::kPanel == 8 ? 1 : Layout::kPanel == 4 ? 2 : 3;
  constexpr unsigned long long kEightRows = 8 * Layout::kPitch / 16;
  const unsigned start = (shared_address(tile) + top * Layout::kPitch & 0x3ffff) / 16;
  return kSwizzle << 62 | kEightRows << 32 | start + (1 << 16) + Layout::offset(0, chunk) / 16;
}

// Between a thread's writes to a tile and the barrier before its product.
__device__ __forceinline__ void release_tiles() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void release_registers() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int LeftInFlight>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LeftInFlight) : "memory");
}

// Keeps the compiler from moving any use of the sums to before the wait.
template <int Count>
__device__ __forceinline__ void finish_products(float* sums) {
  wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int Count>
__device__ __forceinline__ void finish_products(int* sums) {
  wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

// sums += a b
template <Precision P, int Across, class Sum, class A>
__device__ __forceinline__ void start_product(Sum* sums, A a, unsigned long long b) {
  if constexpr (P == fp16) {
    Warpgroup<Across>::f16(sums, a, b, true);
  } else if constexpr (P == bf16) {
    Warpgroup<Across>::bf16(sums, a, b, true);
  } else if constexpr (P == int8) {
    Warpgroup<Across>::s8(sums, a, b, true);
  } else if constexpr (P == uint8) {
    Warpgroup<Across>::u8(sums, a, b, true);
  } else {
    Warpgroup<Across>::tf32(sums, a, b, true);
  }
}

// Starts sums += left[top...] times the transpose of right[first...], for tiles of 8 or 16 bits.
template <Precision P, int Across, class Left, class Right, class Sum>
__device__ __forceinline__ void start_from_tiles(Sum* sums, const unsigned char* left, int top,
                                                 const unsigned char* right, int first) {
  release_registers();
#pragma unroll
  for (int chunk = 0; chunk < Right::kChunks; chunk += 2) {
    start_product<P, Across>(sums, descriptor<Left>(left, top / 64 * 64, chunk),
                             descriptor<Right>(right, first, chunk));
  }
  commit_products();
}

// The same for a left matrix that must pass through registers, to be gathered, rounded or split.
// A compensated product replaces the sums, and finds the right tile's corrections in `fine_right`.
template <Precision P, int Across, class Left, class Right, class Sum>
__device__ __forceinline__ void start_from_registers(Sum* sums, const unsigned char* left, int top,
                                                     int skipped, const unsigned char* right,
                                                     const unsigned char* fine_right, int first) {
  const unsigned lane = lane_index();
  unsigned a[2 * Right::kChunks];
#pragma unroll
  for (int chunk = 0; chunk < Right::kChunks; chunk += 2) {
    const unsigned within = Left::in_matrix(top, lane % 16, skipped + chunk + lane / 16);
    load_four_matrices(a + 2 * chunk, shared_address(left) + within);
  }
#pragma unroll
  for (int chunk = 0; chunk < Right::kChunks; chunk += 2) {
    unsigned *own = a + 2 * chunk, fine[4];
    const auto b = descriptor<Right>(right, first, chunk);
    if constexpr (P == tf32) round_to_tf32<4>(own);
    if constexpr (P == compensated) corrections<4, true>(fine, own);
    release_registers();
    if constexpr (P == compensated) {
      Warpgroup<Across>::bf16(sums, fine, descriptor<Right>(fine_right, first, chunk), chunk > 0);
      release_registers();  // Only products of one shape may follow each other without it.
    }
    start_product<P, Across>(sums, own, b);
  }
  commit_products();
}

}  // namespace tvmp
