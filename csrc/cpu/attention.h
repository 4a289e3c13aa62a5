// Self-attention over a map's pixels. ncsn_fast/compiler/attention.py defines it.
#pragma once

#include "gemm.h"

namespace ncsn {
namespace {

// Calls body(first block, blocks) for each panel of a product with this many blocks of outputs.
template <class Body>
NCSN_INLINE void for_each_panel(int blocks, Body body) {
  for (int first = 0; first < blocks; first += kPanelBlocks)
    body(first, lesser(kPanelBlocks, blocks - first));
}

// As the panels of a product from the head's channels to the pixels. Missing pixels get zeros.
void pack_keys(const Vec* keys, int channels, int pixels, float scale, Vec* panels) {
  for_each_panel((pixels + kLanes - 1) / kLanes, [&](int first, int blocks) {
    float* const panel = reinterpret_cast<float*>(panels + Index(first) * channels);
    const int columns = blocks * kLanes, present = lesser(columns, pixels - first * kLanes);
    for (int channel = 0; channel < channels; ++channel) {
      const float* const source =
          reinterpret_cast<const float*>(keys + Index(channel / kLanes) * pixels + first * kLanes) +
          channel % kLanes;
      float* const row = panel + Index(channel) * columns;
      for (int column = 0; column < present; ++column)
        row[column] = scale * source[column * kLanes];
      for (int column = present; column < columns; ++column) row[column] = 0;
    }
  });
}

// As the panels of a product from the pixels to the head's channels.
void pack_values(const Vec* values, int channel_blocks, int pixels, Vec* panels) {
  for_each_panel(channel_blocks, [&](int first, int blocks) {
    for (int block = 0; block < blocks; ++block)
      for (int pixel = 0; pixel < pixels; ++pixel)
        panels[Index(first) * pixels + Index(pixel) * blocks + block] =
            values[Index(first + block) * pixels + pixel];
  });
}

// Turns one query's logits, `step` vectors apart, into e^(logit - largest). Returns 1 / their sum.
NCSN_INLINE float exponentiate(Vec* logits, Index step, int pixels) {
  const int blocks = (pixels + kLanes - 1) / kLanes;
  for (int lane = pixels - (blocks - 1) * kLanes; lane < kLanes; ++lane)
    logits[(blocks - 1) * step][lane] = -__builtin_inff();
  Vec peaks = logits[0], sums = {};
  for (int block = 1; block < blocks; ++block) peaks = greater(peaks, logits[block * step]);
  float peak = peaks[0], sum = 0;
  for (int lane = 1; lane < kLanes; ++lane) peak = greater(peak, peaks[lane]);
  for (int block = 0; block < blocks; ++block)
    sums += logits[block * step] = exponential(logits[block * step] - peak);
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return 1 / sum;
}

// Threads share out runs of queries. The source holds the queries, and the residuals' places the
// keys and the values.
void attend(const Operation& op, const Group& group, Team team) {
  const int pixels = op.source.pixels(), key_blocks = (pixels + kLanes - 1) / kLanes;
  const int channels = op.source.channels / op.heads, blocks = op.source.blocks / op.heads;
  Vec* const keys = vectors(group.own_tiles);
  Vec* const values = keys + Index(key_blocks) * channels;
  Vec* const logits = values + Index(blocks) * pixels;
  Vec* const rows = logits + Index(key_blocks) * kQueries;  // the queries, and then their results
  const int runs = (pixels + kQueries - 1) / kQueries;
  const Index items = Index(group.images) * op.heads * runs, begin = team.begin(items);
  for (Index item = begin; item < team.end(items); ++item) {
    const int image = item / runs / op.heads, head = item / runs % op.heads;
    const int first = item % runs * kQueries, count = lesser(kQueries, pixels - first);
    const auto own = [&](const Map& map) { return plane(map, group, image, head * blocks); };
    if (item == begin || first == 0) {
      pack_keys(own(op.residuals[0]), channels, pixels, op.scale, keys);
      pack_values(own(op.residuals[1]), blocks, pixels, values);
    }
    for (int block = 0; block < blocks; ++block)
      __builtin_memcpy(rows + block * count, own(op.source) + Index(block) * pixels + first,
                       count * sizeof(Vec));
    for_each_panel(key_blocks, [&](int start, int width) {
      multiply({reinterpret_cast<float*>(rows), keys + Index(start) * channels,
                logits + Index(start) * count, channels, count},
               width);
    });
    float shares[kQueries];
    for (int row = 0; row < count; ++row) shares[row] = exponentiate(logits + row, count, pixels);
    for_each_panel(blocks, [&](int start, int width) {
      multiply({reinterpret_cast<float*>(logits), values + Index(start) * pixels,
                rows + start * count, pixels, count},
               width);
    });
    for (int block = 0; block < blocks; ++block) {
      Vec* const target = own(op.target) + Index(block) * pixels + first;
      for (int row = 0; row < count; ++row) target[row] = rows[block * count + row] * shares[row];
    }
  }
}

}  // namespace
}  // namespace ncsn
