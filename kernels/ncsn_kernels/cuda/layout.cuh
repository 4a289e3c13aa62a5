// How the work is divided, and how it lies in shared memory.
//
// A tile is kRows rows of kStrips strips, and a strip is 8 columns wide. Its halo is what the taps
// read: each strip with kMargin more columns and rows. All strips' rows then lie one pitch apart,
// so that a tap is one matrix for wgmma.
//
// A stage is 64 bytes of input channels, which the halo holds as planes of 16 bytes a pixel. An
// even kernel has stride 2. It is four convolutions of stride 1, one for each phase: the even or
// odd rows, and the even or odd columns. Each phase has stages of its own.
#pragma once

#include "ptx.cuh"
#include "ring.cuh"

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
constexpr int least(int a, int b) { return a < b ? a : b; }

constexpr int kWarp = 32, kWarpgroup = 128, kWarpgroupWarps = kWarpgroup / kWarp;
constexpr int kTeamFilters = 64;  // a team is the warpgroup that multiplies and finishes these

constexpr int kStripColumns = 8, kTileColumns = kStrips * kStripColumns;
constexpr int kTilePixels = kRows * kTileColumns;
constexpr int kTilesAcross = divide_up(kWidth, kTileColumns);
constexpr int kTiles = kTilesAcross * divide_up(kHeight, kRows);  // of an image
constexpr bool kRagged = kHeight % kRows != 0 || kWidth % kTileColumns != 0;
constexpr int kFilterBlocks = divide_up(kOutputs, kTeams* kTeamFilters);

constexpr int kInputs = kFirstInputs + kAppendedInputs;
constexpr int kSourcePixels = kSourceHeight * kSourceWidth;
constexpr int kOperandBytes = kFp8 ? 1 : 2;
constexpr int kStageBytes = 64, kStageInputs = kStageBytes / kOperandBytes;
constexpr int kStride = 2 - kKernel % 2, kTaps = kKernel / kStride;  // along one axis
constexpr int kPhaseStages = divide_up(kInputs, kStageInputs);
constexpr int kStages = kStride * kStride * kPhaseStages;
constexpr int kStepBytes = 32;  // what one wgmma sums over
constexpr int kSteps = divide_up(least(kInputs, kStageInputs) * kOperandBytes, kStepBytes);

constexpr int kPadding = kDilation * ((kKernel - 1) / 2), kMargin = kDilation * (kTaps - 1);
constexpr int kHaloColumns = kStripColumns + kMargin;  // of a strip
constexpr int kHaloPixels = (kRows + kMargin) * kStrips * kHaloColumns;
constexpr int kPlanePixelBytes = 16;
// The 32 bytes put the planes of one pixel, which neighbouring threads write, in different banks.
constexpr int kPlaneBytes = divide_up(kHaloPixels * kPlanePixelBytes, 128) * 128 + 32;
constexpr int kHaloBytes = kStageBytes / kPlanePixelBytes * kPlaneBytes;

constexpr int kTapBytes = kTeamFilters * kStageBytes;
constexpr int kTapRowBytes = kTaps * kTapBytes;

// One image's norm.
struct Affine {
  alignas(16) float scales[kInputs], shifts[kInputs];
  float2 moments[kInputs];  // mean and variance
};

constexpr int kRingBytes = kSharedBytes - sizeof(Affine) - 3072;  // less barriers and alignment
constexpr int kHaloSlots = least(4, (kRingBytes - 3 * kTeams * kTapRowBytes) / kHaloBytes);
constexpr int kWeightSlots =
    least(16, (kRingBytes - kHaloSlots * kHaloBytes) / (kTeams * kTapRowBytes));

using HaloRing = Ring<kHaloSlots, kHaloBytes, 128>;
using WeightRing = Ring<kWeightSlots, kTapRowBytes, 512>;  // the swizzle repeats every 512 bytes

struct Shared {
  WeightRing weights[kTeams];
  HaloRing halos;
  Affine affine;
  Barrier head_start;
};
static_assert(kHaloSlots >= 2 && sizeof(Shared) <= kSharedBytes);

struct Norm {
  const float* table;          // [levels, 3, kInputs], or null for no norm
  const long long* labels;     // [N]
  const float* statistics[2];  // [N, tiles, 3, C], of the source and the appended map
  int tiles[2], levels, real_channels, group_channels;
  float epsilon;
};

// Feature maps are [N, H, W, C]. A pointer that the layer does not need is null.
struct Arguments {
  Norm norm;
  const Half* source;
  const Half* appended;
  const float* scales;  // [kOutputs], in fp8
  const float* bias;
  const Half* residuals[2];
  Target* target;
  float* statistics;  // [N, kTiles, 3, kOutputs]
  int images, bias_step, activates_source, activates_target;
  float scale;
};

// One tile of one image, for one block of filters. Filters vary fastest, so that thread blocks
// which run together read the same pixels.
struct Job {
  int image, tile, top, left, filter;

  NCSN_DEVICE explicit Job(u32 number)
      : image(number / (kFilterBlocks * kTiles)),
        tile(number / kFilterBlocks % kTiles),
        top(tile / kTilesAcross * kRows),
        left(tile % kTilesAcross * kTileColumns),
        filter(number % kFilterBlocks * kTeams * kTeamFilters) {}

  template <int kImageValues = kHeight * kWidth * kOutputs, class T>
  NCSN_DEVICE T* image_in(T* map) const {
    return map + u64(image) * kImageValues;
  }
};

struct Stage {
  int channel, odd_rows, odd_columns;

  NCSN_DEVICE explicit Stage(u32 number)
      : channel((kStride == 1 ? number : number % kPhaseStages) * kStageInputs),
        odd_rows(kStride == 1 ? 0 : number / kPhaseStages / 2),
        odd_columns(kStride == 1 ? 0 : number / kPhaseStages % 2) {}
};

// A thread block takes the jobs blockIdx.x, blockIdx.x + gridDim.x, and so on below this.
NCSN_DEVICE u32 job_count(const Arguments& arguments) {
  return arguments.images * (kFilterBlocks * kTiles);
}

// Goes through a thread block's jobs, their stages, and kParts parts of each stage.
template <int kParts>
struct Cursor {
  u32 job = blockIdx.x, stage = 0, part = 0;

  NCSN_DEVICE void advance() {
    if (++part < kParts) return;
    part = 0;
    if (++stage < kStages) return;
    stage = 0, job += gridDim.x;
  }
};
