// What one call at a time uses to run plans: memory that all shapes share, graphs, and a stream.
//
// A call may return before its work is done. The next one's work is ordered behind it.
#pragma once

#include <cstring>
#include <map>
#include <optional>

#include "../buffers.h"
#include "graphs.h"

namespace tvmp {

// Where the caller has an input, or wants an output.
struct Location {
  CUdeviceptr address;
  bool is_on_host;
};

struct Call {
  // Without one, it runs in the lane's own, side by side with other threads' calls.
  std::optional<CUstream> stream;
  bool waits;
  // The inputs' and then the outputs'.
  std::vector<Location> locations;
};

// A pinned word, in which the GPU leaves the number of a check that failed, counted from 1.
class Report {
 public:
  CUdeviceptr address() const { return word_.address(); }

  void Open() {
    if (word_.capacity() > 0) return;
    word_.Reserve(sizeof(int32_t));
    *word() = 0;
  }

  int Take() {
    const bool is_set = word() && __atomic_load_n(word(), __ATOMIC_RELAXED);
    return is_set ? __atomic_exchange_n(word(), 0, __ATOMIC_ACQ_REL) : 0;
  }

 private:
  int32_t* word() const { return reinterpret_cast<int32_t*>(word_.data()); }

  Buffer word_{Buffer::kPinned};
};

struct Outcome {
  // The number of a check that failed while the call waited, or 0.
  int failed_check = 0;
  // Whether it stopped at sizes that the plan did not expect. It has then written no output.
  bool has_left_plan = false;
};

class Lane {
 public:
  Lane() = default;
  Lane(const Lane&) = delete;
  ~Lane() {
    if (is_running_) TVMP_TRY(cuEventSynchronize, done_);
    for (const CUevent event : {done_, uploaded_}) {
      if (event) TVMP_TRY(cuEventDestroy, event);
    }
    if (own_stream_) TVMP_TRY(cuStreamDestroy, own_stream_);
  }

  Graphs& graphs() { return graphs_; }

  // If the call does not wait, a failed check is left in `late_report`.
  Outcome Run(const ffi::ObjectPtr<Plan>& plan, const Call& call, bool is_new,
              CUdeviceptr late_report) {
    Begin(call);
    try {
      if (plan->has_checks) report_.Open();
      Place(*plan, call, call.waits ? report_.address() : late_report);
      CopyInputs(*plan, call);
      for (const Stretch& stretch : plan->stretches) {
        graphs_.Launch(plan, stretch, bases_, is_new, stream_);
        if (stretch.expected.empty()) continue;
        const bool holds = HasExpectedSizes(stretch);
        if (const int failed = report_.Take()) return {failed};
        if (!holds) return {0, true};
      }
      return {Deliver(*plan, call)};
    } catch (const ffi::Error&) {
      // Nothing that was launched may go on using the caller's tensors.
      TVMP_TRY(cuStreamSynchronize, stream_);
      is_running_ = is_uploading_ = false;
      report_.Take();
      throw;
    }
  }

  void Finish() {
    if (is_running_) TVMP_CALL(cuEventSynchronize, done_);
    is_running_ = false;
  }

 private:
  // Vector kernels assume that every tensor starts on this boundary.
  static constexpr size_t kTensorAlignment = 64;

  static size_t BytesAt(const Plan& plan, size_t position) {
    const size_t inputs = plan.input_bytes.size();
    return position < inputs ? plan.input_bytes[position] : plan.results[position - inputs].bytes;
  }

  void Begin(const Call& call) {
    if (!own_stream_) {
      if (!done_) TVMP_CALL(cuEventCreate, &done_, CU_EVENT_DISABLE_TIMING);
      if (!uploaded_) TVMP_CALL(cuEventCreate, &uploaded_, CU_EVENT_DISABLE_TIMING);
      TVMP_CALL(cuStreamCreate, &own_stream_, CU_STREAM_NON_BLOCKING);
    }
    const CUstream stream = call.stream.value_or(own_stream_);
    // One handle stands for each thread's own default stream.
    if (is_running_ && (stream != stream_ || stream == CU_STREAM_PER_THREAD)) {
      TVMP_CALL(cuStreamWaitEvent, stream, done_, 0);
    }
    stream_ = stream;
  }

  void Wait() {
    TVMP_CALL(cuStreamSynchronize, stream_);
    is_running_ = is_uploading_ = false;
  }

  // Whether an output is one of the inputs, and is wanted where that is, as a state's next value
  // is.
  static bool StaysInPlace(const Plan& plan, const Call& call, size_t output) {
    const size_t inputs = plan.input_bytes.size();
    const size_t input = plan.results[output - inputs].address.base - kFirstInput;
    return input < inputs && call.locations[input].address == call.locations[output].address;
  }

  // Whether kernels can use the caller's memory where it is, for the whole of the call.
  static bool CanBeLent(const Plan& plan, const Call& call, size_t position) {
    const auto [start, is_on_host] = call.locations[position];
    if (is_on_host || start % kTensorAlignment != 0) return false;
    // If the sizes differ, the call is made again, and an output may be in an input's place.
    if (position >= plan.input_bytes.size()) {
      return !plan.reads_sizes() || StaysInPlace(plan, call, position);
    }
    for (size_t i = plan.input_bytes.size(); i < call.locations.size(); i++) {
      const CUdeviceptr output = call.locations[i].address;
      const bool overlaps =
          output < start + BytesAt(plan, position) && start < output + BytesAt(plan, i);
      if (overlaps && !StaysInPlace(plan, call, i)) return false;
    }
    return true;
  }

