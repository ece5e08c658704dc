// A warp's product of two tiles, in each precision.
//
// The sums always lie as `mma` has them, in fragments of 16 rows by 8 columns. With g = lane / 4
// and t = lane % 4, a lane's four are (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).

namespace tvmp {

__device__ __forceinline__ unsigned lane_index() { return threadIdx.x % 32; }

__device__ __forceinline__ void load_four_matrices(unsigned* r, unsigned address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void load_two_matrices(unsigned* r, unsigned address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(address)
               : "memory");
}

// A tensor core would cut the low bits off, which biases a long sum.
template <int Count>
__device__ __forceinline__ void round_to_tf32(unsigned* bits) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits[i]) : "f"(__uint_as_float(bits[i])));
  }
}

// One fragment of sums, over 32 bytes of depth. tensor_cores.py writes the functions that it calls.
template <Precision P>
__device__ __forceinline__ void multiply_fragments(float* d, const unsigned* a, const unsigned* b) {
  if constexpr (P == bf16) {
    mma_bf16_k16(d, a, b);
  } else if constexpr (P != fp16) {
    mma_tf32_k8(d, a, b);
  } else {
#if __CUDA_ARCH__ >= 800
    mma_fp16_k16(d, a, b);
#else
    mma_fp16_k8(d, a, b);
    mma_fp16_k8(d, a + 2, b + 1);
#endif
  }
}

template <Precision P>
__device__ __forceinline__ void multiply_fragments(int* d, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
  P == int8 ? mma_int8_k32(d, a, b) : mma_uint8_k32(d, a, b);
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {  // Turing takes 8 rows and 16 bytes at a time.
    int* half = d + 2 * (i % 2);
    P == int8 ? mma_int8_k16(half, a + i, b + i / 2) : mma_uint8_k16(half, a + i, b + i / 2);
  }
#endif
}

template <Precision P, int Down, int Across, class Left, class Right, bool RightIsRounded,
          class Sum>
__device__ __forceinline__ void multiply_on_tensor_cores(Sum* sums, unsigned left, int top,
                                                         int skipped, unsigned right) {
  const unsigned lane = lane_index();
  // Over an attention's wide head, the assembler would load and correct so far ahead that it
  // spills.
  constexpr int kUnrolled = P == compensated && Right::kChunks > 16 ? 4 : Right::kChunks / 2;
#pragma unroll kUnrolled
  for (int chunk = 0; chunk < Right::kChunks; chunk += 2) {
    unsigned a[4 * Down], b[2 * Across];
    const unsigned in_right = right + Right::offset(lane % 8, chunk + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < Down; ++i) {
      load_four_matrices(
          a + 4 * i, left + Left::in_matrix(top + 16 * i, lane % 16, skipped + chunk + lane / 16));
    }
#pragma unroll
    for (int j = 0; j + 1 < Across; j += 2) {
      load_four_matrices(b + 2 * j, in_right + 8 * (j + lane / 16) * Right::kPitch);
    }
    if constexpr (Across % 2) {
      load_two_matrices(b + 2 * (Across - 1), in_right + 8 * (Across - 1) * Right::kPitch);
    }
#if __CUDA_ARCH__ >= 800
    if constexpr (P == compensated) {
      unsigned fine_a[4 * Down], fine_b[2 * Across];
      corrections<4 * Down, true>(fine_a, a);
      corrections<2 * Across, false>(fine_b, b);
#pragma unroll
      for (int i = 0; i < Down * Across; ++i) {
        mma_bf16_k16(sums + 4 * i, fine_a + 4 * (i / Across), fine_b + 2 * (i % Across));
      }
    }
#endif
    if constexpr (P == tf32) round_to_tf32<4 * Down>(a);
    if constexpr (P == tf32 && !RightIsRounded) round_to_tf32<2 * Across>(b);
#pragma unroll
    for (int i = 0; i < Down * Across; ++i) {
      multiply_fragments<P>(sums + 4 * i, a + 4 * (i / Across), b + 2 * (i % Across));
    }
  }
}

template <int Down, int Across, class Left, class Right>
__device__ __forceinline__ void multiply_floats(float* sums, const unsigned char* left, int top,
                                                int skipped, const unsigned char* right) {
  const unsigned g = lane_index() / 4, t = lane_index() % 4;
  constexpr int kUnrolled = Down * Across < 4 ? 2 : 1;
#pragma unroll kUnrolled
  for (int chunk = 0; chunk < Right::kChunks; ++chunk) {
    float4 a[2 * Down];
#pragma unroll
    for (int i = 0; i < 2 * Down; ++i) {
      a[i] =
          *reinterpret_cast<const float4*>(left + Left::in_matrix(top + 8 * i, g, skipped + chunk));
    }
#pragma unroll
    for (int j = 0; j < 2 * Across; ++j) {
      const float4 b = *reinterpret_cast<const float4*>(
          right + Right::offset(2 * t + j % 2, chunk) + 8 * (j / 2) * Right::kPitch);
#pragma unroll
      for (int i = 0; i < 2 * Down; ++i) {
        float& sum = sums[4 * (i / 2 * Across + j / 2) + 2 * (i % 2) + j % 2];
        sum = fmaf(a[i].w, b.w, fmaf(a[i].z, b.z, fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum))));
      }
    }
  }
}

// sums += left[top...] times the transpose of right[first...], for Down by Across fragments.
// The left matrix may be deeper than the right tile, which then meets it after `skipped` chunks.
template <Precision P, int Down, int Across, class Left, class Right, bool RightIsRounded,
          class Sum>
__device__ __forceinline__ void multiply(Sum* sums, const unsigned char* left, int top, int skipped,
                                         const unsigned char* right, int first) {
  right += first * Right::kPitch;
  if constexpr (P == fp32) {
    multiply_floats<Down, Across, Left, Right>(sums, left, top, skipped, right);
  } else if constexpr (P == compensated) {
    float step[4 * Down * Across] = {};
    multiply_on_tensor_cores<P, Down, Across, Left, Right, RightIsRounded>(
        step, shared_address(left), top, skipped, shared_address(right));
    add_step<4 * Down * Across>(sums, step);
  } else {
    multiply_on_tensor_cores<P, Down, Across, Left, Right, RightIsRounded>(
        sums, shared_address(left), top, skipped, shared_address(right));
  }
}

// A warp's sums to a plain matrix in shared memory, or to its transpose.
template <int Down, int Across, int Pitch, bool Transposed, class Sum>
__device__ __forceinline__ void lay_out(Sum* matrix, const Sum* sums, int top, int first) {
#pragma unroll
  for (int i = 0; i < 2 * Down * Across; ++i) {
    const int row = top + 16 * (i / 2 / Across) + 8 * (i % 2) + lane_index() / 4;
    const int column = first + 8 * (i / 2 % Across) + 2 * (lane_index() % 4);
    if constexpr (Transposed) {
      matrix[column * Pitch + row] = sums[2 * i];
      matrix[(column + 1) * Pitch + row] = sums[2 * i + 1];
    } else {
      store<2>(matrix + row * Pitch + column, sums + 2 * i);
    }
  }
}

}  // namespace tvmp
