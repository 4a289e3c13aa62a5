// Norms: from patches' statistics to a plane's, and from those to one affine map.
#pragma once

#include "vector.h"

namespace ncsn {
namespace {

constexpr float kSpreadEpsilon = 1e-5f;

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
  Vec* const moments = moments_of(op.target, group, image);
  moments[block] = mean;
  moments[op.target.blocks + block] = squares * share;
}

// Gives each of `count` channels the mean and the variance of them all.
void share_moments(float* means, float* variances, int count) {
  double sum = 0, squares = 0;
  for (int channel = 0; channel < count; ++channel) sum += means[channel];
  const double mean = sum / count;
  for (int channel = 0; channel < count; ++channel)
    squares += variances[channel] + (means[channel] - mean) * (means[channel] - mean);
  for (int channel = 0; channel < count; ++channel)
    means[channel] = mean, variances[channel] = squares / count;
}

void make_affine(const Operation& op, const Group& group, int image) {
  const Norm& norm = op.norm;
  const int channels = op.input_channels(), blocks = op.input_blocks();
  // It holds the sources' means and variances first, and the scales and shifts in the end.
  Vec* const affine = vectors(group.affine) + Index(image) * 2 * blocks;
  for (int block = 0; block < blocks; ++block) {
    const bool is_appended = block >= op.source.blocks;
    const Map& map = is_appended ? op.appended : op.source;
    const Vec* const own = moments_of(map, group, image) + block - is_appended * op.source.blocks;
    affine[block] = own[0], affine[blocks + block] = own[map.blocks];
  }
  float* const means = reinterpret_cast<float*>(affine);
  const int size = channels / norm.groups;
  for (int first = 0; size > 1 && first < channels; first += size)
    share_moments(means + first, means + blocks * kLanes + first, size);

  double sum = 0, squares = 0;
  for (int channel = 0; channel < channels; ++channel) sum += means[channel];
  const double centre = sum / channels;
  for (int channel = 0; channel < channels; ++channel)
    squares += (means[channel] - centre) * (means[channel] - centre);
  const float inverse_spread =
      1 / __builtin_sqrt(squares / greater(channels - 1, 1) + kSpreadEpsilon);

  const Index wanted = norm.labels ? norm.labels[group.first + image] : 0;
  const Index row = lesser<Index>(greater<Index>(wanted, 0), norm.rows - 1);
  const Vec* const gains = vectors(norm.table + row * 3 * norm.columns);
  const Vec *const mean_gains = gains + norm.columns / kLanes, *const shifts =
                                                                   mean_gains +
                                                                   norm.columns / kLanes;
  for (int block = 0; block < blocks; ++block) {
    const Vec mean = affine[block];
    const Vec scale = gains[block] / square_root(affine[blocks + block] + norm.epsilon);
    affine[block] = scale;
    affine[blocks + block] =
        mean_gains[block] * (mean - float(centre)) * inverse_spread + shifts[block] - scale * mean;
  }
}

struct Affine {
  Vec scale, shift;
};

NCSN_INLINE Affine affine_of(const Operation& op, const Group& group, Index image, int block) {
  if (!op.norm.table) return {splat(1), Vec{}};
  const Vec* const affine = vectors(group.affine) + image * 2 * op.input_blocks();
  return {affine[block], affine[op.input_blocks() + block]};
}

}  // namespace
}  // namespace ncsn
