// The offsets are those of PKWARE's APPNOTE.TXT, section 4.3.

#include "archive.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "inflate.h"
#include "tvmp.h"

namespace tvmp {
namespace {

constexpr std::string_view kEntry = "PK\1\2", kLocalHeader = "PK\3\4", kEnd = "PK\5\6",
                           kZip64Locator = "PK\6\7";
constexpr uint64_t kEntryBytes = 46, kLocalHeaderBytes = 30, kEndBytes = 22, kLocatorBytes = 20;
// A 32-bit field with this value is continued in the extra field for zip64.
constexpr uint64_t kInZip64 = 0xFFFFFFFF, kZip64Field = 1;
constexpr uint64_t kStored = 0, kDeflated = 8;

// Like mmap, it starts on a page and gives MAP_FAILED. A file that has shrunk ends in zeros.
void* Copy(int descriptor, size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // With large pages, weights stream from memory faster.
  if (start != MAP_FAILED) madvise(start, size, MADV_HUGEPAGE);
  for (size_t done = 0; start != MAP_FAILED && done < size;) {
    const ssize_t count = pread(descriptor, static_cast<char*>(start) + done, size - done, done);
    if (count == 0) break;
    if (count > 0) {
      done += count;
    } else if (errno != EINTR) {
      munmap(start, size);
      return MAP_FAILED;
    }
  }
  return start;
}

}  // namespace

Archive::Archive(const std::string& path, bool is_mapped) : path_(path) {
  Open(is_mapped);
  ReadDirectory();
}

const Archive::Member& Archive::Find(const std::string& name) const {
  const auto found = members_.find(name);
  if (found == members_.end()) RefuseAsDamaged("it has no " + name);
  return found->second;
}

void Archive::Release(const std::string& name) const {
  const auto found = members_.find(name);
  if (found == members_.end()) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const auto start = reinterpret_cast<uintptr_t>(found->second.content.data());
  const uintptr_t first = (start + page - 1) / page * page;
  const uintptr_t end = (start + found->second.content.size()) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

void Archive::RefuseAsDamaged(const std::string& evidence) const {
  throw ArtifactError(path_ + " is damaged, or is not a .tvmp artifact: " + evidence +
                      ".\nCopy or compile it again.");
}

void Archive::Open(bool is_mapped) {
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  struct stat status = {};
  const bool is_open = descriptor >= 0 && fstat(descriptor, &status) == 0;
  const size_t size = status.st_size;
  void* start = MAP_FAILED;
  if (is_open) {
    start = is_mapped ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0)
                      : Copy(descriptor, size);
  }
  const int cause = S_ISDIR(status.st_mode) ? EISDIR : errno;
  if (descriptor >= 0) close(descriptor);
  if (is_open && size == 0) RefuseAsDamaged("it is empty");
  if (start == MAP_FAILED) {
    throw ArtifactError("cannot read " + path_ + ": " + std::strerror(cause) +
                        ".\nCheck the path.");
  }
  mapping_.reset(start, [size](void* address) { munmap(address, size); });
  file_ = {static_cast<const char*>(start), size};
}

void Archive::ReadDirectory() {
  const size_t end = file_.rfind(kEnd);
  if (end == std::string_view::npos || file_.size() - end < kEndBytes) {
    RefuseAsDamaged("its end is missing");
  }
  uint64_t count = Number(end + 10, 2), at = Number(end + 16, 4);
  if (end >= kLocatorBytes && Bytes(end - kLocatorBytes, 4) == kZip64Locator) {
    const uint64_t record = Number(end - kLocatorBytes + 8, 8);
    count = Number(record + 32, 8);
    at = Number(record + 48, 8);
  }
  while (count-- > 0) at = ReadEntry(at);
}

uint64_t Archive::ReadEntry(uint64_t at) {
  if (Bytes(at, 4) != kEntry) RefuseAsDamaged("its directory is broken");
  const std::string name(Bytes(at + kEntryBytes, Number(at + 28, 2)));
  const uint64_t method = Number(at + 10, 2);
  if (method != kStored && method != kDeflated)
    RefuseAsDamaged(name + " is compressed in an unknown way");
  uint64_t size = Number(at + 24, 4), stored = Number(at + 20, 4), header = Number(at + 42, 4);
  const uint64_t extra = at + kEntryBytes + name.size(), extra_end = extra + Number(at + 30, 2);
  for (uint64_t field = extra; field < extra_end; field += 4 + Number(field + 2, 2)) {
    if (Number(field, 2) != kZip64Field) continue;
    uint64_t next = field + 4;
    for (uint64_t* value : {&size, &stored, &header}) {
      if (*value == kInZip64) *value = Number(next, 8), next += 8;
    }
  }
  if (Bytes(header, 4) != kLocalHeader) RefuseAsDamaged("the header of " + name + " is broken");
  const uint64_t start =
      header + kLocalHeaderBytes + Number(header + 26, 2) + Number(header + 28, 2);
  std::string_view content = Bytes(start, method == kStored ? size : stored);
  if (method == kDeflated) {
    auto inflated = Inflated(content, size);
    if (!inflated) RefuseAsDamaged(name + " cannot be decompressed");
    content = inflated_.emplace_back(std::move(*inflated));
  }
  members_[name] = {content, static_cast<uint32_t>(Number(at + 16, 4))};
  return extra_end + Number(at + 32, 2);
}

std::string_view Archive::Bytes(uint64_t at, uint64_t count) const {
  if (at > file_.size() || count > file_.size() - at) RefuseAsDamaged("it ends too soon");
  return file_.substr(at, count);
}

uint64_t Archive::Number(uint64_t at, int bytes) const {
  uint64_t value = 0;  // Zip files and both supported processors are little-endian.
  std::memcpy(&value, Bytes(at, bytes).data(), bytes);
  return value;
}

}  // namespace tvmp
