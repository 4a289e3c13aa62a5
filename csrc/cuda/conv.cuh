// affine -> activation -> dilated 3x3 convolution -> + bias + residuals -> store, statistics.
//
// The only synchronisation is the block's barrier, which every thread reaches equally often, and
// each thread's waits for its own copies and products. So it cannot hang.
#pragma once

#include "epilogue.cuh"
#include "products.cuh"
#include "staging.cuh"

namespace ncsn {

template <class Sums, int kDilation>
constexpr int kSharedBytes = Layout<Sums::kChunk, kDilation>::kLoopBytes > kEpilogueBytes
                                 ? Layout<Sums::kChunk, kDilation>::kLoopBytes
                                 : kEpilogueBytes;

template <class Sums, int kDilation>
NCSN_DEVICE void convolve_tile(const ConvArguments& conv) {
  using L = Layout<Sums::kChunk, kDilation>;
  constexpr int kPasses = HaloStager<L>::kPasses;
  const Tile tile(conv);
  const int chunks = conv.inputs / L::kChunk;
  HaloStager<L> halo(conv, tile);
  Sums sums;

  fetch_weights<L>(conv, tile, 0);
  fetch_weights<L>(conv, tile, 1);
  halo.fetch(0);
  halo.template store<0, kPasses>(0);
  for (int chunk = 0; chunk < chunks; ++chunk) {
#pragma unroll
    for (int row = 0; row < 3; ++row) {
      const int step = 3 * chunk + row;
      wait_for_copies<1>();
      sums.publish();
      // Past it, this step's operands are whole, and nothing reads those of step - 2 any more.
      block_barrier();
      sums.template multiply<L>(L::weights(step), L::halo(chunk), row);
      if (row == 0 && chunk + 1 < chunks) halo.fetch(chunk + 1);
      fetch_weights<L>(conv, tile, step + 2);
      // In row 0 the last chunk's final step may still be reading the other halo.
      if (row == 1 && chunk + 1 < chunks) halo.template store<0, kPasses / 2>(chunk + 1);
      if (row == 2 && chunk + 1 < chunks) halo.template store<kPasses / 2, kPasses>(chunk + 1);
      sums.template settle<1>();
    }
  }
  sums.template settle<0>();
  block_barrier();  // the epilogue takes over shared memory
  finish_tile(conv, tile, sums);
}

// Calls body.template operator()<Sums, dilation>() for the variant that is asked for.
template <class Body>
auto with_variant(Product product, int dilation, Body body) {
  const auto with_sums = [&]<class Sums>() {
    if (dilation == 1) return body.template operator()<Sums, 1>();
    return dilation == 2 ? body.template operator()<Sums, 2>()
                         : body.template operator()<Sums, 4>();
  };
  return product == Product::mma ? with_sums.template operator()<MmaProduct>()
                                 : with_sums.template operator()<WgmmaProduct>();
}

}  // namespace ncsn
