// The backward pass of norms, activations and the max pool.
// ncsn_fast/compiler/gradient_operations.py defines each operation.
#pragma once

#include "rows.h"

namespace ncsn {
namespace {

enum Coefficient { kScale, kShift, kXFactor, kOffset, kGain, kMeanGain, kTableShift };

// The activation's derivative at x. If x is its output, that tells the derivative as well.
template <Activation kind>
NCSN_INLINE Vec slope(Vec x, bool is_output = false) {
  const Vec one = splat(1);
  if constexpr (kind == Activation::elu) return x > 0 ? one : is_output ? x + 1 : exponential(x);
  if constexpr (kind == Activation::relu) return x > 0 ? one : Vec{};
  if constexpr (kind == Activation::lrelu) return x > 0 ? one : splat(kLeakySlope);
  if constexpr (kind == Activation::swish) {
    const Vec sigmoid = 1 / (1 + exponential(lesser(-x, splat(50))));
    return sigmoid * (1 + x * (1 - sigmoid));
  }
  return one;
}

// With d as the gradient of the norm's output, leaves the sums of d * (x - mean) and of d in the
// places of the gain's and the shift's gradients.
void sum_norm_gradient(const Operation& op, const Group& group, int image, int block) {
  const auto [map, own_block] = input_of(op, block);
  const Vec *x = plane(map, group, image, own_block), *g = plane(op.gradient, group, image, block);
  const Vec mean = moments_of(map, group, image)[own_block];
  const Affine affine = affine_of(op, group, image, block);
  Vec plain = {}, weighted = {};
  with_activation(op.before, [&]<Activation kind>() {
    for (int y = 0; y < map.height; ++y, x += map.width, g += map.width) {
      Vec row_plain = {}, row_weighted = {};
      for (int col = 0; col < map.width; ++col) {
        prefetch_to_l2(x + col + kPrefetchedVectors);
        const Vec d = g[col] * slope<kind>(x[col] * affine.scale + affine.shift);
        row_plain += d;
        row_weighted += d * (x[col] - mean);
      }
      plain += row_plain;
      weighted += row_weighted;
    }
  });
  Vec* const out = plane(op.target, group, image, block);
  out[kScale] = affine.scale, out[kShift] = affine.shift;
  out[kXFactor] = out[kOffset] = Vec{};
  out[kGain] = weighted, out[kMeanGain] = mean, out[kTableShift] = plain;
}

// From those sums to one image's coefficients.
void finish_norm_gradient(const Operation& op, const Group& group, int image) {
  const int channels = op.input_channels(), size = channels / op.norm.groups;
  const NormMoments moments = gather_moments(op, group, image);
  const float *const gains = table_row(op, group, image), *const mean_gains =
                                                              gains + op.norm.columns;
  float* const target = reinterpret_cast<float*>(plane(op.target, group, image, 0));
  const auto at = [&](int channel, Coefficient which) -> float& {
    return target[(channel / kLanes * op.target.width + which) * kLanes + channel % kLanes];
  };
  const auto standardised = [&](int channel) {
    return (moments.means[channel] - moments.centre) * moments.inverse_spread;
  };
  // InstanceNorm++ adds each channel's mean, standardised over the channels.
  double total = 0, along = 0;
  for (int channel = 0; channel < channels; ++channel) {
    total += mean_gains[channel] * at(channel, kTableShift);
    along += mean_gains[channel] * at(channel, kTableShift) * standardised(channel);
  }
  const float mean_total = total / channels, mean_along = along / greater(channels - 1, 1);
  const float share = 1.f / op.source.pixels();

  for (int first = 0; first < channels; first += size) {
    const float mean = moments.means[first];
    const float inverse = 1 / __builtin_sqrtf(moments.variances[first] + op.norm.epsilon);
    float plain = 0, weighted = 0;
    for (int channel = first; channel < first + size; ++channel) {
      const float sum = at(channel, kTableShift), own_mean = at(channel, kMeanGain);
      at(channel, kGain) = inverse * (at(channel, kGain) + (own_mean - mean) * sum);
      plain += gains[channel] * sum;
      weighted += gains[channel] * at(channel, kGain);
    }
    const float x_factor = -inverse * inverse * weighted * share / size;
    for (int channel = first; channel < first + size; ++channel) {
      const float sum = at(channel, kTableShift), z = standardised(channel);
      const float of_mean =
          moments.inverse_spread * (mean_gains[channel] * sum - mean_total - z * mean_along);
      at(channel, kXFactor) = x_factor;
      at(channel, kOffset) = (of_mean - inverse * plain / size) * share - x_factor * mean;
      at(channel, kMeanGain) = z * sum;
    }
  }
}

void norm_gradient(const Operation& op, const Group& group, Team team) {
  for_each_plane(op.target, group, team,
                 [&](int image, int block) { sum_norm_gradient(op, group, image, block); });
  team.barrier();
  for (Index image = team.begin(group.images); image < team.end(group.images); ++image)
    finish_norm_gradient(op, group, image);
}

void pointwise_gradient(const Operation& op, const Group& group, Team team) {
  const int width = op.target.width, addends = op.residual_count;
  const float factor = op.scale, first_factor = op.factors[0], second_factor = op.factors[1];
  const bool is_output = op.source_is_activated;
  with_activation(op.before, [&]<Activation kind>() {
    for_each_row(op.target, group, team, [&](int image, int block, int y) {
      const int wide_block = block + op.first_channel / kLanes;
      const auto line = [&](const Map& map, int own) {
        return map.blocks ? plane(map, group, image, own) + Index(y) * width : nullptr;
      };
      const Vec *const g = line(op.gradient, wide_block), *const x = line(op.source, block);
      const Vec *const first = line(op.residuals[0], block), *const second =
                                                                 line(op.residuals[1], block);
      Vec* const out = line(op.target, block);
      Vec scale = splat(1), shift = {}, x_factor = {}, offset = {};
      if (op.coefficients.blocks) {
        const Vec* const own = plane(op.coefficients, group, image, wide_block);
        scale = own[kScale], shift = own[kShift], x_factor = own[kXFactor], offset = own[kOffset];
      }
      for (int col = 0; col < width; ++col) {
        Vec value = g[col];
        if (x) {
          prefetch_to_l2(x + col + kPrefetchedVectors);
          value = value * scale * slope<kind>(x[col] * scale + shift, is_output) +
                  (x_factor * x[col] + offset);
        }
        value *= factor;
        if (addends > 0) value += first_factor * first[col];
        if (addends > 1) value += second_factor * second[col];
        out[col] = value;
      }
    });
  });
}

// Along one line, gives each window's gradient to its first largest value. `out` may be `g`.
NCSN_INLINE void scatter_to_maxima(const Vec* values, const Vec* g, Vec* out, int count,
                                   Index step) {
  const Vec padding = splat(-__builtin_inff());
  const auto value_at = [&](int i) { return i < count ? values[i * step] : padding; };
  Vec window[kPool] = {padding, padding, value_at(0), value_at(1)}, sums[kPool] = {};
  for (int i = 0; i < count + kPoolReach; ++i) {
    window[kPool - 1] = value_at(i + kPoolReach);
    Vec largest = window[0], left = i < count ? g[i * step] : Vec{};
#pragma GCC unroll 16
    for (int k = 1; k < kPool; ++k) largest = greater(largest, window[k]);
#pragma GCC unroll 16
    for (int k = 0; k < kPool; ++k) {
      const Ints takes = window[k] == largest;
      sums[k] += Vec(Ints(left) & takes);
      left = Vec(Ints(left) & ~takes);
    }
    if (i >= kPoolReach) out[(i - kPoolReach) * step] = sums[0];
#pragma GCC unroll 16
    for (int k = 1; k < kPool; ++k) window[k - 1] = window[k], sums[k - 1] = sums[k];
    sums[kPool - 1] = Vec{};
  }
}

// The pool is a maximum along each row and then one along each column, so this undoes the two.
void max_pool_gradient(const Operation& op, const Group& group, Team team) {
  const int height = op.source.height, width = op.source.width;
  Vec* const row_maxima = vectors(group.own_tiles);
  for_each_plane(op.target, group, team, [&](int image, int block) {
    const Vec *const x = plane(op.source, group, image, block), *const g = plane(op.gradient, group,
                                                                                 image, block);
    Vec* const out = plane(op.target, group, image, block);
    for (Index row = 0; row < op.source.pixels(); row += width)
      for (int col = 0; col < width; ++col) {
        Vec largest = x[row + col];
#pragma GCC unroll 16
        for (int k = 1; k <= kPoolReach; ++k)
          largest = greater(
              largest, greater(x[row + greater(col - k, 0)], x[row + lesser(col + k, width - 1)]));
        row_maxima[row + col] = largest;
      }
    for (int col = 0; col < width; ++col)
      scatter_to_maxima(row_maxima + col, g + col, out + col, height, width);
    for (Index row = 0; row < op.source.pixels(); row += width)
      scatter_to_maxima(x + row, out + row, out + row, width, 1);
  });
}

void pixel_sums(const Operation& op, const Group& group, Team team) {
  for_each_plane(op.target, group, team, [&](int image, int block) {
    const Vec* line = plane(op.source, group, image, block);
    Vec sum = {};
    for (int y = 0; y < op.source.height; ++y, line += op.source.width) {
      Vec row_sum = {};
      for (int col = 0; col < op.source.width; ++col) row_sum += line[col];
      sum += row_sum;
    }
    *plane(op.target, group, image, block) = sum;
  });
}

}  // namespace
}  // namespace ncsn
