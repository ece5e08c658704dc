// Several blocks share a tile's depth. The last to finish adds up the parts, always in the same
// order, so that the result does not depend on which one that is.

namespace tvmp {

// True in the last of `count` blocks, which may then read what the others stored before they came.
__device__ __forceinline__ bool arrives_last(float* counter, unsigned count) {
  __threadfence();
  __syncthreads();
  const unsigned last = count - 1;
  const bool is_last =
      threadIdx.x == 0 && atomicInc(reinterpret_cast<unsigned*>(counter), last) == last;
  if (!__syncthreads_or(is_last)) return false;
  __threadfence();
  return true;
}

// True in that last block, whose `sums` are then the whole. The counter starts and ends at zero.
template <int Count, int Threads, class Sum>
__device__ __forceinline__ bool join_splits(Sum* sums, float* workspace, float* counter, int split,
                                            int splits) {
  // A run with so many tiles that it splits none may also have more than the workspace holds.
  if (splits == 1) return true;
  float4* parts = reinterpret_cast<float4*>(workspace) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    __stcg(parts + (split * Count + i) / 4 * Threads,
           make_float4(same_bits<float>(sums[i]), same_bits<float>(sums[i + 1]),
                       same_bits<float>(sums[i + 2]), same_bits<float>(sums[i + 3])));
  }
  if (!arrives_last(counter, splits)) return false;
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] = 0;
#pragma unroll(Count <= 16 ? 4 : 1)
  for (int part = 0; part < splits; ++part) {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const float4 more = __ldcg(parts + (part * Count + i) / 4 * Threads);
      sums[i] += same_bits<Sum>(more.x), sums[i + 1] += same_bits<Sum>(more.y);
      sums[i + 2] += same_bits<Sum>(more.z), sums[i + 3] += same_bits<Sum>(more.w);
    }
  }
  return true;
}

}  // namespace tvmp
