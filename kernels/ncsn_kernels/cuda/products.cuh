// One team's products: its 64 filters by a tile's pixels, summed over all taps and channels.
#pragma once

#include "layout.cuh"

using Sums = float[kTeamFilters * kTilePixels / kWarpgroup];

// The second team starts this many stages late. Each team then has the tensor cores to itself while
// the other finishes a tile, and they never stand idle.
constexpr int kHeadStart = kTeams == 1 ? 0 : least(least(2, kHaloSlots - 1), kStages);

// A team's first thread keeps its ring of weights full. A slot holds one row of taps of one stage.
class WeightFeed {
 public:
  NCSN_DEVICE WeightFeed(const TensorMap& map, WeightRing& ring, u32 jobs, int team)
      : map_(map), ring_(ring), jobs_(jobs), team_(team) {
    for (int slot = 0; slot < kWeightSlots; ++slot) fill_next_slot();
  }

  NCSN_DEVICE void fill_next_slot() {
    if (threadIdx.x % kWarpgroup == 0 && cursor_.job < jobs_) {
      char* slot = ring_.wait_to_fill(place_);
      Barrier& filled = ring_.filled[place_.slot];
      filled.arrive_and_expect(kTapRowBytes);
      const Stage stage(cursor_.stage);
      const int tap = (kStride * cursor_.part + stage.odd_rows) * kKernel + stage.odd_columns;
      const int byte = (tap * kWeightInputs + stage.channel) * kOperandBytes;
      const int sixteens = (Job(cursor_.job).filter + team_ * kTeamFilters) / 16;
      copy_box(slot, map_, {byte, 0, 0, sixteens, 0}, filled);
    }
    __syncwarp();
    place_.advance();
    cursor_.advance();
  }

 private:
  const TensorMap& map_;
  WeightRing& ring_;
  const u32 jobs_;
  const int team_;
  WeightRing::Place place_;
  Cursor<kTaps> cursor_;
};

class Products {
 public:
  NCSN_DEVICE Products(Shared& shared, const TensorMap& weights, u32 jobs, int team)
      : halos_(shared.halos),
        weights_(shared.weights[team]),
        head_start_(shared.head_start),
        feed_(weights, weights_, jobs, team),
        stages_until_signal_(team == 0 ? kHeadStart : 0) {
    if (team == 1 && kHeadStart > 0) head_start_.wait_for_end_of(0);
  }

  NCSN_DEVICE void multiply(Sums& sums) {
    // A row of taps is queued while the one before it still runs, so slots are freed one row late.
    u32 last_halo = 0, last_weights = 0;
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      const u64 halo = matrix_descriptor(halos_.wait_to_read(halo_place_), kPlaneBytes,
                                         kHaloColumns * kPlanePixelBytes, Swizzle::kNone);
#pragma unroll
      for (int row = 0; row < kTaps; ++row) {
        const bool is_first = stage == 0 && row == 0;
        queue_row(sums, halo + row * kDilation * kStrips * kHaloColumns, is_first);
        wgmma_wait<1>();
        if (!is_first) {
          if (row == 0) leave(halos_.freed[last_halo]);
          renew_weights(last_weights);
        }
        last_weights = weight_place_.slot;
        weight_place_.advance();
      }
      last_halo = halo_place_.slot;
      halo_place_.advance();
      if (stages_until_signal_ > 0 && --stages_until_signal_ == 0) leave(head_start_);
    }
    wgmma_wait<0>();
    pin(sums);
    leave(halos_.freed[last_halo]);
    renew_weights(last_weights);
  }

 private:
  NCSN_DEVICE void queue_row(Sums& sums, u64 pixels, bool is_first) {
    const u64 filters = matrix_descriptor(weights_.wait_to_read(weight_place_), 16, 8 * kStageBytes,
                                          Swizzle::k64Bytes);
    wgmma_begin();
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int planes = step * kStepBytes / kPlanePixelBytes;
        wgmma(sums, filters + (tap * kTapBytes + step * kStepBytes) / 16,
              pixels + tap * kDilation + planes * kPlaneBytes / 16, !is_first || tap || step);
      }
    }
    wgmma_commit();
  }

  NCSN_DEVICE void renew_weights(u32 slot) {
    leave(weights_.freed[slot]);
    feed_.fill_next_slot();
  }

  // Each warp arrives once.
  static NCSN_DEVICE void leave(Barrier& barrier) {
    if (threadIdx.x % kWarp == 0) barrier.arrive();
  }

  HaloRing& halos_;
  WeightRing& weights_;
  Barrier& head_start_;
  WeightFeed feed_;
  HaloRing::Place halo_place_;
  WeightRing::Place weight_place_;
  int stages_until_signal_;
};
