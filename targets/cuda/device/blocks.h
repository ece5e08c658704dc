// Weights in a few bits, with a scale for each block. targets/ir/blocks/format.py has their layout.

namespace tvmp {

__device__ __forceinline__ unsigned minus_halves(unsigned a, unsigned b) {
  unsigned pair;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

__device__ __forceinline__ unsigned times_halves(unsigned a, unsigned b) {
  unsigned pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// A panel of 16 filters. The sizes are those of `BlockLayout`, and `Zero` is unused without zeros.
template <int Bits, int BlockLines, int Lines, int ZerosStart, int CodesStart, class Scale,
          class Zero>
struct Panel {
  static constexpr int kFilters = 16, kCodes = 32 / Bits;
  static constexpr bool kHasZeros = CodesStart > ZerosStart;
  // Then a weight is the product of two halves.
  static constexpr bool kIsExactInHalves = sizeof(Scale) == 2 && sizeof(Zero) == 1;

  // Whether any `count` lines, from a multiple of that on, are of one block.
  __device__ static constexpr bool keeps_together(int count) {
    return BlockLines % count == 0 || BlockLines >= Lines;
  }

  // Into `held`: the word of each of `Count` neighbouring filters on this line, and then room for
  // as many scales and zeros. Those come from the block of `first_line`. Beyond the last line all
  // are 0.
  template <int Count>
  __device__ __forceinline__ static void fetch_line(unsigned* held, const unsigned* panel,
                                                    unsigned filter, unsigned line,
                                                    unsigned first_line) {
    const unsigned block = BlockLines >= Lines ? 0 : first_line / BlockLines;
    const unsigned* header = panel + block * (CodesStart + BlockLines * kFilters);
    const unsigned* codes = panel + ((block + 1) * CodesStart + line * kFilters + filter);
    fetch<Count, Count>(held, codes, 0, line < Lines);
    fetch<Count, Count>(reinterpret_cast<Scale*>(held + Count),
                        reinterpret_cast<const Scale*>(header) + filter, 0, first_line < Lines);
    if constexpr (kHasZeros) {
      fetch<Count, Count>(reinterpret_cast<Zero*>(held + 2 * Count),
                          reinterpret_cast<const Zero*>(header + ZerosStart) + filter, 0,
                          first_line < Lines);
    }
  }

  template <int Count>
  __device__ __forceinline__ static float scale(const unsigned* held, int filter) {
    return as_float<Scale>(held + Count, filter);
  }

  // One filter's scale of 16 bits, in both halves of a register.
  __device__ __forceinline__ static unsigned scale_twice(const unsigned* held) {
    unsigned short bits;
    memcpy(&bits, held + 1, sizeof bits);
    return bits * 0x10001u;
  }

  // For zeros that are whole numbers.
  template <int Count>
  __device__ __forceinline__ static unsigned whole_zero(const unsigned* held, int filter) {
    if constexpr (!kHasZeros) return 1 << Bits - 1;
    unsigned char zeros[Count];
    memcpy(zeros, held + 2 * Count, Count);
    return zeros[filter];
  }

  // Code number `i` of a word, less its zero. The code is put into the mantissa of a power of two,
  // since a conversion would take four times as long.
  template <int Count>
  __device__ __forceinline__ static float centred(const unsigned* held, int filter, unsigned word,
                                                  int i) {
    const int place = Bits * i % 16;
    const unsigned power = 150 - place << 23;
    const float sum = __uint_as_float(word >> Bits * i - place & (1 << Bits) - 1 << place | power);
    if constexpr (sizeof(Zero) == 1) {
      return sum - __uint_as_float(power | whole_zero<Count>(held, filter) << place);
    } else {
      return sum - __uint_as_float(power) - as_float<Zero>(held + 2 * Count, filter);
    }
  }

  // The same for codes 2i and 2i + 1 of a filter's word, as two halves. Zeros must be whole.
  template <int Count>
  __device__ __forceinline__ static unsigned centred_pair(const unsigned* held, int filter,
                                                          unsigned word, int i) {
    const int low = 2 * i * Bits, high = low + Bits;
    const unsigned mask = (1 << Bits) - 1, bytes = __byte_perm(word, 0, low / 8 | high / 8 << 8);
    const unsigned powers = 25 - low % 8 << 10 | 25 - high % 8 << 26;
    const unsigned sums = bytes & (mask << low % 8 | mask << 16 + high % 8) | powers;
    unsigned moved_zeros;
    if constexpr (kHasZeros) {
      constexpr unsigned kBoth = 0x10001, k1024 = 0x6400 * kBoth;
      const unsigned zeros = whole_zero<Count>(held, filter) * kBoth + k1024;
      moved_zeros = Bits == 8 ? zeros : minus_halves(zeros, minus_halves(k1024, powers));
    } else {
      moved_zeros = powers | 1 << Bits - 1 + low % 8 | 1 << Bits + 15 + high % 8;
    }
    return minus_halves(sums, moved_zeros);
  }

 private:
  template <class T>
  __device__ __forceinline__ static float as_float(const unsigned* words, int index) {
    T stored;
    memcpy(&stored, reinterpret_cast<const T*>(words) + index, sizeof(T));
    float value;
    convert<1>(&value, &stored);
    return value;
  }
};

// One chunk of a right tile, on its way. Each word of it takes four registers.
template <Precision P, class Weights>
struct PackedChunk {
  static constexpr int kLength = 16 / sizeof(Element<P>), kCodes = Weights::kCodes;
  static constexpr int kWords = kLength > kCodes ? kLength / kCodes : 1, kRun = kLength / kWords;

  __device__ __forceinline__ static void fetch(unsigned* held, const unsigned* panel,
                                               unsigned filter, unsigned depth) {
    const unsigned first = depth / kCodes;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const unsigned line = first + i;
      Weights::template fetch_line<1>(held + 4 * i, panel, filter, line,
                                      Weights::keeps_together(kWords) ? first : line);
      held[4 * i + 3] = kLength < kCodes ? depth % kCodes * (32 / kCodes) : 0;
    }
  }

  // Either way, each weight is rounded only once.
  template <class Layout>
  __device__ __forceinline__ static void publish(unsigned char* tile, int row, int chunk,
                                                 const unsigned* held) {
    if constexpr (P == fp16 && Weights::kIsExactInHalves) {
      unsigned pairs[kLength / 2];
#pragma unroll
      for (int i = 0; i < kLength; i += 2) {
        const unsigned* own = held + 4 * (i / kRun);
        const unsigned codes =
            Weights::template centred_pair<1>(own, 0, own[0] >> own[3], i % kRun / 2);
        pairs[i / 2] = times_halves(codes, Weights::scale_twice(own));
      }
      tvmp::publish<P, Layout>(tile, row, chunk, reinterpret_cast<const Half*>(pairs));
    } else {
      float weights[kLength];
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        const unsigned* own = held + 4 * (i / kRun);
        weights[i] = Weights::template centred<1>(own, 0, own[0] >> own[3], i % kRun) *
                     Weights::template scale<1>(own, 0);
        if constexpr (P == tf32) round_to_tf32<1>(reinterpret_cast<unsigned*>(weights + i));
      }
      tvmp::publish<P, Layout>(tile, row, chunk, weights);
    }
  }
};

// The sums of two filters, plus their line's products with one row's inputs.
template <class Weights>
__device__ __forceinline__ void add_line(float* sums, const unsigned* held, const float* inputs) {
#pragma unroll
  for (int filter = 0; filter < 2; ++filter) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Weights::kCodes; ++i) {
      sum = fmaf(Weights::template centred<2>(held, filter, held[filter], i), inputs[i], sum);
    }
    sums[filter] = fmaf(sum, Weights::template scale<2>(held, filter), sums[filter]);
  }
}

// The same for a warp's four lines of one block and eight rows, on tensor cores. With g = lane / 4
// and t = lane % 4, a lane brings line t of filters 2g and 2g + 1 and of row g. It gets those
// filters' sums for rows 2t and 2t + 1. The centred codes are exact as halves, and the scales are
// applied to the sums, so no weight is rounded.
template <class Weights, class T>
__device__ __forceinline__ void add_lines(float* sums, const unsigned* held, const T* inputs) {
  float part[4] = {};
#pragma unroll
  for (int pair = 0; pair < Weights::kCodes / 2; pair += 2) {
    unsigned a[4], b[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = Weights::template centred_pair<2>(held, i % 2, held[i % 2], pair + i / 2);
    }
    convert<4>(reinterpret_cast<Half*>(b), inputs + 2 * pair);
    multiply_fragments<fp16>(part, a, b);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] = fmaf(part[i], Weights::template scale<2>(held, i / 2), sums[i]);
  }
}

}  // namespace tvmp
