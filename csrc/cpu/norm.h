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

// One of an operation's input blocks, as a block of the source or of the map appended to it.
struct InputBlock {
  const Map& map;
  int block;
};

NCSN_INLINE InputBlock input_of(const Operation& op, int block) {
  if (block < op.source.blocks) return {op.source, block};
  return {op.appended, block - op.source.blocks};
}

struct NormMoments {
  float *means, *variances;      // of each channel's group
  float centre, inverse_spread;  // of those means, over the channels
};

// They lie in the place of the image's affine map.
NormMoments gather_moments(const Operation& op, const Group& group, int image) {
  const int channels = op.input_channels(), blocks = op.input_blocks();
  Vec* const gathered = vectors(group.affine) + Index(image) * 2 * blocks;
  for (int block = 0; block < blocks; ++block) {
    const auto [map, own_block] = input_of(op, block);
    const Vec* const own = moments_of(map, group, image) + own_block;
    gathered[block] = own[0], gathered[blocks + block] = own[map.blocks];
  }
  float *const means = reinterpret_cast<float*>(gathered), *const variances =
                                                               means + blocks * kLanes;
  const int size = channels / op.norm.groups;
  for (int first = 0; size > 1 && first < channels; first += size)
    share_moments(means + first, variances + first, size);

  double sum = 0, squares = 0;
  for (int channel = 0; channel < channels; ++channel) sum += means[channel];
  const double centre = sum / channels;
  for (int channel = 0; channel < channels; ++channel)
    squares += (means[channel] - centre) * (means[channel] - centre);
  const double spread = squares / greater(channels - 1, 1);
  return {means, variances, float(centre), float(1 / __builtin_sqrt(spread + kSpreadEpsilon))};
}

// The image's gains, and after them its mean gains and its shifts.
NCSN_INLINE const float* table_row(const Operation& op, const Group& group, int image) {
  const Norm& norm = op.norm;
  const Index wanted = norm.labels ? norm.labels[group.first + image] : 0;
  return norm.table + lesser<Index>(greater<Index>(wanted, 0), norm.rows - 1) * 3 * norm.columns;
}

void make_affine(const Operation& op, const Group& group, int image) {
  const NormMoments moments = gather_moments(op, group, image);
  const int columns = op.norm.columns / kLanes;
  const Vec* const row = vectors(table_row(op, group, image));
  Vec *const scales = vectors(moments.means), *const shifts = vectors(moments.variances);
  for (int block = 0; block < op.input_blocks(); ++block) {
    const Vec mean = scales[block], variance = shifts[block];
    const Vec gain = row[block], mean_gain = row[columns + block], shift = row[2 * columns + block];
    scales[block] = gain / square_root(variance + op.norm.epsilon);
    shifts[block] =
        mean_gain * (mean - moments.centre) * moments.inverse_spread + shift - scales[block] * mean;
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
