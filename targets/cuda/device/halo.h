// A patch of a convolution's input, read as the matrix of its windows.

namespace tvmp {

// Rows of `Pitch` cells of `Chunks` chunks, under a rectangle of pixels that is `Width` wide. Cells
// are an odd number of chunks apart, so that those of 8 neighbouring pixels cover all 32 banks.
template <int Chunks, int Width, int Pitch, int PhaseLength, int TapsDown, int TapsAcross,
          int StrideDown, int StrideAcross, int DilationDown, int DilationAcross, int PerStep>
struct Halo {
  static constexpr int kDepth = Chunks * TapsDown * TapsAcross;

  __device__ __forceinline__ static unsigned offset(unsigned cell, unsigned chunk) {
    return 16 * (1 + cell * (Chunks | 1) + chunk);
  }

  // The last step reads it for the depth that it has too much of.
  __device__ __forceinline__ static void clear_spare_chunk(unsigned char* halo) {
    if (kDepth % PerStep && threadIdx.x == 0) *reinterpret_cast<uint4*>(halo) = {};
  }

  __device__ __forceinline__ static unsigned in_matrix(unsigned top, unsigned row, unsigned chunk) {
    const unsigned pixel = top + row, tap = chunk / Chunks;
    const unsigned down = tap / TapsAcross * DilationDown,
                   across = tap % TapsAcross * DilationAcross;
    const unsigned corner = pixel / Width * StrideDown * Pitch + pixel % Width;
    const unsigned within =
        down * Pitch + across % StrideAcross * PhaseLength + across / StrideAcross;
    if (kDepth % PerStep && chunk >= kDepth) return 0;
    return 16 * (Chunks | 1) * corner + offset(within, chunk % Chunks);
  }
};

}  // namespace tvmp
