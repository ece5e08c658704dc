// The arithmetic of `mma` and `wgmma` on 8-bit integers. The layouts are those of tensor_cores.h.
#pragma once

#include <cstring>

#include "integers.h"

// Multiplies `halves` times 8 rows of A by 8 columns of B at a time, over `parts` times 16 bytes.
class ByteProduct {
 public:
  // For each part, A has a register for each 8 rows.
  ByteProduct(ByteFactors factors, u32 halves, u32 parts, const u32* const* a)
      : factors_(factors), halves_(halves), parts_(parts) {
    for (u32 i = 0; i < halves * parts; i++) {
      Widen(a[i], factors.a_is_signed, i / halves, a_ + i % halves * 8);
    }
  }

  u32 operations() const { return 2 * 8 * halves_ * 8 * 16 * parts_; }

  // D = A B + C, or A B without `c`. For each 8 rows, they have a register of the even columns and
  // one of the odd ones.
  void Apply(const u32* const* b, const u32* const* c, u32* const* d) const {
    Line columns[8] = {};
    for (u32 part = 0; part < parts_; part++) Widen(b[part], factors_.b_is_signed, part, columns);
    Row results[4];
    for (u32 i = 0; i < 2 * halves_; i++) {
      for (u32 lane = 0; lane < 32; lane++) {
        const s64 sum = s64(Dot(a_[i / 2 * 8 + lane / 4], columns[lane % 4 * 2 + i % 2])) +
                        (c ? s32(c[i][lane]) : 0);
        results[i][lane] = factors_.saturates ? clamp_to<s32>(sum) : u32(sum);
      }
    }
    for (u32 i = 0; i < 2 * halves_; i++) memcpy(d[i], results[i], sizeof(Row));
  }

 private:
  // A row of A or a column of B. Its second part stays zero if the product has only one.
  using Line = s16[32];

  static void Widen(const u32* words, bool is_signed, u32 part, Line* __restrict lines) {
    const u8* const bytes = reinterpret_cast<const u8*>(words);
    const s16 sign = is_signed ? 0x80 : 0;
    for (u32 line = 0; line < 8; line++) {
      for (u32 k = 0; k < 16; k++)
        lines[line][16 * part + k] = (bytes[16 * line + k] ^ sign) - sign;
    }
  }

  static s32 Dot(const Line& a, const Line& b) {
    s32 sum = 0;
    for (u32 k = 0; k < 32; k++) sum += a[k] * b[k];
    return sum;
  }

  ByteFactors factors_;
  u32 halves_, parts_;
  Line a_[16] = {};
};
