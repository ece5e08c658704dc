// 8-bit integers, which travel four to a register.

namespace tvmp {

// Registers to registers. Reading whole words keeps the bytes together until they are needed.
template <int Count, class To, class Byte>
__device__ __forceinline__ void spread_bytes(To* to, const Byte* from) {
  constexpr int kEach = Count < 4 ? Count : 4;
#pragma unroll
  for (int i = 0; i < Count; i += kEach) {
    Word<Byte, kEach> word;
    memcpy(&word, from + i, kEach);
#pragma unroll
    for (int j = 0; j < kEach; ++j) to[i + j] = Byte(word >> 8 * j);
  }
}

// Each value less the zero point, and 0 where they are not `present`.
template <int Count, int Zero = 0, class To, class Byte>
__device__ __forceinline__ void load_bytes(To* values, const Byte* source, bool present) {
  Byte held[Count];
  fetch<Count, Count, Zero & 255>(held, source, 0, present);
  spread_bytes<Count>(values, held);
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] -= Zero;
}

// The floats near 1.5 * 2^23 are the integers, one to each step of their bits. So for magnitudes
// below 2^22, an addition does what a conversion would, and rounds ties to even.
enum { kWholeBits = 0x4b400000 };

__device__ __forceinline__ float small_to_float(int value) {
  return __int_as_float(value + kWholeBits) - __int_as_float(kWholeBits);
}

__device__ __forceinline__ int nearest_small(float value) {
  return __float_as_int(__fadd_rn(value, __int_as_float(kWholeBits))) - kWholeBits;
}

// sum + the products of `Count` bytes and as many weights.
template <int Count, class Byte>
__device__ __forceinline__ int add_products(int sum, const Byte* left, const signed char* right) {
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    unsigned a, b;
    memcpy(&a, left + i, 4), memcpy(&b, right + i, 4);
    if constexpr (Byte(-1) < 0) {
      asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    } else {
      asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    }
  }
  return sum;
}

}  // namespace tvmp
