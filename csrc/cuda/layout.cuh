// A block's tile, and its shared memory.
//
// The unit is 16 bytes: a group of 8 input channels. Eight of them in a row, for 8 pixels or 8
// filters, are one core matrix of wgmma and one matrix of ldmatrix.
#pragma once

#include <ptx.cuh>

#include "arguments.h"

namespace ncsn {

constexpr int kThreads = 256;
constexpr int kTileChannels = 128;
constexpr int kUnit = 16, kGroupChannels = 8;
constexpr int kStrip = 8;  // pixels

// A chunk of input channels is multiplied in three steps, each one row of taps.
template <int kChunk_, int kDilation_>
struct Layout {
  static constexpr int kChunk = kChunk_, kDilation = kDilation_, kGroups = kChunk / kGroupChannels;
  // Groups start this far apart in the banks, so that 8 threads' stores meet in none.
  static constexpr int kSkew = 128 / kGroups;

  // Halo: [group][row][strip][the strip's pixels and its own halo]. Strips are then evenly spaced
  // through the whole tile, and a tap is only a start address.
  static constexpr int kHaloSide = kTileSide + 2 * kDilation;
  static constexpr int kStripBytes = (kStrip + 2 * kDilation) * kUnit;
  static constexpr int kHaloGroupBytes = (kHaloSide * 2 * kStripBytes + 127) / 128 * 128 + kSkew;
  static constexpr int kHaloBytes = kGroups * kHaloGroupBytes;

  // Weights of a step: [tap][group][filter].
  static constexpr int kWeightGroupBytes = kTileChannels * kUnit + kSkew;
  static constexpr int kTapBytes = kGroups * kWeightGroupBytes;
  static constexpr int kWeightSlots = 4;

  static constexpr int kLoopBytes = 2 * kHaloBytes + kWeightSlots * 3 * kTapBytes;

  static NCSN_DEVICE char* halo(int chunk) { return shared_memory() + chunk % 2 * kHaloBytes; }
  static NCSN_DEVICE char* weights(int step) {
    return shared_memory() + 2 * kHaloBytes + step % kWeightSlots * 3 * kTapBytes;
  }
  static NCSN_DEVICE int tap_offset(int row, int col) {
    return kDilation * (row * 2 * kStripBytes + col * kUnit);
  }
};

struct Tile {
  int image, number, top, left, channel;  // `number` counts tiles of pixels through all images

  // Channels vary fastest, so that blocks which run together read the same pixels.
  explicit NCSN_DEVICE Tile(const ConvArguments& conv) {
    const int blocks = (conv.outputs + kTileChannels - 1) / kTileChannels;
    const int across = (conv.width + kTileSide - 1) / kTileSide,
              down = (conv.height + kTileSide - 1) / kTileSide;
    number = block_index() / blocks;
    image = number / (across * down);
    top = number / across % down * kTileSide;
    left = number % across * kTileSide;
    channel = block_index() % blocks * kTileChannels;
  }
};

inline std::int64_t block_count(const ConvArguments& conv) {
  const auto parts = [](int count, int size) -> std::int64_t { return (count + size - 1) / size; };
  return conv.images * parts(conv.height, kTileSide) * parts(conv.width, kTileSide) *
         parts(conv.outputs, kTileChannels);
}

}  // namespace ncsn
