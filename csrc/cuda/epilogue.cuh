// Bias, residuals, activation, store and statistics. The sums go through shared memory, half of the
// rows at a time, so that a thread ends up with 8 adjacent channels of one column.
#pragma once

#include "group.cuh"

namespace ncsn {

constexpr int kHalfRows = kTileSide / 2, kHalfStrips = 2 * kHalfRows;
constexpr int kPixelFloats = kTileChannels + 4;  // the four keep a warp's stores in different banks
constexpr int kEpilogueBytes = kHalfRows * kTileSide * kPixelFloats * sizeof(float);

// Of one column. Deviations from its own first value lose nothing to a large mean.
struct ColumnStatistics {
  Group pivot = {}, sum = {}, squares = {};

  NCSN_DEVICE void add(const Group& y, bool is_first) {
    if (is_first) pivot = y;
    NCSN_EACH (i) {
      const float deviation = y[i] - pivot[i];
      sum[i] += deviation;
      squares[i] += deviation * deviation;
    }
  }
};

NCSN_DEVICE void store_statistics(const ConvArguments& conv, const Tile& tile,
                                  const ColumnStatistics& column) {
  const int rows = conv.height - tile.top < kTileSide ? conv.height - tile.top : kTileSide;
  const int cols = conv.width - tile.left < kTileSide ? conv.width - tile.left : kTileSide;
  float* const means = reinterpret_cast<float*>(shared_memory());  // [column][channel]
  float* const squares = means + kTileSide * kTileChannels;
  const float share = fast_divide(1, rows);
  NCSN_EACH (i) {
    means[thread_index() * kGroupChannels + i] = column.pivot[i] + column.sum[i] * share;
    squares[thread_index() * kGroupChannels + i] =
        column.squares[i] - column.sum[i] * column.sum[i] * share;
  }
  block_barrier();
  const int channel = thread_index();
  if (channel >= kTileChannels || tile.channel + channel >= conv.outputs) return;
  float offset = 0, total = 0;
  for (int col = 0; col < cols; ++col)
    offset += means[col * kTileChannels + channel] - means[channel];
  const float mean = means[channel] + fast_divide(offset, cols);
  for (int col = 0; col < cols; ++col) {
    const float between = means[col * kTileChannels + channel] - mean;
    total += squares[col * kTileChannels + channel] + rows * between * between;
  }
  float* const out =
      conv.statistics + std::int64_t(tile.number) * 3 * conv.outputs + tile.channel + channel;
  out[0] = rows * cols, out[conv.outputs] = mean, out[2 * conv.outputs] = total;
}

template <class Sums>
NCSN_DEVICE void finish_tile(const ConvArguments& conv, const Tile& tile, const Sums& sums) {
  constexpr int kGroupsAPixel = kTileChannels / kGroupChannels, kRowsAtOnce = 4;
  float* const staged = reinterpret_cast<float*>(shared_memory());  // [pixel][channel]
  const int col = thread_index() / kGroupsAPixel,
            within = thread_index() % kGroupsAPixel * kGroupChannels;
  const bool exists = tile.left + col < conv.width && tile.channel + within < conv.outputs;
  const std::int64_t row_step = std::int64_t(conv.width) * conv.outputs;
  const std::int64_t origin = (std::int64_t(tile.image) * conv.height + tile.top) * row_step +
                              (tile.left + col) * conv.outputs + tile.channel + within;
  const Group bias = exists ? Group::load(conv.bias + tile.channel + within) : Group{};
  ColumnStatistics column;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    sums.for_each([&](int filter, int strip, int pixel, float sum) {
      if (strip / kHalfStrips == half)
        staged[(strip % kHalfStrips * kStrip + pixel) * kPixelFloats + filter] = sum;
    });
    block_barrier();
    for (int first = half * kHalfRows; first < (half + 1) * kHalfRows; first += kRowsAtOnce) {
      // Every load is under way before the first store, which the compiler must assume may alias.
      uint4 added[kRowsAtOnce][2] = {};
#pragma unroll
      for (int k = 0; k < kRowsAtOnce; ++k)
#pragma unroll
        for (int r = 0; r < 2; ++r)
          if (exists && conv.residuals[r] && tile.top + first + k < conv.height)
            added[k][r] = *reinterpret_cast<const uint4*>(conv.residuals[r] + origin +
                                                          (first + k) * row_step);
#pragma unroll
      for (int k = 0; k < kRowsAtOnce; ++k) {
        const int row = first + k;
        if (!exists || tile.top + row >= conv.height) continue;
        Group y = Group::load(staged + (row % kHalfRows * kTileSide + col) * kPixelFloats + within);
        const Group one = Group::unpack(added[k][0]), two = Group::unpack(added[k][1]);
        NCSN_EACH (i) y[i] += bias[i] + one[i] + two[i];
        if (conv.after != Activation::none) {
          const Group before = y;
          y.activate(conv.after);
          NCSN_EACH (i) y[i] += 0 * before[i];  // or an overflow to -inf would vanish here
        }
        const uint4 stored = y.pack();
        column.add(Group::unpack(stored), row == 0);  // a norm must see the values as rounded
        *reinterpret_cast<uint4*>(conv.target + origin + row * row_step) = stored;
      }
    }
    block_barrier();
  }
  if (conv.statistics) store_statistics(conv, tile, column);
}

}  // namespace ncsn
