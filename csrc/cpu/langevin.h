// The Langevin update with its Philox noise. ncsn_fast/backends/philox.py defines the noise.
#pragma once

#include "vector.h"

namespace ncsn {
namespace {

// ln(x) for a positive normal x = 2^e m: e ln(2) + 2 atanh((m - 1) / (m + 1)), m near 1.
NCSN_INLINE Vec logarithm(Vec x) {
  const Ints exponent = (Ints(x) - 0x3F3504F3) >> 23;  // the bits of sqrt(1/2)
  const Vec m = Vec(Words(x) - (Words(exponent) << 23));
  const Vec t = (m - 1) / (m + 1), t2 = t * t;
  const Vec series = 2 + t2 * (2.f / 3 + t2 * (2.f / 5 + t2 * (2.f / 7 + t2 * (2.f / 9))));
  return __builtin_convertvector(exponent, Vec) * 0.693147181f + t * series;
}

// sin(2 pi u) for u in [-1/2, 1/2].
NCSN_INLINE Vec sine_of_turns(Vec u) {
  const Vec x = 6.28318531f * greater(lesser(u, 0.5f - u), -0.5f - u), x2 = x * x;
  const Vec tail = 1.f / 5040 - x2 * (1.f / 362880 - x2 * (1.f / 39916800));
  return x * (1 - x2 * (1.f / 6 - x2 * (1.f / 120 - x2 * tail)));
}

// The normals of counters [first, first + count), by quarter of the image.
void draw_normals(std::uint64_t seed, std::uint64_t index, std::uint32_t draw, Index first,
                  int count, Vec (*normals)[kUpdateChunk / kLanes]) {
  const int used = (count + kLanes - 1) / kLanes;
  alignas(Vec) std::uint32_t words[4][kUpdateChunk];
#pragma omp simd
  for (int i = 0; i < used * kLanes; ++i) {
    std::uint32_t a = first + i, b = draw, c = index, d = index >> 32, low = seed,
                  high = seed >> 32;
#pragma GCC unroll 16
    for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
      const std::uint64_t one = std::uint64_t(a) * 0xD2511F53, two = std::uint64_t(c) * 0xCD9E8D57;
      a = (two >> 32) ^ b ^ low, c = (one >> 32) ^ d ^ high;
      b = two, d = one;
    }
    words[0][i] = a, words[1][i] = b, words[2][i] = c, words[3][i] = d;
  }
  for (int pair = 0; pair < 4; pair += 2) {
    for (int i = 0; i < used; ++i) {
      Words radius_bits, angle_bits;
      __builtin_memcpy(&radius_bits, &words[pair][i * kLanes], sizeof(Words));
      __builtin_memcpy(&angle_bits, &words[pair + 1][i * kLanes], sizeof(Words));
      const Vec uniform = (__builtin_convertvector(Ints(radius_bits >> 1), Vec) + 0.5f) * 0x1p-31f;
      const Vec radius = square_root(-2 * logarithm(uniform));
      // Read as signed, the bits are the same angle in [-1/2, 1/2) turns.
      const auto turns = [](Words bits) {
        return __builtin_convertvector(Ints(bits) >> 8, Vec) * 0x1p-24f;
      };
      normals[pair][i] = radius * sine_of_turns(turns(angle_bits + 0x40000000u));
      normals[pair + 1][i] = radius * sine_of_turns(turns(angle_bits));
    }
  }
}

// Calls work(where they start in the image, how many, z, the last step's z) for the four runs of
// values that one chunk of counters covers.
template <class Work>
void with_noise(const Update& update, Index image, Index chunk, Work work) {
  const Index values = update.values, quarter = (values + 3) / 4, first = chunk * kUpdateChunk;
  const std::uint32_t draw = update.row.draw;
  const bool carries = update.row.carry != 0;
  const int count = lesser(kUpdateChunk, quarter - first);
  Vec fresh[4][kUpdateChunk / kLanes], last[4][kUpdateChunk / kLanes];
  draw_normals(update.seed, update.indices[image], draw, first, count, fresh);
  if (carries) draw_normals(update.seed, update.indices[image], draw - 1, first, count, last);
  for (int part = 0; part < 4; ++part) {
    const Index start = part * quarter + first;
    work(start, lesser<Index>(count, values - start), reinterpret_cast<const float*>(fresh[part]),
         reinterpret_cast<const float*>(carries ? last[part] : fresh[part]));
  }
}

// One thread sums a whole image, so that the result does not depend on how many there are.
void find_ratios(const Update& update, Index first_image, Index end_image) {
  for (Index image = first_image; image < end_image; ++image) {
    double noise = 0, output = 0;
    for (Index chunk = 0; update.row.adapts && chunk < chunks_of(update.values); ++chunk) {
      with_noise(update, image, chunk, [&](Index start, Index length, const float* z, auto) {
        const float* const own = update.output + image * update.values + start;
        for (Index i = 0; i < length; ++i) noise += z[i] * z[i], output += double(own[i]) * own[i];
      });
    }
    update.ratios[image] = update.row.adapts ? __builtin_sqrt(noise / output) : 1;
  }
}

void langevin(const Update& update, Index begin, Index end) {
  const Row row = update.row;
  const Index values = update.values, chunks = chunks_of(values);
  for (Index item = begin; item < end; ++item) {
    const Index image = item / chunks;
    const auto update_run = [&](Index start, Index length, const float* z, const float* carried) {
      float* const x = update.x + image * values + start;
      const float* const output = update.output + image * values + start;
      if (!update.history) {
        for (Index i = 0; i < length; ++i)
          x[i] += row.drift * output[i] + row.noise * z[i] + row.carry * carried[i];
      } else {
        float* const history = update.history + image * kHistory * values + start;
        const float ratio = update.ratios[image];
        const float drift = ratio * ratio * row.drift, noise = ratio * row.noise;
        for (Index i = 0; i < length; ++i) {
          float later = x[i] + row.to_denoised * output[i];
          later = later < row.low ? row.low : later > row.high ? row.high : later;
          float sum = drift * output[i] + noise * z[i] + row.carry * carried[i];
          for (int age = 0; age < kHistory; ++age) {
            const float earlier = history[age * values + i];
            sum += row.denoised[age] * later;
            history[age * values + i] = later;
            later = earlier;
          }
          x[i] = row.keep * x[i] + (sum + row.denoised[kHistory] * later);
        }
      }
      for (Index i = 0; update.known && i < length; ++i) {
        const float known = update.known[image * values + start + i];
        x[i] = known != known ? x[i] : known + row.known_sigma * z[i];
      }
    };
    with_noise(update, image, item % chunks, update_run);
  }
}

}  // namespace
}  // namespace ncsn
