// A queue of slots in shared memory, which some warps fill and others read.
#pragma once

#include "ptx.cuh"

template <int kSlots, int kSlotBytes, int kAlignment>
struct Ring {
  alignas(kAlignment) char slots[kSlots][kSlotBytes];
  Barrier filled[kSlots], freed[kSlots];

  NCSN_DEVICE void initialise(int fillers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].initialise(fillers);
      freed[slot].initialise(readers);
    }
  }

  // Each thread keeps its own place in the ring.
  struct Place {
    u32 slot = 0, lap = 0;

    NCSN_DEVICE void advance() {
      if (++slot == kSlots) slot = 0, lap ^= 1;
    }
  };

  NCSN_DEVICE char* wait_to_fill(Place place) {
    freed[place.slot].wait_for_end_of(place.lap ^ 1);
    return slots[place.slot];
  }

  NCSN_DEVICE const char* wait_to_read(Place place) {
    filled[place.slot].wait_for_end_of(place.lap);
    return slots[place.slot];
  }
};
