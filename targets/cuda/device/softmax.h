// The steps of an attention that work on a warp's `Down` fragments of 16 queries.
// Each lane has a part of two queries of each fragment.

namespace tvmp {

__device__ __forceinline__ float exponential(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.4426950408889634f));
  return power;
}

// While every score so far is minus infinity, there is nothing to subtract.
__device__ __forceinline__ float shift_for(float largest) {
  return __float_as_uint(largest) == 0xff800000 ? 0.0f : largest;
}

// Of a lane's sums in fragments that are `Across` wide: number `i` in its row number `row`.
template <int Across>
__device__ __forceinline__ constexpr int in_row(int row, int i) {
  return 4 * (row / 2 * Across + i / 2) + 2 * (row % 2) + i % 2;
}

// Turns a tile of scores into powers, and rescales what was summed under an older maximum.
template <int Down, int Keys, int Width>
__device__ __forceinline__ void advance_softmax(float* scores, float* largest, float* totals,
                                                float* sums) {
#pragma unroll
  for (int row = 0; row < 2 * Down; ++row) {
    float most = largest[row];
#pragma unroll
    for (int i = 0; i < 2 * Keys; ++i) most = fmaxf(most, scores[in_row<Keys>(row, i)]);
    most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
    most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
    const float shift = shift_for(most), scale = exponential(largest[row] - shift);
    largest[row] = most;
    totals[row] *= scale;
#pragma unroll
    for (int i = 0; i < 2 * Keys; ++i) {
      float& score = scores[in_row<Keys>(row, i)];
      totals[row] += score = exponential(score - shift);
    }
#pragma unroll
    for (int i = 0; i < 2 * Width; ++i) sums[in_row<Width>(row, i)] *= scale;
  }
}

// The same for a lone query, which also adds the weighted values. The thread has `Width` of each.
template <int Keys, int Width>
__device__ __forceinline__ void take_keys(const float* scores, const float* values, float* largest,
                                          float* total, float* sums) {
  float most = *largest;
#pragma unroll
  for (int key = 0; key < Keys; ++key) most = fmaxf(most, scores[key]);
  const float shift = shift_for(most), scale = exponential(*largest - shift);
  *largest = most;
  *total *= scale;
#pragma unroll
  for (int i = 0; i < Width; ++i) sums[i] *= scale;
#pragma unroll
  for (int key = 0; key < Keys; ++key) {
    const float weight = exponential(scores[key] - shift);
    *total += weight;
#pragma unroll
    for (int i = 0; i < Width; ++i) sums[i] += weight * values[key * Width + i];
  }
}

// From each lane's part of the totals to the reciprocals of the whole.
template <int Rows>
__device__ __forceinline__ void invert_totals(float* totals) {
#pragma unroll
  for (int row = 0; row < Rows; ++row) totals[row] = 1.0f / team_sum<4>(totals[row]);
}

// A lane's part of fragment (k, j) of a tile of floats: keys 2t and 2t + 1, of column g.
template <class Values>
__device__ __forceinline__ void load_values(unsigned* b, const unsigned char* values, int k,
                                            int j) {
  const unsigned g = lane_index() / 4, t = lane_index() % 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    b[i] = reinterpret_cast<const unsigned*>(values + Values::offset(2 * t + i, 2 * j + g / 4) +
                                             8 * k * Values::kPitch)[g % 4];
  }
}

// Fragment `k` of a row of weights as a left factor of 32 bits. A lane should have depths t and
// t + 4, and has keys 2t and 2t + 1. So `load_values` follows suit.
__device__ __forceinline__ void as_left_factor(unsigned* a, const float* weights, int k) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = __float_as_uint(weights[4 * k + i % 2 * 2 + i / 2]);
}

template <Precision P, int Down, int Keys, int Width, class Values>
__device__ __forceinline__ void weigh_halves(float* sums, const float* weights,
                                             const unsigned char* values) {
  const unsigned lane = lane_index();
#pragma unroll
  for (int k = 0; k < Keys; k += 2) {
    unsigned a[4 * Down], b[4];
#pragma unroll
    for (int i = 0; i < 4 * Down; ++i) {
      const float* pair = weights + 4 * (i / 4 * Keys + k) + 2 * (i % 4);
      a[i] = narrowed<Element<P>>(pair[0], pair[1]);
    }
#pragma unroll
    for (int j = 0; j < Width; j += 2) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                   : "r"(shared_address(values) + Values::offset(lane % 16, j + lane / 16) +
                         8 * k * Values::kPitch)
                   : "memory");
#pragma unroll
      for (int i = 0; i < 2 * Down; ++i) {
        multiply_fragments<P>(sums + 4 * (i / 2 * Width + j + i % 2), a + i / 2 * 4, b + i % 2 * 2);
      }
    }
  }
}

