// A launch runs later than its call, so it needs a copy of its arguments, and for that their sizes.
#pragma once

#include <cctype>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "kernel.h"

// The bytes of one such as `.param .u64 .ptr .align 1 x` or `.param .align 8 .b8 y[24]`.
inline size_t ParameterSize(const std::string& declaration) {
  size_t bits = 0;
  std::istringstream words(declaration);
  for (std::string word; !bits && words >> word;) {
    if (word.size() > 2 && word[0] == '.' && isdigit(word[2])) bits = atoi(&word[2]);
  }
  const size_t bracket = declaration.find('[');
  return bits / 8 * (bracket == declaration.npos ? 1 : atoi(&declaration[bracket + 1]));
}

inline std::vector<size_t> ParameterSizes(const std::string& ptx, const std::string& kernel) {
  std::vector<size_t> sizes;
  constexpr char kEntry[] = ".entry", kSpace[] = " \t\r\n";
  for (size_t at = 0; (at = ptx.find(kEntry, at)) != ptx.npos;) {
    at = ptx.find_first_not_of(kSpace, at + strlen(kEntry));
    if (at == ptx.npos || ptx.compare(at, kernel.size(), kernel) != 0) continue;
    const size_t open = ptx.find_first_not_of(kSpace, at + kernel.size());
    if (open == ptx.npos || ptx[open] != '(') continue;
    std::istringstream list(ptx.substr(open + 1, ptx.find(')', open) - open - 1));
    for (std::string declaration; getline(list, declaration, ',');) {
      if (const size_t size = ParameterSize(declaration)) sizes.push_back(size);
    }
    break;
  }
  return sizes;
}

class FrozenArguments {
 public:
  FrozenArguments(const std::vector<size_t>& sizes, void** arguments) {
    for (size_t i = 0; i < sizes.size(); i++) {
      const char* start = static_cast<const char*>(arguments[i]);
      values_.emplace_back(start, start + sizes[i]);
    }
  }

  std::vector<void*> Pointers() {
    std::vector<void*> pointers;
    for (std::vector<char>& value : values_) pointers.push_back(value.data());
    return pointers;
  }

  // The values that are as wide as an address.
  std::vector<u64> Addresses() const {
    std::vector<u64> addresses;
    for (const std::vector<char>& value : values_) {
      if (value.size() == sizeof(u64)) memcpy(&addresses.emplace_back(), value.data(), sizeof(u64));
    }
    return addresses;
  }

 private:
  std::vector<std::vector<char>> values_;
};
