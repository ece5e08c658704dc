// Tiles in shared memory, and the copies that fill them.

namespace tvmp {

// `Rows` rows of `Chunks` chunks of 16 bytes, cut into panels that are up to 8 chunks wide.
// Within a panel each row's chunks are permuted, so that the same chunk of any 8 neighbouring rows
// covers all 32 banks.
template <int Rows, int Chunks>
struct Tile {
  static constexpr int kChunks = Chunks;
  static constexpr int kPanel = Chunks % 8 == 0 ? 8 : Chunks % 4 == 0 ? 4 : 2;
  // The permutation repeats every 8 rows, so a multiple of 8 rows is just this many bytes each.
  static constexpr int kPitch = 16 * kPanel;

  __device__ __forceinline__ static unsigned offset(unsigned row, unsigned chunk) {
    const unsigned permuted = chunk % kPanel ^ row / (8 / kPanel) % kPanel;
    return (chunk / kPanel * Rows + row) * kPitch + permuted * 16;
  }

  // `top` is a multiple of 8.
  __device__ __forceinline__ static unsigned in_matrix(unsigned top, unsigned row, unsigned chunk) {
    return top * kPitch + offset(row, chunk);
  }
};

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Registers to a chunk, in the type that the tile is multiplied in.
template <Precision P, class Layout, class T>
__device__ __forceinline__ void publish(unsigned char* tile, int row, int chunk, const T* held) {
  auto* place = reinterpret_cast<Element<P>*>(tile + Layout::offset(row, chunk));
  store<16 / sizeof(Element<P>)>(place, held);
}

#if __CUDA_ARCH__ >= 800
// Global memory to a chunk, past the registers. Bytes of `Fill` where it is not `present`.
template <class Layout, int Fill = 0>
__device__ __forceinline__ void start_copy(unsigned char* tile, int row, int chunk,
                                           const void* source, bool present) {
  if (Fill != 0 && !present) {  // The copy can fill only with zeros.
    *reinterpret_cast<uint4*>(tile + Layout::offset(row, chunk)) = repeated<uint4>(Fill);
    return;
  }
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(tile) + Layout::offset(row, chunk)),
                 "l"(__cvta_generic_to_global(source)), "r"(present ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int LeftInFlight>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LeftInFlight) : "memory");
}
#endif

}  // namespace tvmp
