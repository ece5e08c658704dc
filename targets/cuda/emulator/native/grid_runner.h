// Spreads a launch's blocks over the cores, and connects instructions to the runner that they are
// on.
#pragma once

#include <sched.h>

#include <atomic>
#include <deque>
#include <thread>

#include "block_runner.h"
#include "tensor_cores.h"

class GridRunner {
 public:
  // Adds to `total`. Returns the first fault, or an empty string.
  std::string Run(Launch launch, Counts& total) {
    launch.checked |= launch_request.blocks == LaunchRequest::kSample;
    const BlockSample sample(launch.grid, launch_request);
    const u64 blocks = sample.turns();
    const size_t cores = std::min<u64>(UsableCores(), blocks);
    while (runners_.size() < cores) runners_.emplace_back();

    std::atomic<u64> next{0};
    const auto work = [&](BlockRunner* runner) {
      bool healthy = runner->Prepare(launch);
      for (u64 i; healthy && (i = next++) < blocks;) {
        healthy = sample.Skips(i) || runner->Run(sample.Block(i));
      }
      if (!healthy) next = blocks;
    };
    std::vector<std::thread> helpers;
    for (size_t core = 1; core < cores; core++) helpers.emplace_back(work, &runners_[core]);
    work(&runners_[0]);
    for (std::thread& helper : helpers) helper.join();

    for (size_t core = 0; core < cores; core++) {
      const BlockRunner& runner = runners_[core];
      if (!runner.error.empty()) return runner.error;
      Add(total, runner.counts(), sample.weight());
    }
    return "";
  }

 private:
  static int UsableCores() {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  }

  // Aligned, so that two cores never count in one cache line.
  struct alignas(128) AlignedRunner : BlockRunner {};
  std::deque<AlignedRunner> runners_;
};

inline BlockMemory& ActiveMemory() { return BlockRunner::active->memory; }

inline void RequireWholeWarp(u32 lanes) {
  if (lanes != kAllLanes)
    emulator_fault("a matrix instruction needs all 32 threads of its warp", lanes);
}

inline ProductsInFlight* CheckedProducts(u32 lanes) {
  RequireWholeWarp(lanes);
  return BlockRunner::active->warpgroups.in_flight();
}

extern "C" {
void emulator_load(Space space, u32 size, u32 lanes) {
  ActiveMemory().Request(space, size, lanes, Access::kRead);
}
void emulator_store(Space space, u32 size, u32 lanes) {
  ActiveMemory().Request(space, size, lanes, Access::kWrite);
}
void emulator_locate(Space space, u32 size, u32 lanes) {
  ActiveMemory().Request(space, size, lanes, Access::kAtomic);
}
void emulator_copy_async(u32 size, u32 lanes) { ActiveMemory().CopyAsync(size, lanes); }
void emulator_commit_copies(u32 lanes) { ActiveMemory().CommitCopies(lanes); }
void emulator_await_copies(u32 groups_left, u32 lanes) {
  ActiveMemory().AwaitCopies(groups_left, lanes);
}
void emulator_copy_tensor(u32 rank, u32 lanes) {
  ForLanes(lanes, [&](u32 lane) { ActiveMemory().CopyTensor(rank, lane); });
}
void emulator_mbarrier(BarrierAction action, u32 lanes) {
  ForLanes(lanes, [&](u32 lane) { ActiveMemory().UseBarrier(action, lane); });
}
void emulator_find_parameter(u32 lanes) { BlockRunner::active->FindParameters(lanes); }
void emulator_load_matrices(u32 count, bool transposed, u32 lanes) {
  RequireWholeWarp(lanes);
  ActiveMemory().LoadMatrices(count, transposed);
}
void emulator_mma(Factor factor, u32 b_registers, const u32* const* sources, u32* const* d,
                  u32 lanes) {
  RequireWholeWarp(lanes);
  const auto multiply = b_registers == 1 ? MultiplyFragments<1> : MultiplyFragments<2>;
  ActiveMemory().counts.tensor_operations += multiply(factor, sources, d);
}
void emulator_mma_bytes(ByteFactors factors, u32 halves, u32 b_registers, const u32* const* sources,
                        u32* const* d, u32 lanes) {
  RequireWholeWarp(lanes);
  const ByteProduct product(factors, halves, b_registers, sources);
  const u32* const* b = sources + halves * b_registers;
  product.Apply(b, b + b_registers, d);
  ActiveMemory().counts.tensor_operations += product.operations();
  ActiveMemory().counts.integer_tensor_operations += product.operations();
}
void emulator_wgmma(const Wgmma& form, Warp& warp, const u64* operands, u32 lanes) {
  RequireWholeWarp(lanes);
  BlockRunner::active->warpgroups.Multiply(form, warp.registers, operands);
}
void emulator_fence_products(u32 lanes) {
  if (ProductsInFlight* products = CheckedProducts(lanes)) products->Fence();
}
void emulator_commit_products(u32 lanes) {
  if (ProductsInFlight* products = CheckedProducts(lanes)) products->Commit();
}
void emulator_await_products(u32 groups_left, u32 lanes) {
  if (ProductsInFlight* products = CheckedProducts(lanes)) products->Await(groups_left);
}
void emulator_fence_async_proxy(u32 lanes) {
  ActiveMemory().proxy.Fence(ActiveMemory().warp, lanes);
}
void emulator_prefetch(u32 lanes) { ActiveMemory().Prefetch(lanes); }
void emulator_await_earlier_grids(u32 lanes) { ActiveMemory().AwaitEarlierGrids(lanes); }
void emulator_fault(const char* problem, u32 lanes) { Throw(FirstLane(lanes), "%s", problem); }
}
