#include "checksums.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace tvmp {
namespace {

constexpr size_t kBlockBytes = 64;

// FIPS 180-4 defines them as the first 32 bits of the fractions of the first primes' roots.
struct Constants {
  uint32_t initial[8];
  uint32_t rounds[64];

  Constants() {
    const auto fraction = [](double x) {
      return static_cast<uint32_t>(std::ldexp(x - std::floor(x), 32));
    };
    for (int number = 2, found = 0; found < 64; number++) {
      int divisor = 2;
      while (number % divisor != 0) divisor++;
      if (divisor < number) continue;
      if (found < 8) initial[found] = fraction(std::sqrt(number));
      rounds[found++] = fraction(std::cbrt(number));
    }
  }
};

uint32_t Rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

void Compress(const Constants& constants, const char* block, uint32_t* state) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(block);
  uint32_t w[64];
  for (int i = 0; i < 16; i++, bytes += 4) {
    w[i] = uint32_t{bytes[0]} << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
  }
  for (int i = 16; i < 64; i++) {
    const uint32_t x = w[i - 15], y = w[i - 2];
    w[i] = w[i - 16] + (Rotate(x, 7) ^ Rotate(x, 18) ^ x >> 3) + w[i - 7] +
           (Rotate(y, 17) ^ Rotate(y, 19) ^ y >> 10);
  }
  uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
  for (int i = 0; i < 64; i++) {
    const uint32_t first = h + (Rotate(e, 6) ^ Rotate(e, 11) ^ Rotate(e, 25)) +
                           ((e & f) ^ (~e & g)) + constants.rounds[i] + w[i];
    const uint32_t second =
        (Rotate(a, 2) ^ Rotate(a, 13) ^ Rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  for (uint32_t word : {a, b, c, d, e, f, g, h}) *state++ += word;
}

}  // namespace

uint32_t Crc32(std::string_view content) {
  uint32_t crc = ~0u;
  for (unsigned char byte : content) {
    crc ^= byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  return ~crc;
}

std::string Sha256(std::string_view content) {
  static const Constants constants;
  uint32_t state[8];
  std::copy_n(constants.initial, 8, state);
  const size_t whole = content.size() - content.size() % kBlockBytes;
  for (size_t at = 0; at < whole; at += kBlockBytes) Compress(constants, &content[at], state);

  // The rest, one set bit, zeros, and the length in bits.
  std::string tail = std::string(content.substr(whole)) + '\x80';
  while (tail.size() % kBlockBytes != kBlockBytes - 8) tail += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) {
    tail += static_cast<char>(uint64_t{content.size()} * 8 >> shift);
  }
  for (size_t at = 0; at < tail.size(); at += kBlockBytes) Compress(constants, &tail[at], state);

  char text[65];
  for (int i = 0; i < 8; i++) std::snprintf(text + 8 * i, 9, "%08x", state[i]);
  return text;
}

}  // namespace tvmp
