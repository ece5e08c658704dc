#include "npy.h"

#include <cstdlib>
#include <fstream>

namespace {

// Format 1.0, which numpy writes for every plain array. The header's length follows, in two bytes.
const std::string kMagic("\x93NUMPY\x01\x00", 8);
constexpr size_t kStartBytes = 10, kHeaderAlignment = 64;

constexpr struct {
  const char* dtype;
  const char* code;
} kTypes[] = {{"bool", "|b1"},   {"int8", "|i1"},    {"int16", "<i2"},   {"int32", "<i4"},
              {"int64", "<i8"},  {"uint8", "|u1"},   {"uint16", "<u2"},  {"uint32", "<u4"},
              {"uint64", "<u8"}, {"float16", "<f2"}, {"float32", "<f4"}, {"float64", "<f8"}};

std::string HeaderStart(const char* code) {
  return std::string("{'descr': '") + code + "', 'fortran_order': False, 'shape': (";
}

}  // namespace

tvmp::Tensor ReadNpy(const std::string& path) {
  const tvmp::InputError unreadable(
      "cannot read " + path + ".\nWrite it with numpy.save, from a C-contiguous array of numbers.");
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const size_t file_bytes = file.tellg();
  std::string start(kStartBytes, '\0');
  if (!file.seekg(0).read(start.data(), start.size()) || start.rfind(kMagic, 0) != 0) {
    throw unreadable;
  }
  std::string header(static_cast<uint8_t>(start[8]) | static_cast<uint8_t>(start[9]) << 8, '\0');
  if (!file.read(header.data(), header.size())) throw unreadable;

  for (const auto& [dtype, code] : kTypes) {
    if (header.rfind(HeaderStart(code), 0) != 0) continue;
    tvmp::Tensor tensor{dtype, {}, {}};
    for (char* at = &header[HeaderStart(code).size()]; *at >= '0' && *at <= '9';) {
      tensor.shape.push_back(std::strtoll(at, &at, 10));
      while (*at == ',' || *at == ' ') at++;
    }
    const size_t bytes = tvmp::ByteSize(dtype, tensor.shape);
    if (bytes != file_bytes - kStartBytes - header.size()) break;
    tensor.bytes.resize(bytes);
    if (file.read(reinterpret_cast<char*>(tensor.bytes.data()), bytes)) return tensor;
  }
  throw unreadable;
}

void WriteNpy(const std::string& path, const tvmp::Tensor& tensor) {
  std::string header;
  for (const auto& [dtype, code] : kTypes) {
    if (tensor.dtype == dtype) header = HeaderStart(code);
  }
  for (int64_t size : tensor.shape) header += std::to_string(size) + ", ";
  header += "), }";
  while ((kStartBytes + header.size() + 1) % kHeaderAlignment != 0) header += ' ';
  header += '\n';
  std::ofstream file(path, std::ios::binary);
  file << kMagic << static_cast<char>(header.size()) << static_cast<char>(header.size() >> 8)
       << header;
  file.write(tensor.data<char>(), tensor.bytes.size());
  if (!file.flush()) throw tvmp::InputError("cannot write " + path + ".\nChoose another path.");
}
