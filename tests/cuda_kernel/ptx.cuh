// The PTX of csrc/cuda/ptx.cuh, modelled on the host from the PTX manual. A block is 256 threads.
//
// Asynchronous instructions are as unhelpful as the manual allows: they finish only when waited
// for, and may start at once. So a copy spoils its target when issued, and a product must find the
// same operands when it is waited for as when it was issued.
#pragma once

#include <pthread.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

#define NCSN_DEVICE inline

struct alignas(16) uint4 {
  std::uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct float2 {
  float x, y;
};

namespace model {

using Row = std::array<_Float16, 8>;

inline void require(bool holds, const char* fault) {
  if (!holds) std::fprintf(stderr, "PTX model: %s\n", fault), std::_Exit(3);
}

struct Warp {
  pthread_barrier_t barrier;
  struct Lane {
    const char* row;
    std::uint32_t a[4], b[2];
  } lanes[2][32];
};

struct Block {
  int index;
  char* shared;
  char* async_view;  // what wgmma sees: the writes that a proxy fence has published
  pthread_barrier_t barrier;
  Warp warps[8];
};

struct Copy {
  char* target;
  const void* source;
};
struct Operand {
  std::uint32_t address;
  Row values;
};
struct Multiplication {
  float* sums;
  Operand a[2][2], b[64][2];
};

struct Thread {
  Block* block;
  int index, turn = 0;
  bool fenced = false;
  std::vector<std::uint32_t> unpublished;
  std::deque<std::vector<Copy>> copies{1};  // the last group is the open one
  std::deque<std::vector<Multiplication>> products{1};
};

inline thread_local Thread self;

// Each lane offers something, and sees what all have offered.
inline const Warp::Lane* exchange(Warp::Lane mine) {
  Warp& warp = self.block->warps[self.index / 32];
  Warp::Lane* const lanes = warp.lanes[self.turn ^= 1];
  lanes[self.index % 32] = mine;
  pthread_barrier_wait(&warp.barrier);
  return lanes;
}

// Rows come in core matrices of 8 x 16 bytes. K-major and unswizzled, "stride" steps from one to
// the next along the rows, and "leading" along K.
inline Operand read_operand(std::uint64_t descriptor, int row, int k_half) {
  require((descriptor & ~0x00003FFF3FFF3FFFull) == 0, "a descriptor sets swizzle or reserved bits");
  const auto field = [&](int bit) { return std::uint32_t(descriptor >> bit & 0x3FFF) << 4; };
  Operand operand = {field(0) + row / 8 * field(32) + row % 8 * 16 + k_half * field(16), {}};
  std::memcpy(&operand.values, self.block->async_view + operand.address, 16);
  return operand;
}

inline float dot(const Operand (&a)[2], const Operand (&b)[2]) {
  float sum = 0;
  for (int half = 0; half < 2; ++half) {
    const Row x = a[half].values, y = b[half].values;
    for (int k = 0; k < 8; ++k) sum += float(x[k]) * float(y[k]);
  }
  return sum;
}

template <int kRows>
void require_unchanged(const Operand (&operands)[kRows][2]) {
  for (const auto& row : operands)
    for (const Operand& operand : row)
      require(!std::memcmp(&operand.values, self.block->shared + operand.address, 16),
              "wgmma's operand was unpublished, or changed while in use");
}

}  // namespace model

namespace ncsn {

inline int thread_index() { return model::self.index; }
inline int block_index() { return model::self.block->index; }
inline void block_barrier() { pthread_barrier_wait(&model::self.block->barrier); }
inline char* shared_memory() { return model::self.block->shared; }
inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory();
}
inline float fast_exp(float x) { return std::exp(x); }
inline float fast_divide(float x, float y) { return x / y; }
inline void pin_register(float&) {}

inline float2 unpack_halves(std::uint32_t bits) {
  const auto pair = std::bit_cast<std::array<_Float16, 2>>(bits);
  return {float(pair[0]), float(pair[1])};
}

inline std::uint32_t pack_halves(float low, float high) {
  return std::bit_cast<std::uint32_t>(std::array{_Float16(low), _Float16(high)});
}

inline void store_shared(char* target, uint4 value) {
  *reinterpret_cast<uint4*>(target) = value;
  model::self.unpublished.push_back(shared_address(target));
}

inline void copy_async(char* target, const void* source) {
  *reinterpret_cast<uint4*>(target) = {~0u, ~0u, ~0u, ~0u};
  model::self.copies.back().push_back({target, source});
}

inline void commit_copies() { model::self.copies.emplace_back(); }

template <int kPending>
void wait_for_copies() {
  for (auto& groups = model::self.copies; groups.size() > kPending + 1; groups.pop_front())
    for (const model::Copy& copy : groups.front())
      store_shared(copy.target, *static_cast<const uint4*>(copy.source));
}

inline void async_proxy_fence() {
  for (const std::uint32_t address : model::self.unpublished)
    std::memcpy(model::self.block->async_view + address, shared_memory() + address, 16);
  model::self.unpublished.clear();
}

// Lane l gets elements 2 (l % 4) and the next of row l / 4 of each matrix.
inline void load_matrices(std::uint32_t (&out)[4], const char* row) {
  model::require(shared_address(row) % 16 == 0, "ldmatrix needs rows aligned to 16 bytes");
  const int lane = thread_index() % 32;
  const auto* const lanes = model::exchange({row, {}, {}});
  for (int matrix = 0; matrix < 4; ++matrix)
    std::memcpy(&out[matrix], lanes[matrix * 8 + lane / 4].row + lane % 4 * 4, 4);
}

// With g = lane / 4 and t = lane % 4: a[i] is row g + 8 (i % 2) at k = 2t + 8 (i / 2); b[i] is
// column g at k = 2t + 8i; d[i] is row g + 8 (i / 2), column 2t + i % 2.
inline void mma_m16n8k16(float (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                         std::uint32_t b1) {
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  const auto* const lanes = model::exchange({nullptr, {a[0], a[1], a[2], a[3]}, {b0, b1}});
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; k += 2) {
      const float2 x = unpack_halves(lanes[4 * g + k % 8 / 2].a[i / 2 + k / 8 * 2]);
      const float2 y = unpack_halves(lanes[4 * (2 * t + i % 2) + k % 8 / 2].b[k / 8]);
      d[i] += x.x * y.x + x.y * y.y;
    }
}

inline void wgmma_fence() { model::self.fenced = true; }
inline void wgmma_commit() { model::self.products.emplace_back(); }

// Warp w of the group has rows 16w + g and 8 further; d[4j + i] is as for mma, 8j columns on.
inline void wgmma_m64n256k16(float (&d)[128], std::uint64_t a, std::uint64_t b) {
  model::require(model::self.fenced, "the first wgmma needs a wgmma.fence");
  const int warp = thread_index() / 32 % 4, g = thread_index() % 32 / 4, t = thread_index() % 4;
  model::Multiplication& product = model::self.products.back().emplace_back();
  product.sums = d;
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < 2; ++i)
      product.a[i][half] = model::read_operand(a, 16 * warp + g + 8 * i, half);
    for (int i = 0; i < 64; ++i)
      product.b[i][half] = model::read_operand(b, i / 2 * 8 + 2 * t + i % 2, half);
  }
}

template <int kPending>
void wgmma_wait() {
  for (auto& groups = model::self.products; groups.size() > kPending + 1; groups.pop_front())
    for (const model::Multiplication& product : groups.front()) {
      model::require_unchanged(product.a);
      model::require_unchanged(product.b);
      for (int i = 0; i < 128; ++i)
        product.sums[i] += model::dot(product.a[i / 2 % 2], product.b[i / 4 * 2 + i % 2]);
    }
}

}  // namespace ncsn
