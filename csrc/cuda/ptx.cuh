// Every PTX instruction that the kernel uses. The tests put a model for the host in this file's
// place.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#define NCSN_DEVICE __device__ __forceinline__

namespace ncsn {

NCSN_DEVICE int thread_index() { return threadIdx.x; }
NCSN_DEVICE int block_index() { return blockIdx.x; }
NCSN_DEVICE void block_barrier() { __syncthreads(); }

NCSN_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

NCSN_DEVICE std::uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}
NCSN_DEVICE void store_shared(char* target, uint4 value) {
  *reinterpret_cast<uint4*>(target) = value;
}

NCSN_DEVICE float2 unpack_halves(std::uint32_t bits) {
  return __half22float2(reinterpret_cast<const __half2&>(bits));
}

NCSN_DEVICE std::uint32_t pack_halves(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const std::uint32_t&>(pair);
}

NCSN_DEVICE float fast_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}

NCSN_DEVICE float fast_divide(float x, float y) { return __fdividef(x, y); }

// 16 bytes, from global to shared memory.
NCSN_DEVICE void copy_async(char* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)),
               "l"(__cvta_generic_to_global(source))
               : "memory");
}

NCSN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
NCSN_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
NCSN_DEVICE void load_matrices(std::uint32_t (&out)[4], const char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

NCSN_DEVICE void mma_m16n8k16(float (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                              std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "
      "%9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Makes this thread's writes to shared memory visible to wgmma.
NCSN_DEVICE void async_proxy_fence() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
NCSN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NCSN_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
NCSN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the register across a fence or a wait.
NCSN_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

#define NCSN_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NCSN_32(i)                                                                         \
  NCSN_4(i), NCSN_4(i + 4), NCSN_4(i + 8), NCSN_4(i + 12), NCSN_4(i + 16), NCSN_4(i + 20), \
      NCSN_4(i + 24), NCSN_4(i + 28)
// "%t0, %t1, ..., %t9, " for the tens t.
#define NCSN_TEN(t)                                                                                \
  "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t \
  "9, "

// d += A B, with both operands K-major in shared memory.
NCSN_DEVICE void wgmma_m64n256k16(float (&d)[128], std::uint64_t a, std::uint64_t b) {
  asm volatile(
      // clang-format off
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
      NCSN_TEN() NCSN_TEN(1) NCSN_TEN(2) NCSN_TEN(3) NCSN_TEN(4) NCSN_TEN(5)
      NCSN_TEN(6) NCSN_TEN(7) NCSN_TEN(8) NCSN_TEN(9) NCSN_TEN(10) NCSN_TEN(11)
      "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1, 1, 1, 0, 0;"
      // clang-format on
      : NCSN_32(0), NCSN_32(32), NCSN_32(64), NCSN_32(96)
      : "l"(a), "l"(b)
      : "memory");
}

}  // namespace ncsn
