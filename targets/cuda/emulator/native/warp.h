// What the driver and the compiled instructions know of each other.
#pragma once

#include <stdint.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// One register, in each lane of a warp. A set of lanes is a mask, with a bit for each.
using Row = u32[32];
constexpr u32 kAllLanes = ~0u;

struct Warp {
  alignas(64) Row carry;
  // What each lane took from its last meeting: another lane's value, and the votes.
  Row received, yes, no;
  char* registers;
};

// Where an instruction leaves its arguments for the driver, and finds the results.
struct Staging {
  alignas(64) u64 addresses[32];
  char data[32 * 32];
  Row rows[10];
  u64 shared_base;
  u64 operations;
};

// The rows of `Staging` that a lane fills before it meets others.
enum { kOfferedValue, kOfferedMask, kWantedLane };

// Runs one instruction in some lanes. An operand is a constant, or a row's offset in bytes.
using Handler = void (*)(Warp& warp, Staging& staged, const u64* operands, u32 lanes);

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParam, kConst };
// The type of a matrix product's factors.
enum class Factor { kF16, kBf16, kTf32, kBytes };

// Those of a product of 8-bit integers. Unless it `saturates`, a sum wraps around.
struct ByteFactors {
  bool a_is_signed, b_is_signed, saturates;
};

enum class BarrierAction { kInitialize, kInvalidate, kArrive };

// The form of a `wgmma`. `negated` applies to the product.
struct Wgmma {
  Factor factor;
  u32 columns;
  bool a_in_registers, negated, transposes_a, transposes_b;
  ByteFactors bytes;
};

extern "C" {
// These take `addresses`. Each lane's bytes follow the last one's in `data`.
void emulator_load(Space space, u32 size, u32 lanes);
void emulator_store(Space space, u32 size, u32 lanes);
// Turns `addresses` into the host's, for an atomic update.
void emulator_locate(Space space, u32 size, u32 lanes);
// Copies from `addresses` to the shared addresses in row 0. Row 1 has the bytes to read.
void emulator_copy_async(u32 size, u32 lanes);
void emulator_commit_copies(u32 lanes);
void emulator_await_copies(u32 groups_left, u32 lanes);
// The tensor maps are at `addresses`. The rows have the target, its barrier, and the box's corner.
void emulator_copy_tensor(u32 rank, u32 lanes);
// The rows have the barrier's address, a count of arrivals, and the bytes to expect.
void emulator_mbarrier(BarrierAction action, u32 lanes);
// Restores the upper halves of `addresses`, which point into the kernel's parameters.
void emulator_find_parameter(u32 lanes);
// Fills a row for each matrix.
void emulator_load_matrices(u32 count, bool transposed, u32 lanes);
// `sources` are the rows of A, B and C.
void emulator_mma(Factor factor, u32 b_registers, const u32* const* sources, u32* const* d,
                  u32 lanes);
// The same for `halves` times 8 rows of 8-bit integers.
void emulator_mma_bytes(ByteFactors factors, u32 halves, u32 b_registers, const u32* const* sources,
                        u32* const* d, u32 lanes);
// `operands` start with the sums, and then A's registers. Or else A's descriptors are in `data`.
// B's are in `addresses`, and row 0 says whether to add to the sums.
void emulator_wgmma(const Wgmma& form, Warp& warp, const u64* operands, u32 lanes);
void emulator_fence_products(u32 lanes);
void emulator_commit_products(u32 lanes);
void emulator_await_products(u32 groups_left, u32 lanes);
void emulator_fence_async_proxy(u32 lanes);
// A hint, which is only checked. Row 0 has the bytes to fetch from `addresses`.
void emulator_prefetch(u32 lanes);
void emulator_await_earlier_grids(u32 lanes);
[[noreturn]] void emulator_fault(const char* problem, u32 lanes);
}
