// PTX registers hold bits, and each instruction chooses how to read them.
// The kernels' headers use compiler builtins only: the standard library would slow every build.
#pragma once

#include "warp.h"

#define INLINE __attribute__((always_inline)) static inline

using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using s128 = __int128;
using u128 = unsigned __int128;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using f32 = float;
using f64 = double;
using pred = bool;

template <class T>
constexpr bool kIsFloat = __is_same(T, f32) || __is_same(T, f64);
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr u32 kBits = 8 * sizeof(T);

template <class To, class From>
INLINE To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

// Integers are cut or extended; a float on either side keeps its bits.
template <class To, class From>
INLINE To as(From value) {
  if constexpr (__is_same(To, From)) {
    return value;
  } else if constexpr (__is_same(From, f32)) {
    return as<To>(same_bits<u32>(value));
  } else if constexpr (__is_same(From, f64)) {
    return as<To>(same_bits<u64>(value));
  } else if constexpr (__is_same(To, f32)) {
    return same_bits<f32>(u32(value));
  } else if constexpr (__is_same(To, f64)) {
    return same_bits<f64>(u64(value));
  } else {
    return To(value);
  }
}

template <class T, class Register>
INLINE void put(Register& target, T value) {
  target = as<Register>(value);
}
