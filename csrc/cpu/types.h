// Plain data shared by the scheduler and the kernels of every instruction set.
#pragma once

#include <array>
#include <cstdint>

#include "../activation.h"

namespace ncsn {

using Index = std::int64_t;

constexpr int kTile = 4;  // Winograd F(4x4, 3x3): 4x4 outputs from 6x6 inputs
constexpr int kSpan = 6;
constexpr int kPositions = kSpan * kSpan;
constexpr int kTilePixels = kTile * kTile;
constexpr int kPatchTiles = 4;  // a side
constexpr int kQueries = 64;    // that attention takes at a time
constexpr int kMostLanes = 16;

enum class Kind {
  ingest,
  conv,
  mean_pool,
  max_pool,
  resize,
  filter,
  attention,
  export_,
  norm_gradient,
  pointwise_gradient,
  max_pool_gradient,
  pixel_sums,
  weight_gradient
};

// A feature map for each image slot: [slot][channel block][y][x][lane]. Padding lanes hold zeros.
struct Map {
  int buffer, channels, blocks, height, width;
  float* values;
  float* moments;  // [slot][mean, variance][block][lane]
  bool lasting;    // a later stage reads it, so each image of the batch has a slot of its own

  Index pixels() const { return Index(height) * width; }
};

// A dilated convolution is dilation^2 plain ones on interleaved sub-grids. A patch is a rectangle
// of one sub-grid, the unit in which inputs are activated and statistics are gathered.
struct Patch {
  int y, x;        // its first pixel
  int rows, cols;  // in sub-grid steps

  int tile_rows() const { return (rows + kTile - 1) / kTile; }
  int tile_cols() const { return (cols + kTile - 1) / kTile; }
  int tiles() const { return tile_rows() * tile_cols(); }
};

// One of torch's tensors, [image][channel][y][x], whose map is (tensor - centre) * scale.
struct Tensor {
  float* values;
  std::array<Index, 4> strides;
  float centre, scale;
};

// GroupNorm, or InstanceNorm++. ncsn_fast/compiler/norms.py has the formula.
struct Norm {
  const float* table;          // [row][gain, mean gain, shift][channel], or null for no norm
  const std::int64_t* labels;  // each image's row, or null for the first
  int rows, columns, groups;
  float epsilon;
};

// upfirdn2d, which ncsn_fast/recording/fir.py defines.
struct Filter {
  const float* taps;  // [size][size]
  int size, up, down, pad;
};

struct Operation {
  Kind kind;
  Map source, target;
  Map appended;  // the channels that follow the source's, if it has any blocks
  Tensor tensor;
  Norm norm;
  Filter filter;
  int heads;

  // Backward passes only. Addends take the residuals' places, and `scale` is the gradient's factor.
  Map gradient, coefficients;
  std::array<float, 2> factors;
  int first_channel;
  bool source_is_activated;

  // Convolutions.
  Activation before, after;
  const float* weights;  // [active position][panel][input channel][panel_blocks][lane], or null
  const float* bias;     // [image][block][lane]
  Index bias_step;       // floats from one image's bias to the next
  float scale;
  // A bit a Winograd position; the others contribute nothing. With none, it works pixel by pixel.
  std::uint64_t active;
  int panel_blocks, dilation;
  bool circular, halve, emits_statistics;
  int residual_count;
  std::array<Map, 2> residuals;
  const Patch* patches;  // of one image
  int patch_count, tiles, block_tiles;

  int input_channels() const { return source.channels + appended.channels; }
  int input_blocks() const { return source.blocks + appended.blocks; }
  bool is_pointwise() const { return active == 0; }
};

// Then it is cheaper for each thread to read all of the weights than to pass tiles between cores.
inline bool has_few_weights(const Operation& op) {
  return Index(op.is_pointwise() ? 1 : kPositions) * op.input_channels() * op.target.channels <=
         1 << 18;
}

// The threads that work on one group of images together.
struct Team {
  int rank, size;

  Index begin(Index count) const { return count * rank / size; }
  Index end(Index count) const { return count * (rank + 1) / size; }
  void barrier() const {
    if (size > 1) {
#pragma omp barrier
    }
  }
};

// Images that go through the network together, and the working memory that they have.
struct Group {
  int first, slot, images;  // `first` counts in the whole batch
  float* affine;            // [image][scale, shift][block][lane]
  float* partials;          // [image][patch][block][mean, sum of squared deviations][lane]
  float* own_tiles;         // this thread's transformed tiles
  float* team_tiles;        // every thread's, end to end
  float* shared;            // a weight gradient's sums and tiles
};

// `ChainState` in ncsn_fast/backends/interface.py explains these two.
constexpr int kHistory = 2;
struct Row {
  float label, draw, drift, noise, carry, known_sigma;
  float keep, adapts, to_denoised, low, high, denoised[1 + kHistory];
};

struct Update {
  float *x, *history, *ratios;
  const float *output, *known;
  Row row;
  const std::int64_t* indices;
  std::uint64_t seed;
  Index values;  // an image
};

struct HashedBlock {
  const char* bytes;
  Index words;
};

struct InstructionSet {
  const char* name;
  int lanes, panel_blocks;
  void (*run_group)(const Operation* operations, int count, Group, Team);
  // Images times `chunks_of(values)` is the range of [begin, end).
  void (*find_ratios)(const Update&, Index first_image, Index end_image);
  void (*langevin)(const Update&, Index begin, Index end);
  void (*hash_blocks)(const HashedBlock* blocks, Index count, int word_bytes,
                      const std::int32_t* multipliers, std::uint64_t* hashes);
};

constexpr Index kUpdateChunk = 256;  // Philox counters
inline Index chunks_of(Index values) {
  return (values + 4 * kUpdateChunk - 1) / (4 * kUpdateChunk);
}

// One position's share of a block of tiles. The odd line keeps positions in different cache sets.
inline Index position_floats(const Operation& op, Index tiles, int lanes) {
  const int blocks = op.input_blocks() > op.target.blocks ? op.input_blocks() : op.target.blocks;
  return ((tiles * blocks * lanes / kMostLanes + 1) | 1) * kMostLanes;
}

// One position's share of a weight gradient's sums.
inline Index summed_floats(const Operation& op, int lanes) {
  return position_floats(
      op,
      op.input_blocks() < op.target.blocks ? op.input_blocks() * lanes : op.target.blocks * lanes,
      lanes);
}

extern const InstructionSet avx512, avx2, baseline;

}  // namespace ncsn
