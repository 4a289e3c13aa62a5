// The operations that work a row at a time: pooling, resampling and changes of layout.
#pragma once

#include "norm.h"

namespace ncsn {
namespace {

constexpr int kPool = 5, kPoolReach = kPool / 2;

// Calls body(image, channel block, y) for this thread's share of the map's rows.
template <class Body>
NCSN_INLINE void for_each_row(const Map& map, const Group& group, Team team, Body body) {
  const Index rows = Index(group.images) * map.height, end = team.end(rows);
  for (Index row = team.begin(rows); row < end;) {
    const int image = row / map.height, top = row % map.height;
    const int bottom = lesser<Index>(map.height, top + end - row);
    for (int block = 0; block < map.blocks; ++block)
      for (int y = top; y < bottom; ++y) body(image, block, y);
    row += bottom - top;
  }
}

// The mean is of normalised values, with zero padding. The maximum never follows a norm.
template <bool kMax>
void pool(const Operation& op, const Group& group, Team team) {
  const int height = op.source.height, width = op.source.width;
  for_each_row(op.target, group, team, [&](int image, int block, int y) {
    const Vec* lines[kPool];
    float inside[kPool], count = 0;
#pragma GCC unroll 16
    for (int k = 0; k < kPool; ++k) {
      const int wanted = y + k - kPoolReach, clamped = lesser(greater(wanted, 0), height - 1);
      lines[k] = plane(op.source, group, image, block) + Index(clamped) * width;
      count += inside[k] = wanted == clamped;
    }
    const Affine affine = affine_of(op, group, image, block);
    const Vec scale = affine.scale * (1.f / (kPool * kPool)),
              shift = affine.shift * (count / (kPool * kPool));
    const auto join = [](Vec a, Vec b) { return kMax ? (b != b ? b : greater(a, b)) : a + b; };
    const Vec padding = splat(kMax ? -__builtin_inff() : 0);
    const auto column = [&](int x) {
      if (x >= width) return padding;
      Vec joined = padding;
#pragma GCC unroll 16
      for (int k = 0; k < kPool; ++k)
        joined = join(joined, kMax ? lines[k][x] : lines[k][x] * inside[k]);
      return kMax ? joined : joined * scale + shift;
    };
    Vec* const out = plane(op.target, group, image, block) + Index(y) * width;
    Vec a = padding, b = padding, c = column(0), d = column(1);
    for (int x = 0; x < width; ++x) {
      const Vec e = column(x + kPoolReach);
      out[x] = join(join(join(a, b), join(c, d)), e);
      a = b, b = c, c = d, d = e;
    }
  });
}

// The two source coordinates that a target coordinate lies between, with aligned corners.
struct Between {
  int low, high;
  float weight;

  Between(int at, float ratio, int size)
      : low(lesser(int(at * ratio), size - 1)),
        high(lesser(low + 1, size - 1)),
        weight(at * ratio - low) {}
};

void resize(const Operation& op, const Group& group, Team team) {
  const Map &source = op.source, &target = op.target;
  const float down = float(source.height - 1) / greater(target.height - 1, 1);
  const float across = float(source.width - 1) / greater(target.width - 1, 1);
  for_each_row(target, group, team, [&](int image, int block, int y) {
    const Between row(y, down, source.height);
    const Vec* const upper = plane(source, group, image, block) + Index(row.low) * source.width;
    const Vec* const lower = upper + Index(row.high - row.low) * source.width;
    Vec* const out = plane(target, group, image, block) + Index(y) * target.width;
    for (int x = 0; x < target.width; ++x) {
      const Between col(x, across, source.width);
      const Vec left = upper[col.low] + row.weight * (lower[col.low] - upper[col.low]);
      const Vec right = upper[col.high] + row.weight * (lower[col.high] - upper[col.high]);
      out[x] = left + col.weight * (right - left);
    }
  });
}

// The first tap that meets a pixel, and not a zero put between two, for an output at `start`.
NCSN_INLINE int first_tap(int start, int up) { return start < 0 ? -start : (up - start % up) % up; }

void filter(const Operation& op, const Group& group, Team team) {
  const float* const taps = op.filter.taps;
  const int size = op.filter.size, up = op.filter.up, down = op.filter.down, pad = op.filter.pad;
  const int height = op.source.height, width = op.source.width;
  for_each_row(op.target, group, team, [&](int image, int block, int y) {
    const Vec* const source = plane(op.source, group, image, block);
    Vec* const out = plane(op.target, group, image, block) + Index(y) * op.target.width;
    const int top = y * down - pad, first_down = first_tap(top, up),
              first_row = (top + first_down) / up;
    for (int x = 0; x < op.target.width; ++x) {
      const int left = x * down - pad, first_across = first_tap(left, up),
                first_col = (left + first_across) / up;
      Vec sum = {};
      for (int i = first_down, row = first_row; i < size && row < height; i += up, ++row)
        for (int j = first_across, col = first_col; j < size && col < width; j += up, ++col)
          sum += taps[(size - i) * size - 1 - j] * source[Index(row) * width + col];
      out[x] = sum;
    }
  });
}

// Between a map and a tensor, in either direction.
template <bool kIngest>
void transfer(const Operation& op, const Group& group, Team team) {
  const Map& map = kIngest ? op.target : op.source;
  const Tensor tensor = op.tensor;
  for_each_row(map, group, team, [&](int image, int block, int y) {
    Vec* const line = plane(map, group, image, block) + Index(y) * map.width;
    const int lanes = lesser(kLanes, map.channels - block * kLanes);
    float* pixel = tensor.values + (group.first + image) * tensor.strides[0] +
                   block * kLanes * tensor.strides[1] + y * tensor.strides[2];
    for (int x = 0; x < map.width; ++x, pixel += tensor.strides[3]) {
      if (lanes == kLanes && tensor.strides[1] == 1) {
        kIngest ? __builtin_memcpy(line + x, pixel, sizeof(Vec))
                : __builtin_memcpy(pixel, line + x, sizeof(Vec));
        if (kIngest) line[x] = (line[x] - tensor.centre) * tensor.scale;
        continue;
      }
      if (kIngest) line[x] = Vec{};
      float* const values = reinterpret_cast<float*>(line + x);
      for (int lane = 0; lane < lanes; ++lane) {
        float& value = pixel[lane * tensor.strides[1]];
        kIngest ? values[lane] = (value - tensor.centre)* tensor.scale : value = values[lane];
      }
    }
  });
}

}  // namespace
}  // namespace ncsn
