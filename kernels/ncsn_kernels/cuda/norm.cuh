// The staging warpgroup turns an image's statistics into its norm: a scale and a shift a channel.
//
// It is GroupNorm, or with a group for each channel InstanceNorm++, as in statistics.py.
#pragma once

#include "layout.cuh"

constexpr int kTilesAtOnce = 8;  // whose statistics are on their way together
constexpr float kInstanceEpsilon = 1e-5f;

// A channel's mean and variance. Deviations from the first tile's mean keep every sum small.
NCSN_DEVICE float2 merge_tiles(const Norm& norm, int image, int channel) {
  const bool is_appended = kAppendedInputs > 0 && channel >= kFirstInputs;
  const int tiles = is_appended ? norm.tiles[1] : norm.tiles[0];
  const int row = is_appended ? kAppendedInputs : kFirstInputs;
  const float* own = is_appended ? norm.statistics[1] - kFirstInputs : norm.statistics[0];
  own += u64(image) * tiles * 3 * row + channel;
  const float pivot = own[row];
  float sum = 0, squares = 0;
#pragma unroll 1
  for (int left = tiles; left > 0; left -= kTilesAtOnce, own += kTilesAtOnce * 3 * row) {
    float parts[kTilesAtOnce][3];
#pragma unroll
    for (int i = 0; i < kTilesAtOnce * 3; ++i)
      parts[i / 3][i % 3] = i / 3 < left ? own[i * row] : 0;
#pragma unroll
    for (const auto& [count, mean, within] : parts) {
      sum += count * (mean - pivot);
      squares += within + count * (mean - pivot) * (mean - pivot);
    }
  }
  const float offset = sum * (1.f / kSourcePixels);
  return {pivot + offset, fmaxf(squares * (1.f / kSourcePixels) - offset * offset, 0)};
}

// Every warp finds the same sum of term(channel).
template <class Term>
NCSN_DEVICE float sum_over_channels(int channels, Term term) {
  float sum = 0;
  for (int channel = threadIdx.x % kWarp; channel < channels; channel += kWarp)
    sum += term(channel);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2)
    sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

NCSN_DEVICE float2 group_moments(const Affine& affine, int first, int size) {
  float mean = 0, variance = 0;
  for (int channel = first; channel < first + size; ++channel) mean += affine.moments[channel].x;
  mean = __fdividef(mean, size);
  for (int channel = first; channel < first + size; ++channel) {
    const float2 own = affine.moments[channel];
    variance += own.y + (own.x - mean) * (own.x - mean);
  }
  return {mean, __fdividef(variance, size)};
}

NCSN_DEVICE void work_out_norm(const Norm& norm, int image, Affine& affine) {
  // A wrong label must not read outside the table.
  const int label = min(max(int(norm.labels[image]), 0), norm.levels - 1);
  const int channels = norm.real_channels;
#pragma unroll 1
  for (int channel = threadIdx.x; channel < channels; channel += kWarpgroup) {
    affine.moments[channel] = merge_tiles(norm, image, channel);
  }
  meet_stagers();  // after which no warp reads the last image's scales and shifts

  float centre = 0, per_spread = 0;
  if (norm.group_channels == 1 && channels > 1) {
    const auto offset = [&](int channel) { return affine.moments[channel].x - centre; };
    centre = __fdividef(sum_over_channels(channels, offset), channels);
    const float squares = sum_over_channels(channels, [&](int c) { return offset(c) * offset(c); });
    per_spread = rsqrtf(__fdividef(squares, channels - 1) + kInstanceEpsilon);
  }
  const int size = norm.group_channels;
#pragma unroll 1
  for (int channel = threadIdx.x; channel < kInputs; channel += kWarpgroup) {
    const float* own = norm.table + label * 3 * kInputs + channel;  // zeros past the real channels
    const float gain = own[0], mean_gain = own[kInputs], shift = own[2 * kInputs];
    const auto [mean, variance] =
        channel < channels ? group_moments(affine, channel - channel % size, size) : float2{0, 1};
    const float scale = affine.scales[channel] = gain * rsqrtf(variance + norm.epsilon);
    affine.shifts[channel] = mean_gain * (mean - centre) * per_spread + shift - scale * mean;
  }
  meet_stagers();
}
