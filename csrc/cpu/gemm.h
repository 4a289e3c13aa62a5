// The small matrix products of one Winograd position: [tiles x inputs] by [inputs x outputs].
#pragma once

#include <utility>

#include "vector.h"

namespace ncsn {
namespace {

// Three blocks fill all of 16 registers, which leaves SSE2 none for its products.
constexpr int kPanelBlocks = kRegisters == 32 ? 4 : kLanes == 8 ? 3 : 2;
constexpr int kLineFloats = 16;

// Tiles are [channel block][tile][lane], on both sides.
struct Product {
  const float* inputs;
  const Vec* panel;  // [input channel][blocks]
  Vec* outputs;
  int channels, tiles;
  const float* ahead;  // weights that are needed next
  Index ahead_step;    // floats of them to fetch with each input channel
};

constexpr int most_rows(int blocks) {
  return blocks == 1 ? kRegisters / 2 : kRegisters * 3 / 4 / blocks;
}

template <int kBlocks, int kRows>
void multiply_rows(const Product& product) {
  Vec sums[kRows][kBlocks] = {};
  const Vec* weights = product.panel;
  const float *inputs = product.inputs, *ahead = product.ahead;
  const Index ahead_step = product.ahead_step;
  for (int left = product.channels; left > 0; left -= kLanes, inputs += product.tiles * kLanes) {
    const float* const end = inputs + lesser(left, kLanes);
#pragma GCC unroll 1
    for (const float* input = inputs; input != end; ++input, weights += kBlocks) {
      prefetch_to_l2(ahead);
      ahead += ahead_step;
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 16
        for (int block = 0; block < kBlocks; ++block)
          sums[row][block] += weights[block] * input[row * kLanes];
    }
  }
  Vec* const outputs = product.outputs;
  const Index tiles = product.tiles;
#pragma GCC unroll 16
  for (int block = 0; block < kBlocks; ++block)
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) outputs[block * tiles + row] = sums[row][block];
}

template <int kBlocks, int... kRows>
NCSN_INLINE void multiply_panel(Product product, std::integer_sequence<int, kRows...>) {
  static constexpr void (*kernels[])(const Product&) = {multiply_rows<kBlocks, kRows + 1>...};
  constexpr int kMost = sizeof...(kRows);
  const Index panel_floats = Index(product.channels) * kBlocks * kLanes;
  const int passes = (product.tiles + kMost - 1) / kMost;
  const int rows = product.tiles / passes, longer = product.tiles - rows * passes;
  // The next panel arrives at an even pace, since a burst would stall on the memory's latency.
  product.ahead = reinterpret_cast<const float*>(product.panel) + panel_floats;
  product.ahead_step = lesser(kLineFloats, (kBlocks * kLanes + passes - 1) / passes);
  for (int pass = 0; pass < passes; ++pass) {
    const int count = rows + (pass < longer);
    kernels[count - 1](product);
    product.inputs += count * kLanes;
    product.outputs += count;
    product.ahead += product.channels * product.ahead_step;
  }
}

template <int kBlocks = kPanelBlocks>
NCSN_INLINE void multiply(const Product& product, int blocks) {
  if (blocks == kBlocks)
    multiply_panel<kBlocks>(product, std::make_integer_sequence<int, most_rows(kBlocks)>());
  else if constexpr (kBlocks > 1)
    multiply<kBlocks - 1>(product, blocks);
}

}  // namespace
}  // namespace ncsn
