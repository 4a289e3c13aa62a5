// The kernel's ptx.cuh for the host, written from the PTX manual.
//
// A copy lands as early as it may, and a wgmma reads its operands as late as it may. A slot that is
// filled or freed too soon then gives a wrong result.
#pragma once

#include <math.h>

#include <cstdint>

#include "threads.h"

#define NCSN_DEVICE inline
#define __global__
#define __shared__
#define __grid_constant__
#define __align__(bytes)
#define __launch_bounds__(...)
#define __expf expf
#define __fdividef(a, b) ((a) / (b))

using u32 = unsigned int;
using u64 = unsigned long long;
using Half = unsigned short;
using HalfPair = u32;

// The build checks their alignment at every access.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }
inline float rsqrtf(float x) noexcept { return 1 / sqrtf(x); }

extern "C" {
alignas(1024) char memory[kSharedBytes];
}

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - memory;
}

// The 64-byte swizzle: bits 7 and 8 of an address flip its bits 4 and 5.
inline u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x30); }

struct Barrier {
  int bytes;
  unsigned char arrivals, missing, parity;

  void initialise(int count) { bytes = parity = 0, arrivals = missing = count; }
  void arrive() { --missing, end_phase_if_complete(); }
  void arrive_and_expect(int more) { bytes += more, arrive(); }
  void deliver(int count) { bytes -= count, end_phase_if_complete(); }

  void wait_for_end_of(u32 phase) {
    model::wait_until([&] { return parity != phase; });
  }

  void end_phase_if_complete() {
    if (missing == 0 && bytes == 0) missing = arrivals, parity ^= 1;
    ++model::events;
  }
};
static_assert(sizeof(Barrier) == 8);

inline void meet_stagers() { model::stagers.attend(128); }
inline void publish_shared_writes() {}
inline void wait_for_earlier_kernels() {}
inline void let_next_kernel_start() {}
inline void prefetch_line(const void*) {}
template <int>
void lower_registers_to() {}
template <int>
void raise_registers_to() {}

struct alignas(64) TensorMap {
  const char* start;
  u64 sizes[5], strides[5];
  u32 box[5];
};

inline void copy_box(void* target, const TensorMap& map, const int (&corner)[5], Barrier& arrived) {
  model::require(shared_address(target) % 512 == 0 && corner[0] % 16 == 0, "a misaligned copy");
  const u32 bytes = map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4];
  for (u32 byte = 0; byte < bytes; ++byte) {
    u64 offset = 0;
    bool inside = true;
    for (u32 axis = 0, rest = byte; axis < 5; rest /= map.box[axis++]) {
      const u64 index = corner[axis] + rest % map.box[axis];
      inside &= index < map.sizes[axis];
      offset += index * map.strides[axis];
    }
    memory[swizzled(shared_address(target) + byte)] = inside ? map.start[offset] : 0;
  }
  arrived.deliver(bytes);
}

inline uint4 load_ahead(const void* pointer) { return *static_cast<const uint4*>(pointer); }

inline float not_a_number() { return NAN; }

// A float of `kMantissa` bits and this bias, whose sign is bit kSign.
template <int kSign, int kMantissa, int kBias>
float decoded(u32 bits) {
  const u32 size = bits & ((1 << kSign) - 1), exponent = size >> kMantissa;
  const u32 mantissa = size % (1 << kMantissa) + (exponent ? 1 << kMantissa : 0);
  const float x = ldexpf(mantissa, (exponent ? exponent : 1) - kBias - kMantissa);
  return bits >> kSign & 1 ? -x : x;
}

// To the nearest, and to the even one of two. A larger value gives `most`.
template <int kSign, int kMantissa, int kBias>
u32 encoded(float x, u32 most) {
  if (isnan(x)) return (1 << kSign) - 1;
  const float size = fminf(fabsf(x), 1e9f);
  const int exponent = ilogbf(fmaxf(size, ldexpf(1, 1 - kBias)));
  const u32 bits =
      ((exponent + kBias - 1) << kMantissa) + lrintf(ldexpf(size, kMantissa - exponent));
  return min(bits, most) | (x < 0) << kSign;
}

