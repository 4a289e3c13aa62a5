// The two inner products. Each keeps sums of [128 filters] x [32 strips of 8 pixels] in registers.
//
//   publish()     before the barrier that hands shared memory to the tensor cores
//   multiply()    starts one row of taps
//   settle<n>()   waits until at most the last n steps are still reading shared memory
//   for_each(f)   calls f(filter, strip, pixel of the strip, sum) for this thread's sums
#pragma once

#include "layout.cuh"

namespace ncsn {

// Ampere and later. A warp has 64 filters and 8 strips.
struct MmaProduct {
  static constexpr int kChunk = 16;  // so that dilation 4 fits the 99 KB of consumer cards

  float sums[4][8][4] = {};

  static NCSN_DEVICE int lane() { return thread_index() % 32; }
  static NCSN_DEVICE int first_filter() { return thread_index() / 32 % 2 * 64; }
  static NCSN_DEVICE int first_strip() { return thread_index() / 64 * 8; }

  NCSN_DEVICE void publish() {}

  template <class L>
  NCSN_DEVICE void multiply(const char* weights, const char* halo, int row) {
    weights += lane() / 16 * L::kWeightGroupBytes + (first_filter() + lane() % 16) * kUnit;
    halo += lane() / 8 % 2 * L::kHaloGroupBytes + (first_strip() + lane() / 16) * L::kStripBytes +
            lane() % 8 * kUnit;
#pragma unroll 1  // unrolled, it loads so far ahead that sm_80 spills
    for (int col = 0; col < 3; ++col) {
      std::uint32_t a[4][4], b[4];
#pragma unroll
      for (int m = 0; m < 4; ++m)
        load_matrices(a[m], weights + col * L::kTapBytes + m * 16 * kUnit);
#pragma unroll
      for (int n = 0; n < 8; n += 2) {
        load_matrices(b, halo + L::tap_offset(row, col) + n * L::kStripBytes);
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          mma_m16n8k16(sums[m][n], a[m], b[0], b[1]);
          mma_m16n8k16(sums[m][n + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  template <int kPending>
  NCSN_DEVICE void settle() {}

  template <class Body>
  NCSN_DEVICE void for_each(Body body) const {
#pragma unroll
    for (int m = 0; m < 4; ++m)
#pragma unroll
      for (int n = 0; n < 8; ++n)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          body(first_filter() + m * 16 + i / 2 * 8 + lane() / 4, first_strip() + n,
               lane() % 4 * 2 + i % 2, sums[m][n][i]);
  }
};

// An unswizzled K-major operand. The fields count 16 bytes: the start at bit 0, the step to the
// next 8 channels ("leading") at bit 16, and the step to the next 8 rows ("stride") at bit 32.
NCSN_DEVICE std::uint64_t matrix_descriptor(std::uint32_t start, std::uint32_t leading,
                                            std::uint32_t stride) {
  return (start & 0x3FFFF) >> 4 | std::uint64_t(leading >> 4) << 16 |
         std::uint64_t(stride >> 4) << 32;
}

// Hopper. A warpgroup has 64 filters and every strip.
struct WgmmaProduct {
  static constexpr int kChunk = 32;

  float sums[128] = {};

  NCSN_DEVICE void publish() { async_proxy_fence(); }

  template <class L>
  NCSN_DEVICE void multiply(const char* weights, const char* halo, int row) {
    const std::uint32_t filters = shared_address(weights) + thread_index() / 128 * 64 * kUnit;
    const std::uint64_t a = matrix_descriptor(filters, L::kWeightGroupBytes, 8 * kUnit);
    const std::uint64_t b =
        matrix_descriptor(shared_address(halo), L::kHaloGroupBytes, L::kStripBytes);
    pin_sums();
    wgmma_fence();
#pragma unroll
    for (int col = 0; col < 3; ++col)
#pragma unroll
      for (int group = 0; group < L::kGroups; group += 2)
        wgmma_m64n256k16(sums, a + (col * L::kTapBytes + group * L::kWeightGroupBytes) / kUnit,
                         b + (L::tap_offset(row, col) + group * L::kHaloGroupBytes) / kUnit);
    wgmma_commit();
  }

  template <int kPending>
  NCSN_DEVICE void settle() {
    wgmma_wait<kPending>();
    pin_sums();
  }

  template <class Body>
  NCSN_DEVICE void for_each(Body body) const {
    const int warp = thread_index() / 32, lane = thread_index() % 32;
#pragma unroll
    for (int i = 0; i < 128; ++i)
      body(warp * 16 + i / 2 % 2 * 8 + lane / 4, i / 4, lane % 4 * 2 + i % 2, sums[i]);
  }

  NCSN_DEVICE void pin_sums() {
#pragma unroll
    for (float& sum : sums) pin_register(sum);
  }
};

}  // namespace ncsn
