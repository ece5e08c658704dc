// The thread pool that is linked into every CPU library, in place of TVM's.
//
// TVM's pool belongs to the calling thread, ignores a request for more threads, and pins its caller
// to one core. This one belongs to a model, and pins nothing. It needs only the C library.
//
// Concurrent callers share it. Each counts as one of its threads, and the workers that this leaves
// room for are dealt out among their launches.

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <utility>

namespace {

// As in TVM's c_backend_api.h.
struct ParallelEnvironment {
  void* sync_handle;
  int32_t task_count;
};
using Task = int (*)(int index, ParallelEnvironment* environment, void* closure);

// Each thread starts on its own run of tasks, and so meets the data that it left in its cache. Then
// it takes the others', one at a time, so that one that is descheduled holds up only a small share.
constexpr int kTasksPerThread = 16;
// Long enough to bridge the gap between two calls, short enough to leave an idle core free.
constexpr int64_t kSpinNanoseconds = 200'000;
// Inside a call, work is sure to come, and a virtual core that halts can take this long to wake.
constexpr int64_t kSpinNanosecondsInCall = 5'000'000;
// More concurrent launches than this run on their callers' threads alone.
constexpr int kMostLaunches = 32;
// How long a worker whose core a caller has taken sleeps, before it looks again.
constexpr timespec kStandDown{0, 500'000};
// A worker leaves its caller's core at most this often, since there may be no better one.
constexpr int64_t kNanosecondsBetweenMoves = 20'000'000;

int64_t Now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// On a busy machine, Linux wakes a thread on its waker's core, and may leave it there for seconds.
void LeaveCore(int core) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed, afterwards;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) != 0) return;
  // The application may have chosen its cores meanwhile.
  if (sched_getaffinity(0, sizeof afterwards, &afterwards) == 0 &&
      CPU_EQUAL(&afterwards, &others)) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
}

// A counter that threads can wait on: they spin briefly, and then sleep.
class Signal {
 public:
  uint32_t Read() const { return value_.load(); }

  void Advance() {
    value_.fetch_add(1);
    if (sleepers_.load() > 0) syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX, 0, 0, 0);
  }

  void WaitPast(uint32_t seen, const std::atomic<int>& calls) {
    const int64_t start = Now();
    for (int64_t waited = 0; waited < (calls > 0 ? kSpinNanosecondsInCall : kSpinNanoseconds);) {
      for (int i = 0; i < 32; i++) {
        if (Read() != seen) return;
        Relax();
      }
      // The thread that we are waiting for may need this very core.
      if ((waited = Now() - start) > kSpinNanoseconds) sched_yield();
    }
    sleepers_.fetch_add(1);
    while (Read() == seen) syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, seen, 0, 0, 0);
    sleepers_.fetch_sub(1);
  }

 private:
  alignas(64) std::atomic<uint32_t> value_{0};
  std::atomic<int> sleepers_{0};
};

int RunAlone(Task task, void* closure) {
  ParallelEnvironment environment{nullptr, 1};
  return task(0, &environment, closure);
}

// A thread's part of a launch.
struct alignas(64) Share {
  std::atomic<int> unclaimed{0};
  int end = 0;
};

// One parallel loop at a time, from whichever caller holds it.
class Launch {
 public:
  Launch(Share* shares, int threads) : shares_(shares), threads_(threads) {
    for (int i = 0; i < threads; i++) new (&shares_[i]) Share;
  }

  // `jobs` is the number of iterations that the tasks divide, or 0 if it is not known.
  void Open(Task task, void* closure, int64_t jobs) {
    task_ = task;
    closure_ = closure;
    const int most = kTasksPerThread * threads_;
    // TVM gives each task the same number of iterations, so more tasks than this would be empty.
    task_count_ = jobs > 0 ? static_cast<int>(DivideUp(jobs, DivideUp(jobs, most))) : most;
    // The shares publish these. Stronger stores would each wait for a line from another core.
    failed_.store(false, std::memory_order_relaxed);
    unfinished_.store(task_count_, std::memory_order_relaxed);
    earlier_launches_ = finished_.Read();
    for (int i = 0; i < threads_; i++) {
      shares_[i].end = static_cast<int>(DivideUp(int64_t{task_count_} * (i + 1), threads_));
      const int left = shares_[i].end - (i ? shares_[i - 1].end : 0);
      shares_[i].unclaimed.store(left, std::memory_order_release);
    }
  }

  // A claimed task keeps its launch from finishing, so the job's fields are stable while it runs.
  void RunTasks(int place) {
    int done = 0;
    for (int i = 0; i < threads_; i++) {
      Share& share = shares_[(place + i) % threads_];
      for (int left = share.unclaimed; left > 0;) {
        if (!share.unclaimed.compare_exchange_weak(left, left - 1)) continue;
        ParallelEnvironment environment{nullptr, task_count_};
        if (task_(share.end - left, &environment, closure_) != 0) failed_ = true;
        done++;
        left = share.unclaimed;
      }
    }
    if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.Advance();
  }

  // Waits for the tasks that workers have claimed. Returns whether all of them succeeded.
  bool Finish(const std::atomic<int>& calls) {
    finished_.WaitPast(earlier_launches_, calls);
    return !failed_;
  }

 private:
  Share* const shares_;
  const int threads_;
  Task task_ = nullptr;
  void* closure_ = nullptr;
  int task_count_ = 0;
  uint32_t earlier_launches_ = 0;
  std::atomic<bool> failed_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  Signal finished_;
};

class Pool {
 public:
  // With its launches, their shares and its workers' handles, which follow it in memory.
  static size_t Bytes(int threads) {
    const size_t launches = LaunchCount(threads) * (sizeof(Launch) + threads * sizeof(Share));
    return sizeof(Pool) + launches + DivideUp(threads * sizeof(pthread_t), 64) * 64;
  }