inline float from_half(Half bits) {
  const u32 size = bits & 0x7FFF;
  return size > 0x7C00 ? NAN : decoded<15, 10, 15>(bits) * (size == 0x7C00 ? INFINITY : 1);
}
inline float from_e4m3(u32 bits) { return (bits & 0x7F) == 0x7F ? NAN : decoded<7, 3, 7>(bits); }

inline float2 to_floats(HalfPair pair) { return {from_half(pair), from_half(pair >> 16)}; }
inline HalfPair to_halves(float low, float high) {
  return encoded<15, 10, 15>(low, 0x7C00) | encoded<15, 10, 15>(high, 0x7C00) << 16;
}
inline u32 to_e4m3(float low, float high) {
  return encoded<7, 3, 7>(low, 0x7E) | encoded<7, 3, 7>(high, 0x7E) << 8;
}

enum class Swizzle : u64 { kNone = 0, k64Bytes = 2 };
inline u64 matrix_descriptor(const void* start, u32 along, u32 across, Swizzle swizzle) {
  return shared_address(start) >> 4 | u64(along >> 4) << 16 | u64(across >> 4) << 32 |
         u64(swizzle) << 62;
}

namespace model {

constexpr int kDepth = kFp8 ? 32 : 16;
inline float operand_values[1 << 16];  // by their bits

inline void read_row(u64 descriptor, int row, float (&values)[kDepth]) {
  const u32 start = (descriptor & 0x3FFF) * 16, along = (descriptor >> 16 & 0x3FFF) * 16;
  const u32 eight_rows = start + row / 8 * (descriptor >> 32 & 0x3FFF) * 16;
  for (int i = 0; i < kDepth; ++i) {
    const u32 byte = i * 32 / kDepth;
    const u32 at = descriptor >> 62 ? swizzled(eight_rows + row % 8 * 64 + byte)
                                    : eight_rows + row % 8 * 16 + byte / 16 * along + byte % 16;
    values[i] = operand_values[kFp8 ? memory[at] & 0xFF : reinterpret_cast<Half&>(memory[at])];
  }
}

struct Product {
  float* sums;
  int count, adds, group;
  u64 a, b;

  // A warp has 16 rows. A thread has two of them, 8 apart, at two columns of every 8.
  void run() const {
    const int thread = threadIdx.x % 128;
    float rows[2][kDepth], column[kDepth];
    for (int i = 0; i < 2; ++i) read_row(a, thread / 32 * 16 + thread % 32 / 4 + 8 * i, rows[i]);
    for (int i = 0; i < count; ++i) {
      read_row(b, i / 4 * 8 + thread % 4 * 2 + i % 2, column);
      float sum = adds ? sums[i] : 0;
      for (int k = 0; k < kDepth; ++k) sum += rows[i / 2 % 2][k] * column[k];
      sums[i] = sum;
    }
  }
};

struct Queue {
  Product products[64];
  int first, end, groups;
};
inline Queue queues[kMostThreads];

}  // namespace model

inline void wgmma_begin() { __syncwarp(); }
inline void wgmma_commit() { ++model::queues[threadIdx.x].groups; }

template <int kStillRunning>
void wgmma_wait() {
  __syncwarp();
  auto& [products, first, end, groups] = model::queues[threadIdx.x];
  for (; first < end && products[first % 64].group < groups - kStillRunning; ++first) {
    products[first % 64].run();
  }
  __syncwarp();
}

template <int kCount>
void wgmma(float (&sums)[kCount], u64 a, u64 b, int adds) {
  auto& [products, first, end, groups] = model::queues[threadIdx.x];
  products[end++ % 64] = {sums, kCount, adds, groups, a, b};
}

template <int kCount>
void pin(float (&)[kCount]) {}
