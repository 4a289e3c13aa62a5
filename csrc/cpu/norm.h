// InstanceNorm++: from patches' statistics to a plane's, and from those to one affine map.
#pragma once

#include "vector.h"

namespace ncsn {
namespace {

constexpr float kEpsilon = 1e-5f;

NCSN_INLINE Vec* partial_of(const Operation& op, const Group& group, Index patch, int block) {
  return vectors(group.partials) + (patch * op.target.blocks + block) * 2;
}

// Chan's formula, in the patches' order whatever thread made them.
void merge_statistics(const Operation& op, const Group& group, int image, int block) {
  const Index first = Index(image) * op.patch_count;
  const float shrink = op.halve ? 0.25f : 1, share = 1.f / op.target.pixels();
  const auto count = [&](int k) { return shrink * op.patches[k].rows * op.patches[k].cols; };
  const Vec pivot = partial_of(op, group, first + op.patch_count / 2, block)[0];
  Vec sum = {}, squares = {};
  for (int k = 0; k < op.patch_count; ++k)
    sum += count(k) * (partial_of(op, group, first + k, block)[0] - pivot);
  const Vec mean = pivot + sum * share;
  for (int k = 0; k < op.patch_count; ++k) {
    const Vec* const partial = partial_of(op, group, first + k, block);
    squares += partial[1] + count(k) * (partial[0] - mean) * (partial[0] - mean);
  }
  Vec* const moments =
      vectors(op.target.moments) + Index(group.slot + image) * 2 * op.target.blocks;
  moments[block] = mean;
  moments[op.target.blocks + block] = squares * share;
}

void make_affine(const Operation& op, const Group& group, int image) {
  const int channels = op.source.channels, blocks = op.source.blocks;
  const float* const means = op.source.moments + Index(group.slot + image) * 2 * blocks * kLanes;
  double sum = 0, squares = 0;
  for (int channel = 0; channel < channels; ++channel) sum += means[channel];
  const double centre = sum / channels;
  for (int channel = 0; channel < channels; ++channel)
    squares += (means[channel] - centre) * (means[channel] - centre);
  const float inverse_spread = 1 / __builtin_sqrt(squares / (channels - 1) + kEpsilon);

  const int level = lesser(greater(group.labels[image], 0), op.norm_levels - 1);
  const Vec* const rows = vectors(op.norm) + Index(level) * 3 * blocks;
  Vec* const affine = vectors(group.affine) + Index(image) * 2 * blocks;
  for (int block = 0; block < blocks; ++block) {
    const Vec gamma = rows[block], alpha = rows[blocks + block], beta = rows[2 * blocks + block];
    const Vec mean = vectors(means)[block], variance = vectors(means)[blocks + block];
    const Vec scale = gamma / square_root(variance + kEpsilon);
    affine[block] = scale;
    affine[blocks + block] =
        gamma * alpha * (mean - float(centre)) * inverse_spread + beta - scale * mean;
  }
}

struct Affine {
  Vec scale, shift;
};

NCSN_INLINE Affine affine_of(const Operation& op, const Group& group, Index image, int block) {
  if (!op.norm) return {splat(1), Vec{}};
  const Vec* const affine = vectors(group.affine) + image * 2 * op.source.blocks;
  return {affine[block], affine[op.source.blocks + block]};
}

}  // namespace
}  // namespace ncsn
