// Integer instructions whose edge cases C++ leaves undefined, as the PTX specification has them.
#pragma once

#include "registers.h"

// PTX leaves the result of a division by zero open, but it must not stop the process.
template <class T>
INLINE T quotient(T a, T b) {
  if (b == 0) return T(-1);
  return kIsSigned<T> && b == T(-1) ? T(0 - u64(a)) : T(a / b);
}

template <class T>
INLINE T remainder_of(T a, T b) {
  if (b == 0) return T(-1);
  return kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

template <class T>
INLINE T shift_left(T a, u32 count) {
  return count >= kBits<T> ? T(0) : T(u64(a) << count);
}

template <class T>
INLINE T shift_right(T a, u32 count) {
  return count >= kBits<T> ? T(a < 0 ? -1 : 0) : T(a >> count);
}

template <class T>
INLINE T extract_field(T a, u32 position, u32 length) {
  position &= 0xff, length &= 0xff;
  if (length == 0) return 0;
  const T field = shift_right(a, position);
  const u32 spare = length < kBits<T> ? kBits<T> - length : 0;
  return shift_right(shift_left(field, spare), spare);
}

template <class T>
INLINE T insert_field(T field, T base, u32 position, u32 length) {
  const T mask = shift_left(T(shift_left(T(1), length & 0xff) - 1), position & 0xff);
  return (base & ~mask) | (shift_left(field, position & 0xff) & mask);
}

template <class T>
INLINE u32 leading_zeros(T a) {
  return a == 0 ? kBits<T> : __builtin_clzll(u64(a) << (64 - kBits<T>));
}

template <class T>
INLINE u32 find_top_bit(T a, bool as_shift) {
  if (a < 0) a = ~a;
  if (a == 0) return ~0u;
  return as_shift ? leading_zeros(a) : kBits<T> - 1 - leading_zeros(a);
}

template <class T>
INLINE T reverse_bits(T a) {
  T result = 0;
  for (u32 i = 0; i < kBits<T>; i++) result = result << 1 | (a >> i & 1);
  return result;
}

INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    const s8 byte = s8((u64(high) << 32 | low) >> 8 * (selectors & 7));
    const bool only_sign = selectors & 8;
    result |= u32(u8(only_sign ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

INLINE u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

template <class T>
constexpr T kLowest = kIsSigned<T> ? T(u64(1) << (kBits<T> - 1)) : T(0);
template <class T>
constexpr T kHighest = T(~kLowest<T>);

template <class T>
INLINE T clamp_to(s128 value) {
  return value < kLowest<T> ? kLowest<T> : value > kHighest<T> ? kHighest<T> : T(value);
}

template <class T>
INLINE T to_integer(f64 value, bool nan_is_zero) {
  if (value != value) return nan_is_zero ? T(0) : T(u64(1) << (kBits<T> - 1));
  if (value <= f64(kLowest<T>)) return kLowest<T>;
  return value >= f64(kHighest<T>) ? kHighest<T> : T(value);
}
