// Sets of a warp's lanes.
#pragma once

#include "warp.h"

inline u32 FirstLane(u32 lanes) { return __builtin_ctz(lanes); }

// The mask of the lanes from `first` on, `count` of them.
inline u32 LaneRange(u32 first, u32 count) { return u32(((u64{1} << count) - 1) << first); }

template <class Function>
inline void ForLanes(u32 lanes, Function visit) {
  for (; lanes; lanes &= lanes - 1) visit(FirstLane(lanes));
}

// These look at all 32 lanes, so that they become vector code.
template <class Predicate>
inline u32 LanesWhere(Predicate holds) {
  u32 lanes = 0;
  for (u32 lane = 0; lane < 32; lane++) lanes |= u32(holds(lane)) << lane;
  return lanes;
}

template <class Function>
inline void SetLanes(Row& row, u32 lanes, Function value) {
  Row next;
  for (u32 lane = 0; lane < 32; lane++) next[lane] = value(lane);
  for (u32 lane = 0; lane < 32; lane++)
    row[lane] ^= (row[lane] ^ next[lane]) & -(lanes >> lane & 1);
}
