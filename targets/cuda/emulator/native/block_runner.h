// Runs one block at a time on one core. Each CUDA thread is a fiber that runs until it must wait.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "device_memory.h"
#include "fiber.h"
#include "kernel.h"
#include "race_detector.h"
#include "tensor_cores.h"

struct Launch {
  const Kernel* kernel;
  Dim3 grid, block;
  u32 dynamic_shared;
  void** arguments;
  const DeviceMemory* memory;
  int device;
  bool checked;
};

// Address space that costs memory only where it is touched.
class Reservation {
 public:
  Reservation() = default;
  Reservation(const Reservation&) = delete;
  ~Reservation() { munmap(start_, size_); }

  bool Ensure(size_t size) {
    if (size <= size_) return true;
    munmap(start_, size_);
    void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    size_ = mapping == MAP_FAILED ? 0 : size;
    start_ = static_cast<char*>(mapping);
    return size_ != 0;
  }

  char* start() const { return start_; }
  bool Holds(u64 address) const { return address - reinterpret_cast<u64>(start_) < size_; }

 private:
  char* start_ = nullptr;
  size_t size_ = 0;
};

class BlockRunner {
 public:
  // The runner whose fiber is running on this host thread.
  static inline thread_local BlockRunner* active __attribute__((tls_model("initial-exec")));

  Counts counts;
  std::string error;

  bool Prepare(const Launch& launch) {
    active = this;
    launch_ = launch;
    counts = {};
    error.clear();
    recent_ = {};
    const Kernel& kernel = *launch.kernel;
    shared_sizes_ = {0, launch.dynamic_shared};
    shared_sizes_.insert(shared_sizes_.end(), kernel.shared_sizes,
                         kernel.shared_sizes + kernel.shared_count);
    cell_shift_ = __builtin_ctz(kernel.narrowest_shared_access);
    first_cells_ = {0};
    for (u32 size : shared_sizes_)
      first_cells_.push_back(first_cells_.back() + (size >> cell_shift_) + 1);
    if (launch.checked) races_.Reset(first_cells_.back());
    fibers_.resize(launch.block.x * launch.block.y * launch.block.z);
    stack_bytes_ = (kernel.local_bytes + 63) / 64 * 64 + kStackBytes;
    if (stacks_.Ensure(fibers_.size() * stack_bytes_) &&
        shared_.Ensure((shared_sizes_.size() + 1) << kSlotBits))
      return true;
    error = "the host is out of memory";
    return false;
  }

  bool Run(Dim3 block_index) {
    Start(block_index);
    for (bool waiting = true; waiting;) {
      races_.PassBlockBarrier();
      for (size_t first = 0; first < fibers_.size(); first += 32) {
        if (!RunWarp(first, std::min(first + 32, fibers_.size()))) return false;
      }
      // As on a GPU, a thread that has exited counts as having arrived.
      waiting = false;
      poll_result_ = poll_, poll_ = {};
      for (Fiber& fiber : fibers_) {
        if (fiber.state == State::kAtBlockBarrier) fiber.state = State::kReady, waiting = true;
      }
    }
    return true;
  }

  // The rest is called from inside a fiber.

  void SyncBlock() { Suspend(State::kAtBlockBarrier); }

  Votes PollBlock(bool vote) {
    (vote ? poll_.yes : poll_.no)++;
    SyncBlock();
    return poll_result_;
  }

  void Multiply(Mma shape, u32* registers) {
    const u32 lane = current_->thread.laneid;
    for (int i = 0; i < 10; i++) factors_[i][lane] = registers[i];
    if (MeetWholeWarp(0)) {
      MultiplyMatrices(shape, factors_);
      memcpy(product_, factors_, sizeof product_);
    }
    for (int i = 0; i < 4; i++) registers[i] = product_[i][lane];
  }

