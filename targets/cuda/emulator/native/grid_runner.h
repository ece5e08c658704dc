// Spreads a launch's blocks over the cores, and connects kernels to the runner that they are on.
#pragma once

#include <sched.h>

#include <atomic>
#include <deque>
#include <thread>

#include "block_runner.h"

inline std::string Listed(const Counts& c) {
  std::string text;
  for (u64 n : {c.operations, c.global_read, c.global_written, c.shared_read, c.shared_written})
    text += " " + std::to_string(n);
  return text;
}

class GridRunner {
 public:
  // Adds to `total`. Returns the first fault, or an empty string.
  std::string Run(const Launch& launch, Counts& total) {
    const Dim3 grid = launch.grid;
    const u64 blocks = u64{grid.x} * grid.y * grid.z;
    const size_t cores = std::min<u64>(UsableCores(), blocks);
    while (runners_.size() < cores) runners_.emplace_back();

    std::atomic<u64> next{0};
    const auto work = [&](BlockRunner* runner) {
      bool healthy = runner->Prepare(launch);
      for (u64 i; healthy && (i = next++) < blocks;) {
        healthy =
            runner->Run({u32(i % grid.x), u32(i / grid.x % grid.y), u32(i / grid.x / grid.y)});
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
      total.operations += runner.counts.operations;
      total.global_read += runner.counts.global_read;
      total.global_written += runner.counts.global_written;
      total.shared_read += runner.counts.shared_read;
      total.shared_written += runner.counts.shared_written;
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

extern "C" {
void emulator_mma(Mma shape, u32* registers) { BlockRunner::active->Multiply(shape, registers); }
void emulator_load_matrices(u32 address, u32 count, bool transposed, u32* registers) {
  BlockRunner::active->LoadMatrices(address, count, transposed, registers);
}
void emulator_copy_async(u32 target, u64 source, u32 size, u32 source_size) {
  BlockRunner::active->CopyAsync(target, source, size, source_size);
}
void emulator_commit_copies() { BlockRunner::active->CommitCopies(); }
void emulator_await_copies(u32 groups_left) { BlockRunner::active->AwaitCopies(groups_left); }
Votes emulator_poll_block(bool vote) { return BlockRunner::active->PollBlock(vote); }
void emulator_sync_block() { BlockRunner::active->SyncBlock(); }
void emulator_sync_warp(u32 mask) { BlockRunner::active->SyncWarp(mask); }
const Exchange* emulator_exchange(u32 mask, u32 value) {
  return BlockRunner::active->Share(mask, value);
}
u32 emulator_active_lanes(u32 site) { return BlockRunner::active->ActiveLanes(site); }
void emulator_check_global(u64 address, u32 size, Access access) {
  BlockRunner::active->CheckGlobal(address, size, access);
}
void emulator_check_shared(u32 address, u32 size, Access access, const void* new_value) {
  BlockRunner::active->CheckShared(address, size, access, new_value);
}
void emulator_generic_access(u64 address, u32 size, Access access, const void* new_value) {
  BlockRunner::active->GenericAccess(address, size, access, new_value);
}
void emulator_exit() { BlockRunner::active->Exit(); }
void emulator_fault(const char* message) { BlockRunner::active->Fault("%s", message); }
}