  explicit Pool(int threads) : threads_(threads), launches_(reinterpret_cast<Launch*>(this + 1)) {
    auto* shares = reinterpret_cast<Share*>(launches_ + LaunchCount(threads));
    for (int i = 0; i < LaunchCount(threads); i++, shares += threads) {
      new (&launches_[i]) Launch(shares, threads);
    }
    workers_ = reinterpret_cast<pthread_t*>(shares);
    // Signals are the application's; its own threads should receive them.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (; worker_count_ + 1 < threads; worker_count_++) {
      if (pthread_create(&workers_[worker_count_], nullptr, Serve, this) != 0) break;
      pthread_setname_np(workers_[worker_count_], "tvm-pipeline");
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  ~Pool() {
    if (getpid() != owner_) return;  // A forked child has none of the workers.
    stopping_ = true;
    posted_.Advance();
    for (int i = 0; i < worker_count_; i++) pthread_join(workers_[i], nullptr);
  }

  int Run(Task task, void* closure, int64_t jobs) {
    if (worker_count_ == 0 || jobs == 1) return RunAlone(task, closure);
    const int slot = ++callers_ < threads_ ? TakeSlot() : -1;
    // An error is recorded in the thread that met it. Meet it again here, where it can be read.
    const bool is_done = slot >= 0 && RunTogether(slot, task, closure, jobs);
    const int status = is_done ? 0 : RunAlone(task, closure);
    callers_--;
    return status;
  }

  void CountCall(int change) { calls_.fetch_add(change, std::memory_order_relaxed); }

 private:
  static int LaunchCount(int threads) { return std::min(threads, kMostLaunches); }

  int TakeSlot() {
    for (int slot = 0; slot < LaunchCount(threads_); slot++) {
      if (!(taken_.fetch_or(1u << slot) >> slot & 1)) return slot;
    }
    return -1;
  }

  bool RunTogether(int slot, Task task, void* closure, int64_t jobs) {
    Launch& launch = launches_[slot];
    launch.Open(task, closure, jobs);
    callers_core_.store(sched_getcpu(), std::memory_order_relaxed);
    posted_.Advance();
    launch.RunTasks(0);
    const bool has_succeeded = launch.Finish(calls_);
    taken_.fetch_and(~(1u << slot));
    return has_succeeded;
  }

  static void* Serve(void* self) {
    auto* pool = static_cast<Pool*>(self);
    const int place = ++pool->started_;
    for (int64_t next_move = 0;;) {
      const uint32_t seen = pool->posted_.Read();
      if (pool->stopping_) return nullptr;
      if (place + pool->callers_ > pool->threads_) {
        nanosleep(&kStandDown, nullptr);
        continue;
      }
      const int core = sched_getcpu();
      if (core == pool->callers_core_.load(std::memory_order_relaxed) && Now() >= next_move) {
        LeaveCore(core);
        next_move = Now() + kNanosecondsBetweenMoves;
      }
      pool->Help(place);
      pool->posted_.WaitPast(seen, pool->calls_);
    }
  }

  // Workers start at different launches, and each goes on to the others.
  void Help(int place) {
    int slots[kMostLaunches], count = 0;
    for (uint32_t left = taken_; left; left &= left - 1) slots[count++] = __builtin_ctz(left);
    for (int i = 0; i < count; i++) launches_[slots[(place + i) % count]].RunTasks(place);
  }

  const int threads_;
  Launch* const launches_;
  pthread_t* workers_;
  int worker_count_ = 0;
  const pid_t owner_ = getpid();
  std::atomic<bool> stopping_{false};
  std::atomic<int> started_{0};
  // The callers that are inside a parallel loop, and a bit for each launch that one of them holds.
  alignas(64) std::atomic<int> callers_{0};
  std::atomic<uint32_t> taken_{0};
  // Of the latest launch.
  std::atomic<int> callers_core_{-1};
  alignas(64) std::atomic<int> calls_{0};
  Signal posted_;
};

thread_local Pool* current_pool = nullptr;
thread_local int64_t expected_jobs = 0;

int RunInParallel(Task task, void* closure, int /*requested_tasks*/) {
  const int64_t jobs = std::exchange(expected_jobs, 0);
  return current_pool ? current_pool->Run(task, closure, jobs) : RunAlone(task, closure);
}

}  // namespace

extern "C" {

// Kernels launch through this pointer. It is hidden, so that TVM's loader cannot overwrite it.
__attribute__((visibility("hidden"))) int (*__TVMBackendParallelLaunch)(Task, void*,
                                                                        int) = RunInParallel;

// A kernel says how many iterations its next launch has.
__attribute__((visibility("hidden"))) int tvmp_expect_jobs(int64_t count) {
  expected_jobs = count;
  return 0;
}

// Tells the runtime that this library's kernels take tensors at any address.
extern const bool tvmp_takes_unaligned_tensors = true;

// Without the memory for one, there is no pool, and calls use their own thread.
void* tvmp_pool_create(int threads) {
  threads = std::max(threads, 1);
  void* memory = aligned_alloc(alignof(Pool), Pool::Bytes(threads));
  return memory ? new (memory) Pool(threads) : nullptr;
}

void tvmp_pool_destroy(void* pool) {
  if (pool) static_cast<Pool*>(pool)->~Pool();
  free(pool);
}

// Chooses the pool for the calling thread's next calls. With none, they use that thread alone.
void tvmp_pool_use(void* pool) {
  if (current_pool) current_pool->CountCall(-1);
  current_pool = static_cast<Pool*>(pool);
  if (current_pool) current_pool->CountCall(1);
}
}
