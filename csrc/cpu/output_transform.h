// A patch's way out of the Winograd domain: A' m A, bias, residuals, activation and statistics.
#pragma once

#include "vector.h"

namespace ncsn {
namespace {

// A' for the points 0, 1, -1, 2, -2 and infinity.
NCSN_INLINE void transform_outputs(const Vec* m, Index in_step, Vec* out, Index out_step) {
  const Vec sum1 = m[in_step] + m[2 * in_step], difference1 = m[in_step] - m[2 * in_step];
  const Vec sum2 = m[3 * in_step] + m[4 * in_step], difference2 = m[3 * in_step] - m[4 * in_step];
  out[0] = m[0] + sum1 + sum2;
  out[out_step] = difference1 + 2 * difference2;
  out[2 * out_step] = sum1 + 4 * sum2;
  out[3 * out_step] = difference1 + 8 * difference2 + m[5 * in_step];
}

struct PatchOutput {
  const Vec* tiles;  // [position * position_step + tile]
  Index position_step;
  const Group& group;
  Index image;
  int block;
  Vec* partial;  // the patch's mean and sum of squared deviations
};

// kShrink is 2 where a 2x2 mean follows; the weights carry its quarter.
template <Activation kind, int kShrink, bool kPointwise>
void finish_patch_as(const Operation& op, Patch patch, PatchOutput where) {
  constexpr int kSide = kTile / kShrink;
  const int rows = patch.rows / kShrink, cols = patch.cols / kShrink, residuals = op.residual_count;
  const Index step = op.dilation, row_step = step * op.target.width;
  const Index origin = Index(patch.y / kShrink) * op.target.width + patch.x / kShrink;
  Vec* const target = plane(op.target, where.group, where.image, where.block) + origin;
  const Vec* added[2] = {};
  for (int k = 0; k < residuals; ++k)
    added[k] = plane(op.residuals[k], where.group, where.image, where.block) + origin;
  const Index next_block = op.target.pixels();
  const Vec bias = vectors(op.bias + (where.group.first + where.image) * op.bias_step)[where.block];
  const float scale = op.scale;

  const Vec* tile = where.tiles;
  for (int top = 0; top < rows; top += kSide) {
    Vec strip[kTile][kPatchTiles * kTile];
    for (int left = 0; left < cols; left += kSide, ++tile) {
      if constexpr (kPointwise) {
#pragma GCC unroll 16
        for (int pixel = 0; pixel < kTilePixels; ++pixel)
          strip[pixel / kTile][left + pixel % kTile] = tile[pixel * where.position_step];
        continue;
      }
      Vec half[kTile][kSpan];
#pragma GCC unroll 16
      for (int col = 0; col < kSpan; ++col)
        transform_outputs(tile + col * where.position_step, kSpan * where.position_step,
                          &half[0][col], kSpan);
#pragma GCC unroll 16
      for (int row = 0; row < kTile; ++row)
        transform_outputs(half[row], 1, &strip[row][left * kShrink], 1);
    }
    for (int row = 0; row < lesser(kSide, rows - top); ++row) {
      Index at = (top + row) * row_step;
      for (int col = 0; col < cols; ++col, at += step) {
        Vec value = bias;
#pragma GCC unroll 16
        for (int i = 0; i < kShrink * kShrink; ++i)
          value += strip[row * kShrink + i / kShrink][col * kShrink + i % kShrink];
        prefetch_to_l2(target + at + next_block);
        if (residuals > 0) prefetch_to_l2(added[0] + at + next_block);
        if (residuals > 0) value += added[0][at];
        if (residuals > 1) value += added[1][at];
        target[at] = activate<kind>(value * scale);
      }
    }
  }
  if (!op.emits_statistics) return;

  // Deviations from one of the patch's own values lose nothing to a large mean.
  const Vec pivot = target[rows / 2 * row_step + cols / 2 * step];
  Vec sum = {}, squares = {};
  for (int row = 0; row < rows; ++row) {
    Vec row_sum = {}, row_squares = {};
    for (int col = 0; col < cols; ++col) {
      const Vec deviation = target[row * row_step + col * step] - pivot;
      row_sum += deviation;
      row_squares += deviation * deviation;
    }
    sum += row_sum;
    squares += row_squares;
  }
  const Vec offset = sum * (1.f / (rows * cols));
  where.partial[0] = pivot + offset;
  where.partial[1] = squares - sum * offset;
}

NCSN_INLINE void finish_patch(const Operation& op, Patch patch, const PatchOutput& where) {
  with_activation(op.after, [&]<Activation kind>() {
    if (op.is_pointwise()) return finish_patch_as<kind, 1, true>(op, patch, where);
    (op.halve ? finish_patch_as<kind, 2, false> : finish_patch_as<kind, 1, false>)(op, patch,
                                                                                   where);
  });
}

}  // namespace
}  // namespace ncsn
