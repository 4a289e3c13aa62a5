// A convolution's gradient in its weights. In the Winograd domain it is, for each of the 36
// positions, the sum over all tiles of (B' d B) times (A g A'). G' and G then take that to 3x3.
#pragma once

#include "convolution.h"

namespace ncsn {
namespace {

constexpr int kSummedRows = 4;  // input channels at a time

// A, for the points 0, 1, -1, 2, -2 and infinity.
NCSN_INLINE void transform_gradients(const Vec* g, Index in_step, Vec* out, Index out_step) {
  const Vec g0 = g[0], g1 = g[in_step], g2 = g[2 * in_step], g3 = g[3 * in_step];
  const Vec even1 = g0 + g2, odd1 = g1 + g3, even2 = g0 + 4 * g2, odd2 = 2 * g1 + 8 * g3;
  out[0] = g0;
  out[out_step] = even1 + odd1;
  out[2 * out_step] = even1 - odd1;
  out[3 * out_step] = even2 + odd2;
  out[4 * out_step] = even2 - odd2;
  out[5 * out_step] = g3;
}

// G', for the same points.
NCSN_INLINE void transform_sums(const Vec* u, Index in_step, Vec* out, Index out_step) {
  const Vec sum1 = u[in_step] + u[2 * in_step], difference1 = u[in_step] - u[2 * in_step];
  const Vec sum2 = u[3 * in_step] + u[4 * in_step], difference2 = u[3 * in_step] - u[4 * in_step];
  out[0] = u[0] * (1.f / 4) - sum1 * (1.f / 6) + sum2 * (1.f / 24);
  out[out_step] = difference2 * (1.f / 12) - difference1 * (1.f / 6);
  out[2 * out_step] = (sum2 - sum1) * (1.f / 6) + u[5 * in_step];
}

// Writes the tiles of the patch's gradient to out[position * position_step + tile].
void transform_gradient_patch(const Operation& op, Patch patch, const Vec* gradient, Vec* out,
                              Index position_step) {
  const Index step = op.dilation, row_step = step * op.target.width;
  const Vec* const origin = gradient + Index(patch.y) * op.target.width + patch.x;
  for (int top = 0; top < patch.rows; top += kTile)
    for (int left = 0; left < patch.cols; left += kTile, ++out) {
      Vec tile[kTilePixels], half[kSpan][kTile];
#pragma GCC unroll 16
      for (int pixel = 0; pixel < kTilePixels; ++pixel) {
        const int row = top + pixel / kTile, col = left + pixel % kTile;
        const Vec* const at = origin + row * row_step + col * step;
        prefetch_to_l2(at + op.target.pixels());
        tile[pixel] = row < patch.rows && col < patch.cols ? *at : Vec{};
      }
      if (op.is_pointwise()) {
        for (int pixel = 0; pixel < kTilePixels; ++pixel) out[pixel * position_step] = tile[pixel];
        continue;
      }
#pragma GCC unroll 16
      for (int col = 0; col < kTile; ++col)
        transform_gradients(tile + col, kTile, &half[0][col], kTile);
#pragma GCC unroll 16
      for (int row = 0; row < kSpan; ++row)
        transform_gradients(half[row], 1, out + row * kSpan * position_step, position_step);
    }
}

// Both operands are [channel block][row][lane], and the sums are [input channel][panel's blocks].
struct OuterProducts {
  const float* inputs;
  const Vec* gradients;
  Vec* sums;
  int channels, rows;
  bool is_first;
};

template <int kBlocks = kPanelBlocks>
void add_outer_products(const OuterProducts& products, int blocks) {
  if constexpr (kBlocks > 1)
    if (blocks < kBlocks) return add_outer_products<kBlocks - 1>(products, blocks);
  const Index rows = products.rows;
  Vec* out = products.sums;
  for (int first = 0; first < products.channels;
       first += kSummedRows, out += kSummedRows * kBlocks) {
    const float* input = products.inputs + first / kLanes * rows * kLanes + first % kLanes;
    const Vec* const end = products.gradients + rows;
    Vec sums[kSummedRows][kBlocks] = {};
#pragma GCC unroll 16
    for (int i = 0; i < kSummedRows * kBlocks; i += kLineFloats / kLanes) prefetch_to_l2(out + i);
#pragma GCC unroll 1
    for (const Vec* gradient = products.gradients; gradient != end; ++gradient, input += kLanes)
#pragma GCC unroll 16
      for (int channel = 0; channel < kSummedRows; ++channel)
#pragma GCC unroll 16
        for (int block = 0; block < kBlocks; ++block)
          sums[channel][block] += gradient[block * rows] * input[channel];
#pragma GCC unroll 16
    for (int i = 0; i < kSummedRows * kBlocks; ++i)
      out[i] = sums[i / kBlocks][i % kBlocks] + (products.is_first ? Vec{} : out[i]);
  }
}

// The operation's target is the gradient that it reads. The threads share out the sums and not the
// images, so the order of every sum is fixed.
void weight_gradient(const Operation& op, const Group& group, Team team) {
  const bool pointwise = op.is_pointwise();
  const int positions = pointwise ? 1 : kPositions, blocks = op.target.blocks;
  const int panels = (blocks + kPanelBlocks - 1) / kPanelBlocks, channels = op.input_channels();
  const Index padded_inputs = op.input_blocks() * kLanes;
  const Index sums_step = summed_floats(op, kLanes) / kLanes;
  Vec* const sums = vectors(group.shared);  // [position][panel][input channel][panel's blocks]
  const auto width_of = [&](int panel) {
    return lesser(kPanelBlocks, blocks - panel * kPanelBlocks);
  };

  const Index patches = Index(group.images) * op.patch_count;
  for_each_block(op, 0, patches, op.block_tiles, team, [&](Block block) {
    const int rows = block.tiles * (pointwise ? kTilePixels : 1);
    const Index step = position_floats(op, rows, kLanes) / kLanes;
    const Index position_step = pointwise ? block.tiles : step;
    Vec *const inputs = sums + positions * sums_step, *const gradients = inputs + positions * step;
    transform_block(op, group, block, inputs, rows, position_step, team);
    for_each_patch(op, block, blocks, team,
                   [&](Index image, Index, Patch patch, int tile, int own) {
                     transform_gradient_patch(op, patch, plane(op.target, group, image, own),
                                              gradients + Index(own) * rows + tile, position_step);
                   });
    team.barrier();
    for (Index item = team.begin(positions * panels); item < team.end(positions * panels); ++item) {
      const Index position = item / panels, first = item % panels * kPanelBlocks;
      add_outer_products(
          {reinterpret_cast<float*>(inputs + position * step),
           gradients + position * step + first * rows,
           sums + position * sums_step + first * padded_inputs, channels, rows, block.first == 0},
          width_of(item % panels));
    }
  });
  team.barrier();

  const Index tap_step = op.tensor.strides[1] / kLanes,
              channel_step = op.tensor.strides[2] / kLanes;
  for (Index item = team.begin(panels * channels); item < team.end(panels * channels); ++item) {
    const int panel = item / channels, channel = item % channels, width = width_of(panel);
    for (int block = 0; block < width; ++block) {
      const Vec* const own = sums + panel * kPanelBlocks * padded_inputs + channel * width + block;
      Vec half[3][kSpan], taps[9] = {*own};
      if (!pointwise) {
        for (int col = 0; col < kSpan; ++col)
          transform_sums(own + col * sums_step, kSpan * sums_step, &half[0][col], kSpan);
        for (int row = 0; row < 3; ++row) transform_sums(half[row], 1, taps + 3 * row, 1);
      }
      Vec* const out =
          vectors(op.tensor.values) + channel * channel_step + panel * kPanelBlocks + block;
      for (int tap = 0; tap < (pointwise ? 1 : 9); ++tap)
        out[tap * tap_step] = taps[tap] * op.scale + (group.first ? out[tap * tap_step] : Vec{});
    }
  }
}

}  // namespace
}  // namespace ncsn
