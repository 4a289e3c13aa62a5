// The fused convolution: blocks of tiles go through the input transform, 36 products and back.
#pragma once

#include "gemm.h"
#include "input_transform.h"
#include "norm.h"
#include "output_transform.h"

namespace ncsn {
namespace {

// With fewer tiles than this each, threads would spend their time on the same weights.
constexpr int kFewestOwnTiles = 32;

// Patches are numbered through all of a group's images.
struct Block {
  Index first, end;
  int tiles;
};

// Calls body(image, patch number, patch, its first tile in the block, channel block) for this
// thread's share, channel block by channel block, which is the order in memory.
template <class Body>
NCSN_INLINE void for_each_patch(const Operation& op, Block block, int channel_blocks, Team team,
                                Body body) {
  const Index items = (block.end - block.first) * channel_blocks;
  const Index begin = team.begin(items), end = team.end(items);
  const Index first_image = block.first / op.patch_count,
              first_patch = block.first % op.patch_count;
  Index item = 0;
  for (int channel_block = 0; channel_block < channel_blocks; ++channel_block) {
    Index image = first_image, within = first_patch;
    int tile = 0;
    for (Index number = block.first; number < block.end; ++number, ++item) {
      const Patch patch = op.patches[within];
      if (item >= begin && item < end) body(image, number, patch, tile, channel_block);
      tile += patch.tiles();
      if (++within == op.patch_count) within = 0, ++image;
    }
  }
}

// Each position has `rows` vectors for each channel block, and lies `step` after the last.
void multiply_block(const Operation& op, int rows, const Vec* inputs, Vec* outputs, Index step,
                    Team team) {
  const int panels = op.target.blocks / op.panel_blocks, channels = op.input_channels();
  const int positions = op.is_pointwise() ? 1 : kPositions;
  const std::uint64_t active = op.is_pointwise() ? 1 : op.active;
  const Index panel_vectors = Index(channels) * op.panel_blocks;
  const Index items = Index(__builtin_popcountll(active)) * panels;
  const Index begin = team.begin(items), end = team.end(items);
  Index item = 0;
  for (int position = 0; position < positions; ++position, inputs += step, outputs += step) {
    if (!(active >> position & 1)) {
      const Index count = Index(rows) * op.target.blocks;
      for (Index i = team.begin(count); i < team.end(count); ++i) outputs[i] = Vec{};
      continue;
    }
    for (int panel = 0; panel < panels; ++panel, ++item) {
      if (item < begin || item >= end) continue;
      multiply({reinterpret_cast<const float*>(inputs), vectors(op.weights) + item * panel_vectors,
                outputs + Index(panel) * op.panel_blocks * rows, channels, rows},
               op.panel_blocks);
    }
  }
}

// Takes the block's inputs through the prologue, and to inputs[position][channel block][row].
void transform_block(const Operation& op, const Group& group, Block block, Vec* inputs, int rows,
                     Index position_step, Team team) {
  for_each_patch(op, block, op.input_blocks(), team,
                 [&](Index image, Index, Patch patch, int tile, int channel_block) {
                   const Affine affine = affine_of(op, group, image, channel_block);
                   const auto [map, own_block] = input_of(op, channel_block);
                   (op.is_pointwise() ? gather_patch : transform_patch)(
                       op, patch, plane(map, group, image, own_block), affine.scale, affine.shift,
                       inputs + Index(channel_block) * rows + tile, position_step);
                 });
}

// Winograd has a product for each position, whose rows are the tiles. A pointwise operation has one
// product, whose rows are all of the tiles' pixels.
void convolve_block(const Operation& op, const Group& group, Block block, Team team) {
  const bool pointwise = op.is_pointwise();
  const int rows = block.tiles * (pointwise ? kTilePixels : 1);
  const Index step = position_floats(op, rows, kLanes) / kLanes;
  const Index position_step = pointwise ? block.tiles : step;
  Vec* const outputs = vectors(team.size > 1 ? group.team_tiles : group.own_tiles);
  // A lone thread writes each position's result over the inputs that it has just finished with.
  Vec* const inputs = outputs + (!op.weights                   ? 0
                                 : team.size > 1 && !pointwise ? kPositions
                                                               : 1) *
                                    step;

  transform_block(op, group, block, inputs, rows, position_step, team);
  team.barrier();
  if (op.weights) multiply_block(op, rows, inputs, outputs, step, team);
  team.barrier();
  for_each_patch(op, block, op.target.blocks, team,
                 [&](Index image, Index number, Patch patch, int tile, int channel_block) {
                   finish_patch(
                       op, patch,
                       {outputs + Index(channel_block) * rows + tile, position_step, group, image,
                        channel_block, partial_of(op, group, number, channel_block)});
                 });
}

// Cuts patches [first, end) into blocks of about equal size, none over `most` tiles.
template <class Body>
void for_each_block(const Operation& op, Index first, Index end, int most, Team team, Body body) {
  const auto tiles_of = [&](Index number) { return op.patches[number % op.patch_count].tiles(); };
  Index left = 0;
  for (Index number = first; number < end; ++number) left += tiles_of(number);
  while (first < end) {
    const Index even = left / ((left + most - 1) / most);
    Block block = {first, first, 0};
    while (block.end < end && block.tiles < even && block.tiles + tiles_of(block.end) <= most)
      block.tiles += tiles_of(block.end++);
    body(block);
    first = block.end;
    left -= block.tiles;
    if (first < end) team.barrier();
  }
}

void convolve(const Operation& op, const Group& group, Team team) {
  const Index patches = Index(group.images) * op.patch_count;
  const bool plenty = Index(group.images) * op.tiles >= Index(team.size) * kFewestOwnTiles;
  const auto convolve_patches = [&](Index first, Index end, int most, Team workers) {
    for_each_block(op, first, end, most, workers,
                   [&](Block block) { convolve_block(op, group, block, workers); });
  };
  if (team.size == 1 || plenty || (has_few_weights(op) && patches >= team.size))
    convolve_patches(team.begin(patches), team.end(patches), op.block_tiles, {0, 1});
  else
    convolve_patches(0, patches, op.block_tiles * (team.size / 2), team);
  if (!op.emits_statistics) return;
  team.barrier();
  for_each_plane(op.target, group, team,
                 [&](int image, int block) { merge_statistics(op, group, image, block); });
}

}  // namespace
}  // namespace ncsn
