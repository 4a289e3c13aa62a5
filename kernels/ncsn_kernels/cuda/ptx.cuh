// The Hopper instructions that CUDA C++ has no words for. Shared addresses are 32-bit.
#pragma once

#define NCSN_DEVICE __device__ __forceinline__

using u32 = unsigned int;
using u64 = unsigned long long;
using Half = unsigned short;
using HalfPair = u32;

NCSN_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// An mbarrier. Its phases are numbered from 0, and one ends when enough threads have arrived.
struct Barrier {
  u64 state;

  NCSN_DEVICE void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  NCSN_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The phase then also lasts until copies have delivered this many bytes.
  NCSN_DEVICE void arrive_and_expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // A new barrier counts as having ended a phase of parity 1.
  NCSN_DEVICE void wait_for_end_of(u32 parity) {
    asm volatile(
        "{\n.reg .pred ended;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A barrier for the first warpgroup alone.
NCSN_DEVICE void meet_stagers() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// TMA and wgmma see a thread's earlier writes to shared memory only after this.
NCSN_DEVICE void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A kernel may start before the one ahead of it in the stream has ended, and must wait for it here.
NCSN_DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
NCSN_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int kRegisters>
NCSN_DEVICE void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
NCSN_DEVICE void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

struct alignas(64) TensorMap {
  char opaque[128];
};

NCSN_DEVICE void copy_box(void* target, const TensorMap& map, const int (&corner)[5],
                          Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[4]),
      "r"(shared_address(&arrived))
      : "memory");
}

NCSN_DEVICE void prefetch_line(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// Also brings the neighbouring bytes to L2.
NCSN_DEVICE uint4 load_ahead(const void* pointer) {
  uint4 x;
  asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(pointer));
  return x;
}

NCSN_DEVICE float2 to_floats(HalfPair pair) {
  float2 x;
  asm("{\n.reg .f16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.f32.f16 %0, low;\ncvt.f32.f16 %1, high;\n}"
      : "=f"(x.x), "=f"(x.y)
      : "r"(pair));
  return x;
}

NCSN_DEVICE HalfPair to_halves(float low, float high) {
  HalfPair pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two bytes, clipped to e4m3's range.
NCSN_DEVICE u32 to_e4m3(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

NCSN_DEVICE float not_a_number() { return __int_as_float(0x7FFFFFFF); }

// wgmma reads an operand as blocks of 8 rows by 16 bytes. `along` is the distance between blocks
// along the summed axis, and `across` between one 8 rows and the next. Adding n to the result moves
// the start by 16 n bytes.
enum class Swizzle : u64 { kNone = 0, k64Bytes = 2 };
NCSN_DEVICE u64 matrix_descriptor(const void* start, u32 along, u32 across, Swizzle swizzle) {
  return (shared_address(start) & 0x3FFFF) >> 4 | u64(along >> 4) << 16 | u64(across >> 4) << 32 |
         u64(swizzle) << 62;
}

NCSN_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NCSN_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
NCSN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// sums = a b + (adds ? sums : 0). The form supplies the instruction, which names every register.
template <int kCount>
NCSN_DEVICE void wgmma(float (&sums)[kCount], u64 a, u64 b, int adds) {
  asm volatile(NCSN_WGMMA : NCSN_WGMMA_SUMS : "l"(a), "l"(b), "r"(adds));
}

// Keeps the compiler from reading the sums before the wait that precedes this.
template <int kCount>
NCSN_DEVICE void pin(float (&sums)[kCount]) {
  asm volatile("" : NCSN_WGMMA_SUMS::"memory");
}
