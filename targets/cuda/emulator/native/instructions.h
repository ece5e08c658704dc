// All that a translated kernel includes. The instructions that span a warp are here.
#pragma once

#include "access.h"
#include "floats.h"
#include "integers.h"

enum class Shuffle { kUp, kDown, kBfly, kIdx };

static u32 shuffle(Thread& thread, Shuffle mode, u32 value, u32 selector, u32 control, u32 mask,
                   pred& valid) {
  const int lane = thread.laneid, offset = selector & 31, segment = control >> 8 & 31;
  const int first = lane & segment, bound = first | (control & 31 & ~segment);
  const int source = mode == Shuffle::kUp     ? lane - offset
                     : mode == Shuffle::kDown ? lane + offset
                     : mode == Shuffle::kBfly ? lane ^ offset
                                              : first | (offset & ~segment);
  valid = mode == Shuffle::kUp ? source >= bound : source <= bound;
  const Exchange* warp = emulator_exchange(mask, value);
  if (!valid) return value;
  // What an absent lane holds is undefined. As a float this is NaN, so that a use of it shows.
  return warp->lanes & mask & 1u << source ? warp->values[source] : ~0u;
}

static void vote(pred condition, u32 mask, u32& yes, u32& no) {
  const Exchange* warp = emulator_exchange(mask, condition);
  yes = no = 0;
  for (int lane = 0; lane < 32; lane++)
    (warp->values[lane] ? yes : no) |= warp->lanes & mask & 1u << lane;
}