  // Lane 8 * matrix + row names a row of 16 bytes, and each lane gets two elements of each matrix.
  void LoadMatrices(u32 address, u32 count, bool transposed, u32* registers) {
    const u32 lane = current_->thread.laneid, group = lane / 4, member = lane % 4;
    if (launch_.checked && lane < 8 * count && address % 16)
      Fault("misaligned shared read of 16 bytes");
    MeetWholeWarp(address);
    for (u32 matrix = 0; matrix < count; matrix++) {
      const u32* rows = exchange_.values + 8 * matrix;
      if (launch_.checked) CheckShared(rows[group] + 4 * member, 4, Access::kRead, nullptr);
      u16 pair[2];
      for (u32 i = 0; i < 2; i++) {
        const u32 at =
            transposed ? rows[2 * member + i] + 2 * group : rows[group] + 4 * member + 2 * i;
        memcpy(pair + i, shared_.start() + at, 2);
      }
      memcpy(registers + matrix, pair, 4);
    }
  }

  // The target reads as NaN until the wait that covers this copy.
  void CopyAsync(u32 target, u64 source, u32 size, u32 source_size) {
    if (source_size > size) Fault("cp.async reads %u bytes to fill %u", source_size, size);
    if (launch_.checked) {
      if (source_size && source % size) Fault("misaligned global read of %u bytes", size);
      if (source_size) CheckBounds(source, source_size, Access::kRead);
      CheckShared(target, size, Access::kWrite, nullptr);
      SetInFlight(target, size, true);
    }
    Copy& copy = current_->copies.emplace_back(Copy{target, size, current_->groups, {}});
    if (source_size) memcpy(copy.data, reinterpret_cast<char*>(source), source_size);
    memset(shared_.start() + target, kUnwritten, size);
    counts.global_read += source_size, counts.shared_written += size;
  }

  void CommitCopies() { current_->groups++; }

