// `mma`, computed once for a whole warp. The layouts are those of the PTX specification's "Matrix
// Fragments" sections, where lane = 4 * group + member.
#pragma once

#include <cstring>

#include "kernel.h"

// One register, in each lane of a warp.
using Row = u32[32];

inline float FloatOfBits(u32 bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline float WidenHalf(u32 bits) {
  const u32 magnitude = bits & 0x7fff;
  const u32 rebias = magnitude >= 0x7c00 ? 224 << 23 : 112 << 23;
  const float value =
      magnitude < 0x400 ? magnitude * 0x1p-24f : FloatOfBits((magnitude << 13) + rebias);
  return bits & 0x8000 ? -value : value;
}

// `rows` holds C, A and B in that order. D replaces C.
inline void MultiplyMatrices(Mma shape, Row* rows) {
  const int b_rows = shape == Mma::kHalfK8 ? 1 : 2, depth = shape == Mma::kHalfK16 ? 16 : 8;
  const Row *a_rows = rows + 4, *b_first = a_rows + 2 * b_rows;
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; lane++) {
    const int group = lane / 4, member = lane % 4;
    for (int part = 0; part < b_rows; part++) {
      const u32 top = a_rows[2 * part][lane], bottom = a_rows[2 * part + 1][lane];
      const u32 right = b_first[part][lane];
      if (shape == Mma::kTf32K8) {
        const int k = 4 * part + member;
        a[group][k] = FloatOfBits(top & ~0x1fffu);
        a[group + 8][k] = FloatOfBits(bottom & ~0x1fffu);
        b[k][group] = FloatOfBits(right & ~0x1fffu);
        continue;
      }
      for (int half = 0; half < 2; half++) {
        const int k = 8 * part + 2 * member + half;
        a[group][k] = WidenHalf(top >> 16 * half);
        a[group + 8][k] = WidenHalf(bottom >> 16 * half);
        b[k][group] = WidenHalf(right >> 16 * half);
      }
    }
  }
  for (int row = 0; row < 16; row++) {
    float sums[8] = {};
    for (int k = 0; k < depth; k++) {
      for (int column = 0; column < 8; column++) sums[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < 8; column++) {
      u32& cell = rows[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2];
      const float sum = FloatOfBits(cell) + sums[column];
      memcpy(&cell, &sum, sizeof cell);
    }
  }
}
