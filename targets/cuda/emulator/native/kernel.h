// What the driver and a translated kernel know of each other.
#pragma once

#include <stdint.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

struct Dim3 {
  u32 x, y, z;
};

struct Counts {
  u64 operations, global_read, global_written, shared_read, shared_written;
};

// The first fields are named after PTX's special registers.
struct Thread {
  Dim3 tid, ntid, ctaid, nctaid;
  u32 laneid, warpid;
  char* shared;
  Counts* counts;
};

struct Range {
  u64 start, size;
};

// Each shared array has a slot of the address space to itself, so an overrun hits no other array.
// Slot 0 stays empty, so that a null address is an error.
constexpr int kSlotBits = 18;
constexpr u32 kDynamicSlot = 1;
constexpr u32 kFirstStaticSlot = 2;

struct Kernel {
  void (*run)(Thread& thread, void** arguments);
  u32 max_threads;
  u32 local_bytes;
  u32 narrowest_shared_access;
  u32 shared_count;
  const u32* shared_sizes;
  u32 table_count;
  const Range* tables;
};

enum class Access { kRead, kWrite, kAtomic };

// What each lane of a warp offered, and which lanes took part.
struct Exchange {
  u32 values[32];
  u32 lanes;
};

struct Votes {
  u32 yes, no;
};

enum class Mma { kHalfK16, kHalfK8, kTf32K8 };

extern "C" {
void emulator_mma(Mma shape, u32* registers);
void emulator_load_matrices(u32 address, u32 count, bool transposed, u32* registers);
void emulator_copy_async(u32 target, u64 source, u32 size, u32 source_size);
void emulator_commit_copies();
void emulator_await_copies(u32 groups_left);
Votes emulator_poll_block(bool vote);
void emulator_sync_block();
void emulator_sync_warp(u32 mask);
const Exchange* emulator_exchange(u32 mask, u32 value);
u32 emulator_active_lanes(u32 site);
void emulator_check_global(u64 address, u32 size, Access access);
void emulator_check_shared(u32 address, u32 size, Access access, const void* new_value);
void emulator_generic_access(u64 address, u32 size, Access access, const void* new_value);
[[noreturn]] void emulator_exit();
[[noreturn]] void emulator_fault(const char* message);
}
