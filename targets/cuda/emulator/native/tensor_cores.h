// The arithmetic of `mma` and `wgmma`, computed once for a whole warp.
//
// The layouts are those of the PTX specification's "Matrix Fragments" sections, where lane =
// 4 * group + member. So a register of a factor, across the warp, is a matrix of 8 rows of 16
// bytes.
#pragma once

#include <cstring>
#include <type_traits>

#include "floats.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

// Multiplies 16 rows of A by 8 columns of B at a time. The depth is `kParts` times 16 bytes.
//
// A vector holds one column of 8 rows, in the order 0 2 4 6 1 3 5 7. Transposing each half of four
// such vectors then gives a register of sums, with no shuffle that crosses the halves.
template <Factor kFactor, u32 kParts>
class FragmentProduct {
  static constexpr u32 kPartDepth = kFactor == Factor::kTf32 ? 4 : 8;

 public:
  static constexpr u32 operations() { return 2 * 16 * 8 * kParts * kPartDepth; }

  // For each part, A has a register of rows 0 to 7 and then one of rows 8 to 15.
  FragmentProduct(const u32* const* a, bool negated) {
    for (u32 i = 0; i < 2 * kParts; i++) {
      Eight* const columns = a_[i % 2] + i / 2 * kPartDepth;
      Eight rows[kPartDepth];
      Widen(a[i], rows);
      if constexpr (kPartDepth == 4) {
        Transpose(rows[0], rows[1], rows[2], rows[3], columns);
      } else {
        Transpose(Halves<0>(rows), Halves<0>(rows + 2), Halves<0>(rows + 4), Halves<0>(rows + 6),
                  columns);
        Transpose(Halves<4>(rows), Halves<4>(rows + 2), Halves<4>(rows + 4), Halves<4>(rows + 6),
                  columns + 4);
      }
      for (u32 k = 0; negated && k < kPartDepth; k++) columns[k] = -columns[k];
    }
  }

  // D = A B + C, or A B without `c`. Their registers are the even and the odd columns of rows 0 to
  // 7, and then of rows 8 to 15. Those of D are aligned as vectors.
  void Apply(const u32* const* b, const u32* const* c, u32* const* d) const {
    Eight widened[kParts][kPartDepth];
    for (u32 part = 0; part < kParts; part++) Widen(b[part], widened[part]);
    // Broadcasts from memory are free, where those from registers would take a shuffle each.
    asm("" : "+m"(widened));
    for (u32 odd = 0; odd < 2; odd++) {
      Eight sums[2][4] = {};
      for (u32 part = 0; part < kParts; part++) {
        const float* const right = reinterpret_cast<const float*>(widened[part]) + odd * kPartDepth;
#pragma GCC unroll 2
        for (u32 k = 0; k < kPartDepth; k++) {
#pragma GCC unroll 8
          for (u32 i = 0; i < 8; i++) {
            sums[i % 2][i / 2] +=
                a_[i % 2][part * kPartDepth + k] * right[i / 2 * 2 * kPartDepth + k];
          }
        }
      }
#pragma GCC unroll 2
      for (u32 half = 0; half < 2; half++) {
        Eight results[4];
        Transpose(sums[half][0], sums[half][1], sums[half][2], sums[half][3], results);
#pragma GCC unroll 4
        for (u32 i = 0; i < 4; i++) {
          if (c) results[i] += Load<Eight>(c[2 * half + odd] + 8 * i);
          reinterpret_cast<Eight*>(d[2 * half + odd])[i] = results[i];
        }
      }
    }
  }

 private:
  using Eight = float __attribute__((vector_size(32)));
  using Words = u32 __attribute__((vector_size(32)));

  template <class Vector>
  INLINE Vector Load(const u32* words) {
    Vector vector;
    memcpy(&vector, words, sizeof vector);
    return vector;
  }

  INLINE void Widen(const u32* __restrict words, Eight* __restrict values) {
    if constexpr (kFactor == Factor::kTf32) {
      // The low 13 bits do not count.
      for (u32 i = 0; i < 4; i++) values[i] = Eight(Load<Words>(words + 8 * i) & ~0x1fffu);
#ifdef __F16C__
    } else if constexpr (kFactor == Factor::kF16) {
      for (u32 i = 0; i < 8; i++) values[i] = _mm256_cvtph_ps(Load<__m128i>(words + 4 * i));
#endif
    } else {
      for (u32 i = 0; i < 64; i++) {
        const u16 bits = reinterpret_cast<const u16*>(words)[i];
        reinterpret_cast<float*>(values)[i] =
            kFactor == Factor::kF16 ? f16_to_f32(bits) : bf16_to_f32(bits);
      }
    }
  }

  // The same half of two neighbouring vectors.
  template <int kFirst>
  INLINE Eight Halves(const Eight* pair) {
    const Eight a = pair[0], b = pair[1];
    return Eight{a[kFirst], a[kFirst + 1], a[kFirst + 2], a[kFirst + 3],
                 b[kFirst], b[kFirst + 1], b[kFirst + 2], b[kFirst + 3]};
  }

  template <int kFirst>
  INLINE Eight Interleave(Eight a, Eight b) {
    return Eight{a[kFirst],     b[kFirst],     a[kFirst + 1], b[kFirst + 1],
                 a[kFirst + 4], b[kFirst + 4], a[kFirst + 5], b[kFirst + 5]};
  }

  // Of the 4 by 4 matrix in each half.
  INLINE void Transpose(Eight a, Eight b, Eight c, Eight d, Eight* to) {
    const Eight low_ac = Interleave<0>(a, c), low_bd = Interleave<0>(b, d);
    const Eight high_ac = Interleave<2>(a, c), high_bd = Interleave<2>(b, d);
    to[0] = Interleave<0>(low_ac, low_bd), to[1] = Interleave<2>(low_ac, low_bd);
    to[2] = Interleave<0>(high_ac, high_bd), to[3] = Interleave<2>(high_ac, high_bd);
  }

  Eight a_[2][kParts * kPartDepth];
};

// Calls `function` with the factors' type as a constant.
template <class Function>
inline u32 WithFactor(Factor factor, Function function) {
  if (factor == Factor::kF16) return function(std::integral_constant<Factor, Factor::kF16>());
  if (factor == Factor::kBf16) return function(std::integral_constant<Factor, Factor::kBf16>());
  return function(std::integral_constant<Factor, Factor::kTf32>());
}

// `sources` are the registers of A, B and C. Returns the operations done.
template <u32 kParts>
inline u32 MultiplyFragments(Factor factor, const u32* const* sources, u32* const* d) {
  return WithFactor(factor, [&](auto constant) {
    const FragmentProduct<constant, kParts> product(sources, false);
    product.Apply(sources + 2 * kParts, sources + 3 * kParts, d);
    return product.operations();
  });
}
