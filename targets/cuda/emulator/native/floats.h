// Floating-point instructions. The 16-bit types are computed as doubles and rounded in software,
// since not every compiler and processor has them.
#pragma once

#include <fenv.h>

#include "registers.h"

// Named as in PTX.
enum Rounding { rn = FE_TONEAREST, rz = FE_TOWARDZERO, rm = FE_DOWNWARD, rp = FE_UPWARD };

// Keeps the compiler from moving arithmetic across a change of the rounding mode.
template <class T>
INLINE T pinned(T value) {
  asm volatile("" : "+m"(value) : : "memory");
  return value;
}

template <class T, class Function, class... Operands>
__attribute__((noinline)) static T rounded(Rounding mode, Function function, Operands... operands) {
  fesetround(mode);
  const T result = pinned(T(function(pinned(operands)...)));
  fesetround(rn);
  return result;
}

INLINE f32 fused(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE f64 fused(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
INLINE f32 absolute(f32 a) { return __builtin_fabsf(a); }
INLINE f64 absolute(f64 a) { return __builtin_fabs(a); }
INLINE f32 with_sign(f32 a, f32 sign) { return __builtin_copysignf(a, sign); }
INLINE f64 with_sign(f64 a, f64 sign) { return __builtin_copysign(a, sign); }

// A NaN loses to a number, and -0 is below +0.
template <class T>
INLINE T larger(T a, T b) {
  return a != a || a < b || (a == b && __builtin_signbit(a)) ? b : a;
}

template <class T>
INLINE T smaller(T a, T b) {
  return a != a || b < a || (a == b && __builtin_signbit(b)) ? b : a;
}

template <class T>
INLINE T saturate(T a) {
  return a > 1 ? T(1) : a > 0 ? a : T(0);
}

template <class T>
INLINE T rectify(T a) {
  return a < 0 ? T(0) : a;
}

template <class T>
INLINE T flush_below(T a, T smallest) {
  return absolute(a) < smallest ? with_sign(T(0), a) : a;
}

INLINE f32 flush_subnormal(f32 a) { return flush_below(a, __FLT_MIN__); }
INLINE f64 flush_subnormal(f64 a) { return flush_below(a, __DBL_MIN__); }

// To nearest, with ties away from zero.
INLINE u32 round_to_tf32(f32 a) { return (a != a ? 0x7fffffff : as<u32>(a) + 0x1000) & ~0x1fffu; }

INLINE f64 power_of_two(int exponent) { return same_bits<f64>(u64(exponent + 1023) << 52); }

template <int kFractionBits>
struct Half {
  static constexpr int kBias = (1 << (14 - kFractionBits)) - 1;
  static constexpr u16 kSign = 0x8000, kNan = 0x7fff;
  static constexpr u16 kInfinity = kNan >> kFractionBits << kFractionBits;

  static f64 Widen(u16 bits) {
    const u16 magnitude = bits & ~kSign;
    const int field = magnitude >> kFractionBits;
    // A subnormal has no leading one, and the same step as the lowest normal numbers.
    const int steps = magnitude - ((field ? field - 1 : 0) << kFractionBits);
    f64 value = steps * power_of_two((field ? field : 1) - kBias - kFractionBits);
    if (magnitude >= kInfinity)
      value = magnitude == kInfinity ? __builtin_inf() : __builtin_nan("");
    return bits & kSign ? -value : value;
  }

  static u16 Narrow(f64 value, Rounding mode) {
    if (value != value) return kNan;
    const u16 sign = __builtin_signbit(value) ? kSign : 0;
    const f64 magnitude = absolute(value);
    if (magnitude == __builtin_inf()) return sign | kInfinity;
    int exponent = int(same_bits<u64>(magnitude) >> 52) - 1023;
    if (exponent < 1 - kBias) exponent = 1 - kBias;
    const bool outward = mode == (sign ? rm : rp);
    const f64 steps = magnitude * power_of_two(kFractionBits - exponent);
    const f64 whole = mode == rn ? __builtin_nearbyint(steps)
                      : outward  ? __builtin_ceil(steps)
                                 : __builtin_floor(steps);
    // A fraction that rounds up to 2 carries into the exponent by itself.
    const u64 bits = (u64(exponent + kBias - 1) << kFractionBits) + u64(whole);
    if (bits < kInfinity) return sign | u16(bits);
    return sign | u16(mode == rn || outward ? kInfinity : kInfinity - 1);
  }
};

INLINE f64 widen_f16(u16 bits) { return Half<10>::Widen(bits); }
INLINE f64 widen_bf16(u16 bits) { return Half<7>::Widen(bits); }
INLINE u16 narrow_f16(f64 value, Rounding mode) { return Half<10>::Narrow(value, mode); }
INLINE u16 narrow_bf16(f64 value, Rounding mode) { return Half<7>::Narrow(value, mode); }
