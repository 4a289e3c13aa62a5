// Filling shared memory: weights as they are, and pixels through the norm and the activation.
#pragma once

#include "group.cuh"

namespace ncsn {

// Commits a group of copies even past the last step, so that waits always count alike.
template <class L>
NCSN_DEVICE void fetch_weights(const ConvArguments& conv, const Tile& tile, int step) {
  constexpr int kFiltersAPass = kThreads / L::kGroups;
  const int group = thread_index() % L::kGroups, chunk = step / 3, row = step % 3;
  if (chunk * L::kChunk < conv.inputs) {
#pragma unroll
    for (int pass = 0; pass < kTileChannels / kFiltersAPass; ++pass) {
      const int filter = pass * kFiltersAPass + thread_index() / L::kGroups;
      // Filters past the last are never stored, so any weights will do.
      const int output = tile.channel + filter < conv.outputs ? tile.channel + filter : 0;
      const Half* const source = conv.weight + (output * 9 + row * 3) * conv.inputs +
                                 chunk * L::kChunk + group * kGroupChannels;
      char* const target = L::weights(step) + group * L::kWeightGroupBytes + filter * kUnit;
#pragma unroll
      for (int col = 0; col < 3; ++col)
        copy_async(target + col * L::kTapBytes, source + col * conv.inputs);
    }
  }
  commit_copies();
}

// A thread keeps one group of channels, and takes every (kThreads / kGroups)-th pixel of the halo.
template <class L>
class HaloStager {
 public:
  static constexpr int kPixelsAPass = kThreads / L::kGroups, kPixels = L::kHaloSide * L::kHaloSide;
  static constexpr int kPasses = (kPixels + kPixelsAPass - 1) / kPixelsAPass;

  NCSN_DEVICE HaloStager(const ConvArguments& conv, const Tile& tile)
      : conv_(conv), image_(tile.image) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int y = wrap(tile.top + pixel(pass) / L::kHaloSide - L::kDilation, conv.height);
      const int x = wrap(tile.left + pixel(pass) % L::kHaloSide - L::kDilation, conv.width);
      const bool inside =
          pixel(pass) < kPixels && y >= 0 && y < conv.height && x >= 0 && x < conv.width;
      offsets_[pass] = inside ? (y * conv.width + x) * conv.inputs : kPadding;
    }
  }

  // Starts the loads, into registers.
  NCSN_DEVICE void fetch(int chunk) {
    const int channel = chunk * L::kChunk + group() * kGroupChannels;
    const Half* const plane =
        conv_.source + std::int64_t(image_) * conv_.height * conv_.width * conv_.inputs + channel;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      held_[pass] = offsets_[pass] == kPadding
                        ? uint4{}
                        : *reinterpret_cast<const uint4*>(plane + offsets_[pass]);
  }

  // Passes [kFirst, kEnd) of what was fetched. Padding comes after the affine and the activation.
  template <int kFirst, int kEnd>
  NCSN_DEVICE void store(int chunk) const {
    Group scale = {{1, 1, 1, 1, 1, 1, 1, 1}}, shift = {};
    if (conv_.affine) {
      const float* const affine = conv_.affine + std::int64_t(image_) * 2 * conv_.inputs +
                                  chunk * L::kChunk + group() * kGroupChannels;
      scale = Group::load(affine), shift = Group::load(affine + conv_.inputs);
    }
#pragma unroll
    for (int pass = kFirst; pass < kEnd; ++pass) {
      if (pixel(pass) >= kPixels) continue;
      uint4 packed = {};
      if (offsets_[pass] != kPadding) {
        Group x = Group::unpack(held_[pass]);
        NCSN_EACH (i) x[i] = x[i] * scale[i] + shift[i];
        x.activate(conv_.before);
        packed = x.pack();
      }
      // Columns in the middle belong to both strips.
      const int row = pixel(pass) / L::kHaloSide, col = pixel(pass) % L::kHaloSide;
      char* const line = L::halo(chunk) + group() * L::kHaloGroupBytes + row * 2 * L::kStripBytes;
      if (col < kStrip + 2 * L::kDilation) store_shared(line + col * kUnit, packed);
      if (col >= kStrip) store_shared(line + L::kStripBytes + (col - kStrip) * kUnit, packed);
    }
  }

 private:
  static constexpr int kPadding = -1;

  static NCSN_DEVICE int group() { return thread_index() % L::kGroups; }
  static NCSN_DEVICE int pixel(int pass) {
    return pass * kPixelsAPass + thread_index() / L::kGroups;
  }
  NCSN_DEVICE int wrap(int at, int size) const {
    return !conv_.circular ? at : at < 0 ? at + size : at >= size ? at - size : at;
  }

  const ConvArguments& conv_;
  const int image_;
  int offsets_[kPasses];
  uint4 held_[kPasses];
};

}  // namespace ncsn
