// A patch's way into the Winograd domain: affine, activation, padding, then B' d B for each tile.
#pragma once

#include "vector.h"

namespace ncsn {
namespace {

constexpr int kStaged = kPatchTiles * kTile + 2;

// B' for the points 0, 1, -1, 2, -2 and infinity.
NCSN_INLINE void transform_inputs(const Vec* d, Index in_step, Vec* out, Index out_step) {
  const Vec d0 = d[0], d1 = d[in_step], d2 = d[2 * in_step], d3 = d[3 * in_step];
  const Vec d4 = d[4 * in_step], d5 = d[5 * in_step];
  const Vec even1 = d4 - 4 * d2, odd1 = d3 - 4 * d1, even2 = d4 - d2, odd2 = d3 - d1;
  out[0] = 4 * (d0 - d2) + even2;
  out[out_step] = even1 + odd1;
  out[2 * out_step] = even1 - odd1;
  out[3 * out_step] = even2 + 2 * odd2;
  out[4 * out_step] = even2 - 2 * odd2;
  out[5 * out_step] = (d5 - d3) - 4 * odd2;
}

// Where a coordinate reads from, or -1 for zero padding. No dilation is larger than `size` when
// the padding is circular.
NCSN_INLINE int source_of(int at, int size, bool circular) {
  if (at >= 0 && at < size) return at;
  return !circular ? -1 : at < 0 ? at + size : at - size;
}

template <Activation kind>
NCSN_INLINE void stage_patch(const Operation& op, Patch patch, const Vec* source, Vec scale,
                             Vec shift, Vec (*staged)[kStaged]) {
  const int step = op.dilation, height = op.source.height, width = op.source.width;
  const bool circular = op.circular;
  const Index next_block = op.source.pixels();
  const int left = source_of(patch.x - step, width, circular);
  const int right = source_of(patch.x + patch.cols * step, width, circular);
  const int rows = patch.tile_rows() * kTile + 2, cols = patch.tile_cols() * kTile + 2;
  for (int row = 0; row < rows; ++row) {
    const int y =
        row > patch.rows + 1 ? -1 : source_of(patch.y + (row - 1) * step, height, circular);
    Vec* const out = staged[row];
#pragma GCC unroll 16
    for (int col = 1; col <= kTile; ++col) out[cols - col] = Vec{};
    out[0] = Vec{};
    if (y < 0) {
      for (int col = 1; col < cols - kTile; ++col) out[col] = Vec{};
      continue;
    }
    const Vec* const line = source + Index(y) * width;
    if (left >= 0) out[0] = activate<kind>(line[left] * scale + shift);
    for (int col = 0; col < patch.cols; ++col) {
      const Vec* const pixel = line + patch.x + col * step;
      prefetch_to_l2(pixel + next_block);
      out[col + 1] = activate<kind>(*pixel * scale + shift);
    }
    if (right >= 0) out[patch.cols + 1] = activate<kind>(line[right] * scale + shift);
  }
}

// Writes the patch's tiles to out[position * position_step + tile].
void transform_patch(const Operation& op, Patch patch, const Vec* source, Vec scale, Vec shift,
                     Vec* out, Index position_step) {
  Vec staged[kStaged][kStaged], strip[kSpan][kStaged];
  with_activation(op.before, [&]<Activation kind>() {
    stage_patch<kind>(op, patch, source, scale, shift, staged);
  });
  const int tile_rows = patch.tile_rows(), tile_cols = patch.tile_cols();
  for (int tile_row = 0; tile_row < tile_rows; ++tile_row, out += tile_cols) {
    // Neighbouring tiles share two columns, so the whole row of tiles goes through B' at once.
    for (int col = 0; col < tile_cols * kTile + 2; ++col)
      transform_inputs(&staged[tile_row * kTile][col], kStaged, &strip[0][col], kStaged);
    for (int row = 0; row < kSpan; ++row)
      for (int tile = 0; tile < tile_cols; ++tile)
        transform_inputs(&strip[row][tile * kTile], 1, out + row * kSpan * position_step + tile,
                         position_step);
  }
}

// With no transform: writes each pixel to out[its place in its tile * position_step + tile].
void gather_patch(const Operation& op, Patch patch, const Vec* source, Vec scale, Vec shift,
                  Vec* out, Index position_step) {
  const int tile_cols = patch.tile_cols(), width = op.source.width;
  const Index next_block = op.source.pixels();
  with_activation(op.before, [&]<Activation kind>() {
    for (int row = 0; row < patch.tile_rows() * kTile; ++row) {
      const Vec* const line = source + Index(patch.y + row) * width + patch.x;
      Vec* const tiles = out + row % kTile * kTile * position_step + row / kTile * tile_cols;
      for (int col = 0; col < tile_cols * kTile; ++col) {
        prefetch_to_l2(line + col + next_block);
        const bool exists = row < patch.rows && col < patch.cols;
        tiles[col % kTile * position_step + col / kTile] =
            exists ? activate<kind>(line[col] * scale + shift) : Vec{};
      }
    }
  });
}

}  // namespace
}  // namespace ncsn
