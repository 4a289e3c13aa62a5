// The operations that work a row at a time: pooling, resizing and changes of layout.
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
      lines[k] = plane(op.source, group.slot + image, block) + Index(clamped) * width;
      count += inside[k] = wanted == clamped;
    }
    const Affine affine = affine_of(op, group, image, block);
    const Vec scale = affine.scale * (1.f / (kPool * kPool)),
              shift = affine.shift * (count / (kPool * kPool));
    const auto join = [](Vec a, Vec b) { return kMax ? greater(a, b) : a + b; };
    const Vec padding = splat(kMax ? -__builtin_inff() : 0);
    const auto column = [&](int x) {
      if (x >= width) return padding;
      Vec joined = padding;
#pragma GCC unroll 16
      for (int k = 0; k < kPool; ++k)
        joined = join(joined, kMax ? lines[k][x] : lines[k][x] * inside[k]);
      return kMax ? joined : joined * scale + shift;
    };
    Vec* const out = plane(op.target, group.slot + image, block) + Index(y) * width;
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
    const Vec* const upper =
        plane(source, group.slot + image, block) + Index(row.low) * source.width;
    const Vec* const lower = upper + Index(row.high - row.low) * source.width;
    Vec* const out = plane(target, group.slot + image, block) + Index(y) * target.width;
    for (int x = 0; x < target.width; ++x) {
      const Between col(x, across, source.width);
      const Vec left = upper[col.low] + row.weight * (lower[col.low] - upper[col.low]);
      const Vec right = upper[col.high] + row.weight * (lower[col.high] - upper[col.high]);
      out[x] = left + col.weight * (right - left);
    }
  });
}

// Calls body(offset in [image][channel][y][x], the value in the map) for this thread's values.
template <class Body>
NCSN_INLINE void for_each_value(const Map& map, const Group& group, Team team, Body body) {
  for_each_row(map, group, team, [&](int image, int block, int y) {
    const Index row = Index(y) * map.width;
    float* const line = reinterpret_cast<float*>(plane(map, group.slot + image, block) + row);
    for (int lane = 0; lane < lesser(kLanes, map.channels - block * kLanes); ++lane) {
      const Index planar =
          (Index(image) * map.channels + block * kLanes + lane) * map.pixels() + row;
      for (int x = 0; x < map.width; ++x) body(planar + x, line[x * kLanes + lane]);
    }
  });
}

}  // namespace
}  // namespace ncsn
