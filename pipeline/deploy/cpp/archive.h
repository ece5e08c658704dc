// An uncompressed zip file, mapped into memory.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace tvmp {

class Archive {
 public:
  struct Member {
    std::string_view content;
    uint32_t crc;
  };

  explicit Archive(const std::string& path);

  const Member& Find(const std::string& name) const;

  [[noreturn]] void RefuseAsDamaged(const std::string& evidence) const;

 private:
  void Map();
  void ReadDirectory();
  // Returns where the next entry starts.
  uint64_t ReadEntry(uint64_t at);
  // Every read goes through these two, which keep it within the file.
  std::string_view Bytes(uint64_t at, uint64_t count) const;
  uint64_t Number(uint64_t at, int bytes) const;

  std::string path_;
  std::shared_ptr<void> mapping_;
  std::string_view file_;
  std::map<std::string, Member> members_;
};

}  // namespace tvmp
