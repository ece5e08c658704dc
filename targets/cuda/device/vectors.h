// Wide loads and stores, and conversions.

namespace tvmp {

// `compensated` is float32 on tensor cores. See compensation.h. In `int8` and `uint8`, the name is
// the left factor's type, and the right one is signed.
enum Precision { fp32, tf32, fp16, bf16, compensated, int8, uint8 };

template <int Bytes>
struct Bits;
template <>
struct Bits<1> {
  using Type = unsigned char;
};
template <>
struct Bits<2> {
  using Type = unsigned short;
};
template <>
struct Bits<4> {
  using Type = unsigned;
};
template <>
struct Bits<8> {
  using Type = uint2;
};
template <>
struct Bits<16> {
  using Type = uint4;
};

// The widest access to `Count` neighbours.
template <class T, int Count>
using Word = typename Bits<(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16)>::Type;

// A bfloat16 is kept as an unsigned short. Any other type of two bytes is taken for a half.
struct Half {
  unsigned short bits;
};
template <class T>
constexpr bool kIsBfloat16 = false;
template <>
constexpr bool kIsBfloat16<unsigned short> = true;

// What a tile holds in each precision.
template <Precision P>
struct Format {
  using Type = float;
};
template <>
struct Format<fp16> {
  using Type = Half;
};
template <>
struct Format<bf16> {
  using Type = unsigned short;
};
template <>
struct Format<int8> {
  using Type = signed char;
};
template <Precision P>
using Element = typename Format<P>::Type;

template <class T>
__device__ __forceinline__ float widened(unsigned short bits) {
  if constexpr (kIsBfloat16<T>) return __uint_as_float(unsigned(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// A value beyond the range becomes infinity, so that an overflow shows.
template <class T>
__device__ __forceinline__ unsigned short narrowed(float value) {
  unsigned short bits;
  if constexpr (kIsBfloat16<T>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  } else {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  return bits;
}

template <class T>
__device__ __forceinline__ unsigned narrowed(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  if constexpr (kIsBfloat16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return narrowed<T>(low) | unsigned(narrowed<T>(high)) << 16;
#endif
}

template <class W>
__device__ __forceinline__ W repeated(unsigned char byte) {
  const unsigned four = byte * 0x01010101u, words[] = {four, four, four, four};
  W word;
  memcpy(&word, words, sizeof(W));
  return word;
}

template <class To, class From>
__device__ __forceinline__ To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// Memory to registers, `Width` neighbours at a time, each lot `step` on from the last.
// Where the values are not `present`, each of their bytes is `Fill`.
template <int Count, int Width, int Fill = 0, class T, class Step>
__device__ __forceinline__ void fetch(T* held, const T* source, Step step, bool present) {
  using W = Word<T, Width>;
  constexpr int kEach = sizeof(W) / sizeof(T);
#pragma unroll
  for (int i = 0; i < Count; i += kEach) {
    W word = {};
    if constexpr (Fill != 0) word = repeated<W>(Fill);
    if (present) word = *reinterpret_cast<const W*>(source + i / Width * step + i % Width);
    memcpy(held + i, &word, sizeof(W));
  }
}

// Registers to registers.
template <int Count, class To, class From>
__device__ __forceinline__ void convert(To* to, const From* from) {
  if constexpr (sizeof(To) == sizeof(From) && kIsBfloat16<To> == kIsBfloat16<From>) {
    memcpy(to, from, Count * sizeof(To));
  } else if constexpr (sizeof(To) == sizeof(From)) {
    float values[Count];
    convert<Count>(values, from);
    convert<Count>(to, values);
  } else if constexpr (sizeof(From) == 2) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      unsigned short half;
      memcpy(&half, from + i, 2);
      to[i] = widened<From>(half);
    }
  } else if constexpr (Count == 1) {
    const unsigned short half = narrowed<To>(from[0]);
    memcpy(to, &half, 2);
  } else {
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const unsigned pair = narrowed<To>(from[i], from[i + 1]);
      memcpy(to + i, &pair, 4);
    }
  }
}

template <int Count, class T>
__device__ __forceinline__ void load_floats(float* values, const T* source, bool present) {
  T held[Count];
  fetch<Count, Count>(held, source, 0, present);
  convert<Count>(values, held);
}

// The compiler takes some plain stores of a vector apart.
__device__ __forceinline__ void store_global(uint4* place, uint4 word) { __stwb(place, word); }
__device__ __forceinline__ void store_global(uint2* place, uint2 word) { __stwb(place, word); }
template <class W>
__device__ __forceinline__ void store_global(W* place, W word) {
  *place = word;
}

// Registers to memory, in the memory's type.
template <int Count, bool IsGlobal = false, class To, class From>
__device__ __forceinline__ void store(To* destination, const From* values) {
  using W = Word<To, Count>;
  constexpr int kEach = sizeof(W) / sizeof(To);
#pragma unroll
  for (int i = 0; i < Count; i += kEach) {
    To converted[kEach];
    convert<kEach>(converted, values + i);
    W word;
    memcpy(&word, converted, sizeof(W));
    W* place = reinterpret_cast<W*>(destination + i);
    if constexpr (IsGlobal) {
      store_global(place, word);
    } else {
      *place = word;
    }
  }
}

// Over each `Size` neighbouring threads of a warp.
template <int Size, class T>
__device__ __forceinline__ T team_sum(T value) {
#pragma unroll
  for (int distance = Size / 2; distance; distance /= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

}  // namespace tvmp