  // The inputs and outputs that are not lent follow the arena.
  void Place(const Plan& plan, const Call& call, CUdeviceptr last_report) {
    bases_ = {0, 0, report_.address(), last_report};
    staged_.clear();
    size_t bytes = plan.arena_bytes;
    for (size_t i = 0; i < call.locations.size(); i++) {
      const bool is_lent = CanBeLent(plan, call, i);
      bases_.push_back(is_lent ? call.locations[i].address : bytes);
      if (!is_lent) staged_.push_back(i), bytes += Padded(BytesAt(plan, i));
    }
    if (bytes > memory_.capacity()) Finish(), memory_.Reserve(bytes);
    bases_[kArena] = memory_.address();
    for (const size_t i : staged_) bases_[kFirstInput + i] += memory_.address();
    for (const Scratch& scratch : plan.scratches) {
      Buffer& buffer = scratches_[scratch];
      if (buffer.capacity() == 0) {
        buffer.Reserve(scratch.bytes);
        TVMP_CALL(cuMemsetD8Async, buffer.address(), 0, scratch.zeroed, stream_);
      }
      bases_.push_back(buffer.address());
    }
  }

  // Of the locations from `first` up to `end` that are on the host.
  static size_t HostBytes(const Plan& plan, const Call& call, size_t first, size_t end) {
    size_t bytes = 0;
    for (size_t i = first; i < end; i++) {
      if (call.locations[i].is_on_host) bytes += Padded(BytesAt(plan, i));
    }
    return bytes;
  }

  void CopyInputs(const Plan& plan, const Call& call) {
    const size_t count = plan.input_bytes.size(), from_host = HostBytes(plan, call, 0, count);
    if (from_host > 0 && is_uploading_) TVMP_CALL(cuEventSynchronize, uploaded_);
    uploads_.Reserve(from_host);
    char* pinned = uploads_.data();
    for (const size_t i : staged_) {
      const size_t bytes = BytesAt(plan, i);
      if (i >= count || bytes == 0) continue;
      const auto [source, is_on_host] = call.locations[i];
      if (is_on_host) {
        std::memcpy(pinned, reinterpret_cast<const void*>(source), bytes);
        TVMP_CALL(cuMemcpyHtoDAsync, bases_[kFirstInput + i], pinned, bytes, stream_);
        pinned += Padded(bytes);
      } else {
        TVMP_CALL(cuMemcpyDtoDAsync, bases_[kFirstInput + i], source, bytes, stream_);
      }
    }
    if (from_host > 0 && !call.waits) {
      TVMP_CALL(cuEventRecord, uploaded_, stream_);
      is_uploading_ = true;
    }
  }

  bool HasExpectedSizes(const Stretch& stretch) {
    const size_t bytes = stretch.expected.size() * sizeof(int64_t);
    downloads_.Reserve(bytes);
    TVMP_CALL(cuMemcpyDtoHAsync, downloads_.data(), stretch.sizes.In(bases_), bytes, stream_);
    Wait();
    return std::memcmp(downloads_.data(), stretch.expected.data(), bytes) == 0;
  }

  // Returns the number of a check that failed, if the call waits and one did.
  int Deliver(const Plan& plan, const Call& call) {
    const size_t first = plan.input_bytes.size(), end = call.locations.size();
    downloads_.Reserve(HostBytes(plan, call, first, end));
    char* pinned = downloads_.data();
    for (size_t i = first; i < end; i++) {
      const auto [target, is_on_host] = call.locations[i];
      const CUdeviceptr source = plan.results[i - first].address.In(bases_);
      const size_t bytes = BytesAt(plan, i);
      if (bytes > 0 && is_on_host) {
        TVMP_CALL(cuMemcpyDtoHAsync, pinned, source, bytes, stream_);
        pinned += Padded(bytes);
      } else if (bytes > 0 && source != target) {
        TVMP_CALL(cuMemcpyDtoDAsync, target, source, bytes, stream_);
      }
    }
    if (!call.waits) {
      TVMP_CALL(cuEventRecord, done_, stream_);
      return is_running_ = true, 0;
    }
    Wait();
    if (const int failed = report_.Take()) return failed;
    pinned = downloads_.data();
    for (size_t i = first; i < end; i++) {
      const auto [target, is_on_host] = call.locations[i];
      if (!is_on_host || BytesAt(plan, i) == 0) continue;
      std::memcpy(reinterpret_cast<void*>(target), pinned, BytesAt(plan, i));
      pinned += Padded(BytesAt(plan, i));
    }
    return 0;
  }

  Buffer memory_, uploads_{Buffer::kPinned}, downloads_{Buffer::kPinned};
  std::map<Scratch, Buffer> scratches_;
  Report report_;
  Graphs graphs_;  // They go before the memory that they use.
  CUstream own_stream_ = nullptr, stream_ = nullptr;
  CUevent done_ = nullptr, uploaded_ = nullptr;
  bool is_running_ = false, is_uploading_ = false;
  // Of the call that is being made.
  Bases bases_;
  std::vector<size_t> staged_;
};

}  // namespace tvmp