#if __CUDA_ARCH__ >= 800
template <int Down, int Keys, int Width, class Values>
__device__ __forceinline__ void weigh_compensated(float* sums, const float* weights,
                                                  const unsigned char* values) {
  unsigned a[4 * Down * Keys], fine_a[4 * Down * Keys];
#pragma unroll
  for (int k = 0; k < Down * Keys; ++k) as_left_factor(a + 4 * k, weights, k);
  corrections<4 * Down * Keys, false>(fine_a, a);
#pragma unroll
  for (int j = 0; j < Width; ++j) {
    float step[4 * Down] = {};
#pragma unroll
    for (int k = 0; k < Keys; ++k) {
      unsigned b[2], fine_b[2];
      load_values<Values>(b, values, k, j);
      corrections<2, true>(fine_b, b);
#pragma unroll
      for (int i = 0; i < Down; ++i) {
        mma_bf16_k16(step + 4 * i, fine_a + 4 * (i * Keys + k), fine_b);
        multiply_fragments<compensated>(step + 4 * i, a + 4 * (i * Keys + k), b);
      }
    }
#pragma unroll
    for (int i = 0; i < Down; ++i) add_step<4>(sums + 4 * (i * Width + j), step + 4 * i);
  }
}
#endif

template <int Down, int Keys, int Width, class Values>
__device__ __forceinline__ void weigh_tf32(float* sums, const float* weights,
                                           const unsigned char* values) {
#pragma unroll
  for (int k = 0; k < Keys; ++k) {
    unsigned a[4 * Down], b[2];
#pragma unroll
    for (int i = 0; i < Down; ++i) as_left_factor(a + 4 * i, weights, i * Keys + k);
    round_to_tf32<4 * Down>(a);
#pragma unroll
    for (int j = 0; j < Width; ++j) {
      load_values<Values>(b, values, k, j);
      round_to_tf32<2>(b);
#pragma unroll
      for (int i = 0; i < Down; ++i) {
        multiply_fragments<tf32>(sums + 4 * (i * Width + j), a + 4 * i, b);
      }
    }
  }
}

template <int Down, int Keys, int Width, class Values>
__device__ __forceinline__ void weigh_floats(float* sums, const float* weights,
                                             const unsigned char* values) {
  const unsigned t = lane_index() % 4;
#pragma unroll 1
  for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
    for (int i = 0; i < 2 * Keys; ++i) {
      float own[2 * Down];
#pragma unroll
      for (int row = 0; row < 2 * Down; ++row) {
        own[row] = __shfl_sync(~0u, weights[in_row<Keys>(row, i)], owner, 4);
      }
#pragma unroll
      for (int j = 0; j < Width; ++j) {
        const float2 v = reinterpret_cast<const float2*>(
            values + Values::offset(2 * owner + i % 2, 2 * j + t / 2) +
            8 * (i / 2) * Values::kPitch)[t % 2];
#pragma unroll
        for (int row = 0; row < 2 * Down; ++row) {
          float* d = sums + in_row<Width>(row, 2 * j);
          d[0] += own[row] * v.x, d[1] += own[row] * v.y;
        }
      }
    }
  }
}

// sums += weights times values. The weights are `Down` by `Keys` fragments of sums, and the tile's
// rows are keys. Its width is a multiple of 16.
template <Precision P, int Down, int Keys, int Width, class Values>
__device__ __forceinline__ void weigh_values(float* sums, const float* weights,
                                             const unsigned char* values) {
  if constexpr (P == fp32) {
    weigh_floats<Down, Keys, Width, Values>(sums, weights, values);
  } else if constexpr (P == tf32) {
    weigh_tf32<Down, Keys, Width, Values>(sums, weights, values);
#if __CUDA_ARCH__ >= 800
  } else if constexpr (P == compensated) {
    weigh_compensated<Down, Keys, Width, Values>(sums, weights, values);
#endif
  } else {
    weigh_halves<P, Down, Keys, Width, Values>(sums, weights, values);
  }
}

}  // namespace tvmp
