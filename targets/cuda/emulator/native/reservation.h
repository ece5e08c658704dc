// Address space that costs memory only where it is touched.
#pragma once

#include <sys/mman.h>

#include "warp.h"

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
