// Memory for the weights that a CPU library derives from the stored ones when it is loaded.
// pipeline/runtime/weights.py explains them, and shares the same files.

#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>

#include "machine.h"
#include "tvmp.h"

namespace tvmp {

using Memory = std::shared_ptr<char>;
// Fills memory with the derived weights.
using Derive = std::function<void(char*)>;

// Of a file, or without one of fresh pages. Null if it cannot be had.
inline Memory Mapped(size_t size, int file = -1) {
  const int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_PRIVATE;
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
  if (start == MAP_FAILED) return nullptr;
  return Memory(static_cast<char*>(start), [size](char* pages) { munmap(pages, size); });
}

inline Memory PrivateWeights(size_t size, const Derive& derive) {
  Memory memory = Mapped(size);
  if (!memory) throw DeviceError("this machine is out of memory.\nFree some.");
  madvise(memory.get(), size, MADV_HUGEPAGE);  // They stream from memory, like the stored ones.
  derive(memory.get());
  return memory;
}

class OpenFile {
 public:
  explicit OpenFile(const std::filesystem::path& path)
      : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {}
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() {
    if (descriptor >= 0) close(descriptor);
  }
  bool Lock(int operation) const { return flock(descriptor, operation) == 0; }

  const int descriptor;
};

// Two checksums. The cache is a folder of the user's choice, whose weights/ may have other files.
inline bool IsKey(const std::string& name) {
  constexpr size_t kDigits = 64;
  constexpr char kHex[] = "0123456789abcdef";
  return name.size() == 2 * kDigits + 1 && name[kDigits] == '-' &&
         name.find_first_not_of(kHex) == kDigits && name.find_last_not_of(kHex) == kDigits;
}

// Mapped from a file that all processes with this model share. Null if the cache has no room or
// cannot be written. A mapping keeps its file's lock, so a file without one is removed.
inline Memory SharedWeights(const std::string& key, size_t size, const Derive& derive) {
  namespace fs = std::filesystem;
  if (CacheFolder().empty()) return nullptr;
  const fs::path path = fs::path(CacheFolder()) / "weights" / key;
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  const OpenFile folder(path.parent_path());
  if (!folder.Lock(LOCK_EX)) return nullptr;
  // Closing would not unlock it, if a child has it too.
  const std::shared_ptr<void> unlocking(nullptr, [&](void*) { folder.Lock(LOCK_UN); });
  for (fs::directory_iterator other(path.parent_path(), error), end; !error && other != end;
       other.increment(error)) {
    const fs::path& found = other->path();
    if (IsKey(found.filename()) && OpenFile(found).Lock(LOCK_EX | LOCK_NB)) unlink(found.c_str());
  }
  if (!fs::exists(path, error)) {
    const Memory own = PrivateWeights(size, derive);
    if (!std::ofstream(path, std::ios::binary).write(own.get(), size).flush()) {
      fs::remove(path, error);
    }
  }
  const OpenFile file(path);
  if (fs::file_size(path, error) != size || !file.Lock(LOCK_SH)) return nullptr;
  return Mapped(size, file.descriptor);
}

}  // namespace tvmp
