// One thread block on the host. Its threads are fibres, which run in a random order until they
// wait.
#pragma once

#include <ucontext.h>

#include <cstdlib>
#include <cstring>

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, gridDim;

namespace model {

constexpr int kMostThreads = 384, kStackBytes = 1 << 16;

inline ucontext_t scheduler, fibres[kMostThreads];
inline char stacks[kMostThreads][kStackBytes];
inline bool ended[kMostThreads];
inline long events;  // how often any thread has got past a wait, or changed what others wait for
inline const char* fault;
inline void (*kernel)();

inline void yield() { swapcontext(&fibres[threadIdx.x], &scheduler); }

inline void require(bool holds, const char* otherwise) {
  if (holds) return;
  fault = otherwise;
  yield();  // for good
}

// It yields even if it need not wait, so that other threads can overtake at every such point.
template <class Condition>
void wait_until(Condition is_met) {
  ++events;
  do yield();
  while (!is_met());
  ++events;
}

struct Meeting {
  int arrived, round;

  void attend(int threads) {
    const int own = round;
    if (++arrived == threads) arrived = 0, ++round;
    wait_until([&] { return round != own; });
  }
};
inline Meeting block, stagers, warps[kMostThreads / 32];

inline void run_thread() {
  kernel();
  ended[threadIdx.x] = true;
  ++events;
}

// For a while, each warp runs at a pace of its own, so that any of them can fall far behind.
inline void run_block(int threads) {
  block = stagers = {};
  std::memset(warps, 0, sizeof warps);
  for (int thread = 0; thread < threads; ++thread) {
    ended[thread] = false;
    getcontext(&fibres[thread]);
    fibres[thread].uc_stack = {stacks[thread], 0, kStackBytes};
    fibres[thread].uc_link = &scheduler;
    makecontext(&fibres[thread], run_thread, 0);
  }
  bool is_slow[kMostThreads / 32];
  bool runs_all = false;
  for (int pass = 0, running = threads; running && !fault; ++pass) {
    if (pass % 64 == 0) {
      for (bool& slow : is_slow) slow = std::rand() % 6 == 0;
    }
    const long before = events;
    for (int thread = 0; thread < threads && !fault; ++thread) {
      if (ended[thread] || (is_slow[thread / 32] && !runs_all)) continue;
      threadIdx.x = thread;
      swapcontext(&scheduler, &fibres[thread]);
      running -= ended[thread];
    }
    if (events == before && runs_all) fault = "deadlock";
    runs_all = events == before;
  }
}

}  // namespace model

inline void __syncthreads() { model::block.attend(model::kMostThreads); }
inline void __syncwarp() { model::warps[threadIdx.x / 32].attend(32); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  static T values[model::kMostThreads];
  values[threadIdx.x] = value;
  __syncwarp();
  const T result = values[threadIdx.x / 32 * 32 + lane];
  __syncwarp();
  return result;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ distance);
}
