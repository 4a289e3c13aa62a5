// What follows the products: bias, residuals, activation, the store and the statistics.
//
// wgmma leaves a thread two rows of the sums, 8 apart, at two pixels of every 8. The weights'
// tensor map orders the filters so that those rows are neighbouring channels. A warp then reads and
// writes whole 32-byte sectors straight from its registers.
#pragma once

#include "activation.cuh"
#include "layout.cuh"
#include "products.cuh"

// Returns the values as they are stored.
NCSN_DEVICE float2 store_pair(Half* at, float first, float second) {
  return to_floats(*reinterpret_cast<HalfPair*>(at) = to_halves(first, second));
}

NCSN_DEVICE float2 store_pair(float* at, float first, float second) {
  return *reinterpret_cast<float2*>(at) = {first, second};
}

class Epilogue {
 public:
  // Asks for all that the epilogue will read, which then arrives during the products.
  NCSN_DEVICE Epilogue(const Arguments& arguments, const Job& job, int team)
      : arguments_(arguments), job_(job) {
    const int thread = threadIdx.x % kWarpgroup, first = job.filter + team * kTeamFilters;
    channel_ = first + thread / 4 * 2;
    column_ = job.left + thread % 4 * 2;
    if (!has_channels()) return;
    bias_ = pair_at(arguments.bias + u64(job.image) * arguments.bias_step);
    if (kFp8) scales_ = pair_at(arguments.scales);
#pragma unroll
    for (const Half* residual : arguments.residuals) {
      if (!residual) break;
      for (int pixel = thread; pixel < kTilePixels; pixel += kWarpgroup) {
        const int y = job.top + pixel / kTileColumns, x = job.left + pixel % kTileColumns;
        if (kRagged && (y >= kHeight || x >= kWidth)) continue;
        prefetch_line(job.image_in(residual) + ((y * kWidth + x) * kOutputs + first));
      }
    }
  }

  NCSN_DEVICE void finish(Sums& sums) const {
    if (!has_channels()) return;
    for_each_pixel(sums, [&](float& a, float& b, int) {
      a = a * scales_.x + bias_.x, b = b * scales_.y + bias_.y;
    });
#pragma unroll 1
    for (int i = 0; i < 2 && arguments_.residuals[i]; ++i) {
      const Half* own = corner_in(arguments_.residuals[i]);
      for_each_pixel(sums, [&](float& a, float& b, int at) {
        const float2 pair = to_floats(*reinterpret_cast<const HalfPair*>(own + at));
        a += pair.x, b += pair.y;
      });
    }
    if (const float scale = arguments_.scale; scale != 1) {
#pragma unroll
      for (float& y : sums) y *= scale;
    }
    if (arguments_.activates_target) {
      // 0 * y keeps an overflow to -inf from vanishing into the activation.
#pragma unroll
      for (float& y : sums) y = NCSN_AFTER(y) + 0 * y;
    }
    Target* own = corner_in(arguments_.target);
    for_each_pixel(sums, [&](float& a, float& b, int at) {
      const float2 stored = store_pair(own + at, a, b);
      a = stored.x, b = stored.y;
    });
    if (arguments_.statistics) store_statistics(sums);
  }

 private:
  // The same in all of a warp, since channels come in multiples of 16.
  NCSN_DEVICE bool has_channels() const {
    return kOutputs % (kTeams * kTeamFilters) == 0 || channel_ < kOutputs;
  }

  NCSN_DEVICE float2 pair_at(const float* row) const {
    return *reinterpret_cast<const float2*>(row + channel_);
  }

  template <class T>
  NCSN_DEVICE T* corner_in(T* map) const {
    return job_.image_in(map) + ((job_.top * kWidth + column_) * kOutputs + channel_);
  }

  // Calls work(one channel's sum, the next channel's, their distance from the thread's corner).
  template <class Work>
  NCSN_DEVICE void for_each_pixel(Sums& sums, Work work) const {
#pragma unroll
    for (int pixel = 0; pixel < kTilePixels / 4; ++pixel) {
      const int strip_row = pixel / 2, index = 4 * strip_row + pixel % 2;
      const int y = strip_row / kStrips, x = strip_row % kStrips * kStripColumns + pixel % 2;
      if (!kRagged || (y < kHeight - job_.top && x < kWidth - column_)) {
        work(sums[index], sums[index + 2], (y * kWidth + x) * kOutputs);
      }
    }
  }

  // Over the four threads that hold the same channels.
  static NCSN_DEVICE float2 sum_of_four(float2 x) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      x.x += __shfl_xor_sync(~0u, x.x, distance);
      x.y += __shfl_xor_sync(~0u, x.y, distance);
    }
    return x;
  }

  // Of the values as they are stored, in the format of statistics.py.
  NCSN_DEVICE void store_statistics(Sums& sums) const {
    const float count = min(kHeight - job_.top, kRows) * min(kWidth - job_.left, kTileColumns);
    float2 total = {}, squares = {};
    for_each_pixel(sums, [&](float a, float b, int) { total.x += a, total.y += b; });
    total = sum_of_four(total);
    const float2 mean = {total.x / count, total.y / count};
    for_each_pixel(sums, [&](float a, float b, int) {
      squares.x += (a - mean.x) * (a - mean.x), squares.y += (b - mean.y) * (b - mean.y);
    });
    squares = sum_of_four(squares);
    const int part = threadIdx.x % 4;
    if (part == 3) return;
    const u64 row = (u64(job_.image) * kTiles + job_.tile) * 3 + part;
    *reinterpret_cast<float2*>(arguments_.statistics + row * kOutputs + channel_) =
        part == 0   ? float2{count, count}
        : part == 1 ? mean
                    : squares;
  }

  const Arguments& arguments_;
  const Job& job_;
  int channel_, column_;
  float2 bias_ = {}, scales_ = {1, 1};
};
