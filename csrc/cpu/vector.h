// The widest vector of this translation unit's instruction set, and elementary functions on it.
#pragma once

#include "types.h"

#define NCSN_INLINE inline __attribute__((always_inline))

// Everything that is compiled once for each instruction set has internal linkage.
namespace ncsn {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr float kLeakySlope = 0.2f;
constexpr int kPrefetchedVectors = 64;  // how far ahead a pass over a plane asks for memory

typedef float Vec __attribute__((vector_size(4 * kLanes), may_alias));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));

template <class T>
NCSN_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
NCSN_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

NCSN_INLINE Vec splat(float value) { return value - Vec{}; }
NCSN_INLINE Vec* vectors(float* values) { return reinterpret_cast<Vec*>(values); }
NCSN_INLINE const Vec* vectors(const float* values) { return reinterpret_cast<const Vec*>(values); }

NCSN_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

NCSN_INLINE Index slot_of(const Map& map, const Group& group, Index image) {
  return (map.lasting ? group.first : group.slot) + image;
}

NCSN_INLINE Vec* plane(const Map& map, const Group& group, Index image, int block) {
  return vectors(map.values) + (slot_of(map, group, image) * map.blocks + block) * map.pixels();
}

// Calls body(image, channel block) for this thread's share of the map's planes.
template <class Body>
NCSN_INLINE void for_each_plane(const Map& map, const Group& group, Team team, Body body) {
  const Index planes = Index(group.images) * map.blocks;
  for (Index i = team.begin(planes); i < team.end(planes); ++i)
    body(i / map.blocks, i % map.blocks);
}

// The means of a map's channels, and after them the variances.
NCSN_INLINE Vec* moments_of(const Map& map, const Group& group, Index image) {
  return vectors(map.moments) + slot_of(map, group, image) * 2 * map.blocks;
}

NCSN_INLINE Vec square_root(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// e^x = power * (1 + fraction) for x < 88, with power = 2^n and fraction = e^r - 1, |r| <= ln(2)
// / 2.
struct Exponential {
  Vec power, fraction;

  NCSN_INLINE explicit Exponential(Vec x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // leaves n + 127 in the low bits
    const Vec rounded = x * 1.44269504f + kRounder;
    const Vec r = x - (rounded - kRounder) * 0.693147181f;
    const Vec series = 1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))));
    power = Vec(Words(rounded) << 23);
    fraction = r + r * r * series;
  }
};

NCSN_INLINE Vec exp_minus_one(Vec x) {
  const Exponential e(greater(x, splat(-80)));
  return e.power * e.fraction + (e.power - 1);
}

// At least e^-50, so that its products do not become subnormal numbers, which are slow.
NCSN_INLINE Vec exponential(Vec x) {
  const Exponential e(greater(x, splat(-50)));
  return e.power * e.fraction + e.power;
}

template <Activation kind>
NCSN_INLINE Vec activate(Vec x) {
  if constexpr (kind == Activation::elu) return x > 0 ? x : exp_minus_one(x);
  if constexpr (kind == Activation::relu) return greater(x, Vec{});
  if constexpr (kind == Activation::lrelu) return greater(x, kLeakySlope * x);
  if constexpr (kind == Activation::swish) return x / (2 + exp_minus_one(lesser(-x, splat(80))));
  return x;
}

// Calls body.template operator()<kind>(), so that loops in the body hold no switch.
template <class Body>
NCSN_INLINE void with_activation(Activation kind, Body body) {
  switch (kind) {
    case Activation::none:
      return body.template operator()<Activation::none>();
    case Activation::elu:
      return body.template operator()<Activation::elu>();
    case Activation::relu:
      return body.template operator()<Activation::relu>();
    case Activation::lrelu:
      return body.template operator()<Activation::lrelu>();
    case Activation::swish:
      return body.template operator()<Activation::swish>();
  }
}

}  // namespace
}  // namespace ncsn