  void AwaitCopies(u32 groups_left) {
    std::vector<Copy>& copies = current_->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + groups_left < current_->groups; ++copy) {
      if (launch_.checked) {
        SetInFlight(copy->target, copy->size, false);
        CheckShared(copy->target, copy->size, Access::kWrite, nullptr);
      }
      memcpy(shared_.start() + copy->target, copy->data, copy->size);
    }
    copies.erase(copies.begin(), copy);
  }

  void SyncWarp(u32 mask) { Meet(State::kAtWarpBarrier, mask, 0); }

  const Exchange* Share(u32 mask, u32 value) {
    Meet(State::kAtExchange, mask, value);
    return &exchange_;
  }

  u32 ActiveLanes(u32 site) {
    current_->offer = site;
    Suspend(State::kAskingActiveLanes);
    return current_->mask;
  }

  [[noreturn]] void Exit() {
    Suspend(State::kDone);
    __builtin_unreachable();
  }

  [[noreturn]] __attribute__((format(printf, 2, 3))) void Fault(const char* format, ...) {
    char text[300];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    Report(text, *current_);
    Exit();
  }

  void CheckGlobal(u64 address, u32 size, Access access) {
    if (address % size) Fault("misaligned global %s of %u bytes", Verb(access), size);
    CheckBounds(address, size, access);
  }

  void CheckBounds(u64 address, u32 size, Access access) {
    if (address - recent_.start >= recent_.size) recent_ = FindGlobal(address);
    if (recent_.size == 0 || address - recent_.start + size > recent_.size) {
      Fault("global %s of %u bytes is out of bounds", Verb(access), size);
    }
  }

  void CheckShared(u32 address, u32 size, Access access, const void* new_value) {
    const u32 slot = address >> kSlotBits, offset = address - (slot << kSlotBits);
    if (address % size) Fault("misaligned shared %s of %u bytes", Verb(access), size);
    if (slot >= shared_sizes_.size() || offset + size > shared_sizes_[slot]) {
      Fault("shared %s of %u bytes is out of bounds", Verb(access), size);
    }
    if (access == Access::kAtomic) return;
    const u32 thread = Index(*current_), cell_bytes = 1u << cell_shift_;
    for (u32 at = 0; at < size; at += cell_bytes) {
      const size_t cell = first_cells_[slot] + ((offset + at) >> cell_shift_);
      if (races_.IsInFlight(cell)) {
        Fault("shared memory race: no wait between a cp.async and this %s of byte %u", Verb(access),
              offset + at);
      }
      const int other =
          access == Access::kRead
              ? races_.Read(cell, thread)
              : races_.Write(cell, thread,
                             !new_value ||
                                 memcmp(shared_.start() + address + at,
                                        static_cast<const char*>(new_value) + at, cell_bytes) != 0);
      if (other != RaceDetector::kNone) {
        Fault("shared memory race: no barrier between thread %d and this %s of byte %u", other,
              Verb(access), offset + at);
      }
    }
  }

  void GenericAccess(u64 address, u32 size, Access access, const void* new_value) {
    const bool reads = access == Access::kRead;
    if (shared_.Holds(address)) {
      (reads ? counts.shared_read : counts.shared_written) += size;
      const u32 offset = address - reinterpret_cast<u64>(shared_.start());
      if (launch_.checked) CheckShared(offset, size, access, new_value);
    } else if (!stacks_.Holds(address)) {
      (reads ? counts.global_read : counts.global_written) += size;
      if (launch_.checked) CheckGlobal(address, size, access);
    }
  }

 private:
  enum class State {
    kNew,
    kReady,
    kAskingActiveLanes,
    kAtExchange,
    kAtWarpBarrier,
    kAtBlockBarrier,
    kDone
  };

  struct Copy {
    u32 target, size, group;
    char data[16];
  };

  struct Fiber {
    Thread thread;
    State state;
    char* stack_top;
    void* stack_pointer;
    u32 mask, offer;
    std::vector<Copy> copies;
    u32 groups;
  };

  // Not a power of two, so that the stacks fall into different cache sets.
  static constexpr size_t kStackBytes = (256 << 10) + 9 * 64;

  static const char* Verb(Access access) { return access == Access::kRead ? "read" : "write"; }

  static void FiberMain() {
    BlockRunner& runner = *active;
    runner.launch_.kernel->run(runner.current_->thread, runner.launch_.arguments);
    runner.Exit();
  }

  u32 Index(const Fiber& fiber) const { return fiber.thread.warpid * 32 + fiber.thread.laneid; }

  void Start(Dim3 block_index) {
    for (size_t slot = 0; slot < shared_sizes_.size(); slot++) {
      memset(shared_.start() + (slot << kSlotBits), kUnwritten, shared_sizes_[slot]);
    }
    const Dim3 extent = launch_.block;
    Dim3 index{0, 0, 0};
    for (u32 i = 0; i < fibers_.size(); i++) {
      fibers_[i].thread = {index,  extent, block_index,     launch_.grid,
                           i % 32, i / 32, shared_.start(), &counts};
      fibers_[i].state = State::kNew;
      fibers_[i].copies.clear();
      fibers_[i].groups = 0;
      if (++index.x == extent.x) index.x = 0, index.y++;
      if (index.y == extent.y) index.y = 0, index.z++;
    }
    stacks_in_use_ = 0;
    races_.StartBlock();
  }

  void SetInFlight(u32 address, u32 size, bool flying) {
    const u32 slot = address >> kSlotBits, offset = address - (slot << kSlotBits);
    for (u32 at = 0; at < size; at += 1u << cell_shift_)
      races_.SetInFlight(first_cells_[slot] + ((offset + at) >> cell_shift_), flying);
  }

  // True in the lane that goes on first.
  bool MeetWholeWarp(u32 offer) {
    Meet(State::kAtExchange, ~0u, offer);
    if (exchange_.lanes != ~0u) Fault("a matrix instruction needs all 32 threads of its warp");
    return current_->thread.laneid == 0;
  }

  void Resume(Fiber& fiber) {
    const bool is_new = fiber.state == State::kNew;
    if (is_new) {
      fiber.stack_top = stacks_.start() + ++stacks_in_use_ * stack_bytes_;
      fiber.stack_pointer = StartingFrame(fiber.stack_top, FiberMain);
    }
    current_ = &fiber;
    emulator_switch_stack(&scheduler_, fiber.stack_pointer);
    // A thread that never waited hands its stack, still in cache, to the next.
    if (is_new && fiber.state == State::kDone) stacks_in_use_--;
  }

  void Suspend(State state) {
    current_->state = state;
    emulator_switch_stack(&current_->stack_pointer, scheduler_);
  }

  void Meet(State state, u32 mask, u32 offer) {
    if (!(mask >> current_->thread.laneid & 1)) Fault("the thread is not in its own warp mask");
    current_->mask = mask;
    current_->offer = offer;
    Suspend(state);
  }

  // Runs a warp until each of its threads has exited or is at the block's barrier.
  bool RunWarp(size_t first, size_t end) {
    races_.PassWarpBarrier();
    Fiber* const lanes = &fibers_[first];
    const u32 count = end - first;
    for (;;) {
      const Fiber* waiting = nullptr;
      for (u32 lane = 0; lane < count; lane++) {
        Fiber& fiber = lanes[lane];
        if (fiber.state <= State::kReady) Resume(fiber);
        if (!error.empty()) return false;
        if (fiber.state < State::kAtBlockBarrier) waiting = &fiber;
      }
      if (!waiting) return true;
      if (!AnswerActiveLanes(lanes, count) && !ReleaseMeetings(lanes, count)) {
        Report("deadlock: a warp instruction waits for threads that never reach it", *waiting);
        return false;
      }
    }
  }

  template <class Predicate>
  static u32 LanesWhere(const Fiber* lanes, u32 count, Predicate holds) {
    u32 mask = 0;
    for (u32 lane = 0; lane < count; lane++) mask |= u32(holds(lanes[lane])) << lane;
    return mask;
  }

  // Lanes that are stopped at the same `activemask` are taken to be converged.
  bool AnswerActiveLanes(Fiber* lanes, u32 count) {
    const auto is_asking = [](const Fiber& f) { return f.state == State::kAskingActiveLanes; };
    const Fiber* asker = std::find_if(lanes, lanes + count, is_asking);
    if (asker == lanes + count) return false;
    const u32 together = LanesWhere(
        lanes, count, [&](const Fiber& f) { return is_asking(f) && f.offer == asker->offer; });
    for (u32 lane = 0; lane < count; lane++) {
      if (together >> lane & 1) lanes[lane].mask = together, lanes[lane].state = State::kReady;
    }
    return true;
  }

  bool ReleaseMeetings(Fiber* lanes, u32 count) {
    const u32 alive =
        LanesWhere(lanes, count, [](const Fiber& f) { return f.state != State::kDone; });
    exchange_.lanes = 0;
    for (u32 lane = 0; lane < count; lane++) {
      const State state = lanes[lane].state;
      if (state != State::kAtExchange && state != State::kAtWarpBarrier) continue;
      const u32 mask = lanes[lane].mask, needed = mask & alive;
      const u32 arrived = LanesWhere(
          lanes, count, [&](const Fiber& f) { return f.state == state && f.mask == mask; });
      if (needed & ~arrived) continue;
      for (u32 member = 0; member < count; member++) {
        if (!(needed >> member & 1)) continue;
        exchange_.values[member] = lanes[member].offer;
        lanes[member].state = State::kReady;
      }
      exchange_.lanes |= needed;
      if (state == State::kAtWarpBarrier) races_.PassWarpBarrier();
    }
    return exchange_.lanes != 0;
  }

  Range FindGlobal(u64 address) const {
    const Kernel& kernel = *launch_.kernel;
    for (u32 i = 0; i < kernel.table_count; i++) {
      if (address - kernel.tables[i].start < kernel.tables[i].size) return kernel.tables[i];
    }
    return launch_.memory->Find(launch_.device, address);
  }

  void Report(const char* problem, const Fiber& fiber) {
    const Dim3 block = fiber.thread.ctaid;
    char text[400];
    snprintf(text, sizeof text, "%s, in block (%u, %u, %u), thread %u", problem, block.x, block.y,
             block.z, Index(fiber));
    error = text;
  }

  Launch launch_;
  std::vector<Fiber> fibers_;
  Fiber* current_ = nullptr;
  void* scheduler_ = nullptr;
  Reservation stacks_, shared_;
  size_t stack_bytes_ = 0, stacks_in_use_ = 0;
  std::vector<u32> shared_sizes_;
  std::vector<size_t> first_cells_;
  int cell_shift_ = 0;
  RaceDetector races_;
  Range recent_{};
  Exchange exchange_{};
  Votes poll_{}, poll_result_{};
  Row factors_[10], product_[4];
};
