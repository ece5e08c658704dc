// One of a state's tensors, in the memory of its device. A part of model.cc.
//
// On the CPU, the part that was never written takes no room. On a GPU, the context must be current.

#pragma once

#include <cstring>

#include "driver.h"
#include "tensors.h"
#include "weights.h"

namespace tvmp {

class StateTensor {
 public:
  // It holds zeros.
  StateTensor(const std::string& dtype, const std::vector<int64_t>& shape, DLDevice device)
      : dtype_(dtype), shape_(shape), bytes_(ByteSize(dtype, shape)) {
    if (device.device_type == kDLCUDA) {
      tensor_ = Empty({dtype, shape, nullptr}, device);
      Clear();
      return;
    }
    if (!(pages_ = Mapped(std::max<size_t>(bytes_, 1)))) {
      throw DeviceError("this machine has no room for a state.\nGive it smaller sizes.");
    }
    // With huge pages, the first position of each head would bring in its whole capacity.
    madvise(pages_.get(), bytes_, MADV_NOHUGEPAGE);
    tensor_ = Borrowing({dtype, shape, pages_.get()}, device);
  }

  const ffi::Tensor& tensor() const { return tensor_; }
  const std::vector<int64_t>& shape() const { return shape_; }

  Tensor Read() const { return Downloaded(tensor_); }

  void Write(const void* data) {
    Upload({dtype_, shape_, data}, tensor_.device(), tensor_);
    Finish();
  }

  void Clear() {
    if (bytes_ == 0) return;
    if (!pages_) {
      cuda::Call("cuMemsetD8Async", start(), uint8_t{0}, bytes_, nullptr);
    } else if (bytes_ <= kPieceBytes || madvise(start(), bytes_, MADV_DONTNEED) != 0) {
      std::memset(start(), 0, bytes_);
    }
    Finish();
  }

  // If this tensor `is_clear`, zeros need not be copied. `Finish` must follow.
  void CopyBytes(const StateTensor& source, size_t from, size_t to, size_t size, bool is_clear) {
    if (!pages_) {
      return cuda::Call("cuMemcpyDtoDAsync_v2", start() + to, source.start() + from, size, nullptr);
    }
    for (size_t done = 0; done < size; done += kPieceBytes) {
      const size_t count = std::min(kPieceBytes, size - done);
      const char* piece = source.start() + from + done;
      const bool is_zeros = piece[0] == 0 && std::memcmp(piece, piece + 1, count - 1) == 0;
      if (!(is_clear && is_zeros)) std::memcpy(start() + to + done, piece, count);
    }
  }

  // Calls run in streams of their own, so they may start only after this.
  void Finish() const {
    if (!pages_) cuda::Call("cuStreamSynchronize", nullptr);
  }

 private:
  static constexpr size_t kPieceBytes = 64 << 10;

  char* start() const { return static_cast<char*>(tensor_.data_ptr()); }

  std::string dtype_;
  std::vector<int64_t> shape_;
  size_t bytes_;
  Memory pages_;
  ffi::Tensor tensor_;
};

}  // namespace tvmp
