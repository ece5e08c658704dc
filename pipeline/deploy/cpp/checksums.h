// The manifest is guarded by the zip's CRC-32, and each other member by the manifest's SHA-256.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tvmp {

uint32_t Crc32(std::string_view content);

// In lower-case hexadecimal.
std::string Sha256(std::string_view content);

}  // namespace tvmp
