#include "network.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <new>

// Declared here, since Apple's compiler has no omp.h.
extern "C" int omp_get_thread_num(), omp_get_num_threads();

namespace ncsn {
namespace {

constexpr Index kHugePage = 2 << 20;
// A tiny layer gains nothing from a second thread, and a small one has patches for only two.
constexpr Index kTinyLayer = 400'000, kSmallLayer = 4'000'000, kLargeLayer = 32'000'000;
constexpr int kSummedTiles = 96;  // that a weight gradient takes at a time
constexpr Index kParallelUpdateValues = 1 << 13, kParallelHashBlocks = 256;

Index divide_up(Index count, Index by) { return (count + by - 1) / by; }

// A forked child would hang on its parent's OpenMP threads, which it does not have.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

template <class Body>
void in_parallel(int threads, Body body) {
  if (threads == 1 || forked) return body(Team{0, 1});
#pragma omp parallel num_threads(threads)
  body(Team{omp_get_thread_num(), omp_get_num_threads()});
}

// Runs of sub-grid steps along one axis, as (first pixel, steps), in the order of memory.
std::vector<std::pair<int, int>> cut_axis(int size, int dilation, int steps) {
  std::vector<std::pair<int, int>> runs;
  for (int start = 0; start < size; start += steps * dilation)
    for (int first = start; first < std::min(start + dilation, size); ++first)
      runs.emplace_back(first, std::min<int>(steps, divide_up(size - first, dilation)));
  return runs;
}

// The cut decides the order of the statistics' sums, so it depends on neither batch nor threads.
std::vector<Patch> cut_patches(const Operation& op) {
  constexpr int kSide = kPatchTiles * kTile;
  const int shrink = op.halve ? 2 : 1;
  const int height = op.target.height * shrink, width = op.target.width * shrink;
  // What would be a single patch is cut in two, for two threads.
  const bool halves = op.dilation == 1 && std::max(height, width) <= kSide && has_few_weights(op);
  std::vector<Patch> patches;
  for (const auto& [y, rows] : cut_axis(height, op.dilation, halves ? kSide / 2 : kSide))
    for (const auto& [x, cols] : cut_axis(width, op.dilation, kSide))
      patches.push_back({y, x, rows, cols});
  return patches;
}

// Narrow layers keep their weights and a block's tiles in the L2 cache. Wide ones cannot, and want
// each weight that they fetch to serve many tiles.
bool is_wide(const Operation& op) { return std::max(op.input_channels(), op.target.channels) > 32; }

template <class Body>
void for_each_map(std::vector<Operation>& operations, Body body) {
  for (Operation& op : operations)
    for (Map* map : {&op.source, &op.appended, &op.target, &op.residuals[0], &op.residuals[1],
                     &op.gradient, &op.coefficients})
      if (map->blocks) body(*map);
}

}  // namespace

Network::Network(const InstructionSet& isa, std::vector<std::vector<Operation>> stages, int batch,
                 int chunk)
    : isa_(isa), batch_(batch), chunk_(chunk) {
  for (std::vector<Operation>& operations : stages)
    prepare(stages_.emplace_back(Stage{std::move(operations)}));
}

void Network::prepare(Stage& stage) {
  for (Operation& op : stage.operations) {
    affine_floats_ = std::max<Index>(affine_floats_, 2 * op.input_blocks() * isa_.lanes);
    if (op.kind == Kind::attention) {
      const Index keys = op.source.pixels() + isa_.lanes,
                  channels = op.source.blocks / op.heads * isa_.lanes;
      stage.layer_products += 2 * op.source.pixels() * op.source.pixels() * op.source.channels;
      const Index floats = 2 * keys * channels + kQueries * (keys + channels);
      tile_floats_ = std::max(tile_floats_, divide_up(floats, kMostLanes) * kMostLanes);
    }
    if (op.kind == Kind::max_pool_gradient)
      tile_floats_ = std::max(tile_floats_, op.source.pixels() * kMostLanes);
    if (op.kind != Kind::conv && op.kind != Kind::weight_gradient) continue;
    const std::vector<Patch>& patches = patches_.emplace_back(cut_patches(op));
    op.patches = patches.data();
    op.patch_count = patches.size();
    for (const Patch& patch : patches) op.tiles += patch.tiles();
    if (op.kind == Kind::weight_gradient) {
      prepare_weight_gradient(stage, op);
      continue;
    }
    op.block_tiles = op.is_pointwise() ? kPatchTiles * kPatchTiles : is_wide(op) ? 64 : 32;
    const Index products = !op.weights ? 0 : op.is_pointwise() ? kTilePixels : kPositions;
    stage.layer_products += products * op.tiles * op.input_channels() * op.target.channels;
    if (is_wide(op))
      stage.group_images = std::max<int>(stage.group_images, divide_up(op.block_tiles, op.tiles));
    partial_floats_ =
        std::max(partial_floats_, Index(2) * op.patch_count * op.target.blocks * isa_.lanes);
    tile_floats_ =
        std::max(tile_floats_, (kPositions + 1) * position_floats(op, op.block_tiles, isa_.lanes));
  }
  stage.layer_products /= Index(stage.operations.size());
}

void Network::prepare_weight_gradient(Stage& stage, Operation& op) {
  stage.sums_over_images = true;
  stage.group_images = chunk_;
  op.block_tiles = op.is_pointwise() ? kPatchTiles * kPatchTiles : kSummedTiles;
  const Index rows = op.block_tiles * (op.is_pointwise() ? kTilePixels : 1);
  const Index each = summed_floats(op, isa_.lanes) + 2 * position_floats(op, rows, isa_.lanes);
  shared_floats_ = std::max(shared_floats_, (op.is_pointwise() ? 1 : kPositions) * each);
}

float* Network::allocate(Index floats) {
  const Index bytes = std::max<Index>(floats, 1) * sizeof(float);
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes >= kHugePage ? kHugePage : kMostLanes * sizeof(float), bytes))
    throw std::bad_alloc();
  memory_.emplace_back(static_cast<float*>(memory));
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  bytes_ += bytes;
  return static_cast<float*>(memory);
}

Index Network::reserve(int threads) {
  if (threads == threads_) return bytes_;
  memory_.clear();
  bytes_ = threads_ = 0;
  Index slots = 0;
  std::map<int, Index> slots_of;  // by buffer
  for (Stage& stage : stages_) {
    const Index own = std::min<Index>(chunk_, Index(threads) * stage.group_images);
    slots = std::max(slots, own);
    for_each_map(stage.operations, [&](const Map& map) {
      slots_of[map.buffer] = std::max<Index>(slots_of[map.buffer], map.lasting ? batch_ : own);
    });
  }
  std::map<int, Map> maps;
  for (Stage& stage : stages_)
    for_each_map(stage.operations, [&](Map& map) {
      auto [entry, is_new] = maps.try_emplace(map.buffer, map);
      if (is_new) {
        const Index channels = slots_of[map.buffer] * map.blocks * isa_.lanes;
        entry->second.values = allocate(channels * map.pixels());
        entry->second.moments = allocate(2 * channels);
      }
      map = entry->second;
    });
  affine_ = allocate(slots * affine_floats_);
  partials_ = allocate(slots * partial_floats_);
  tiles_ = allocate(threads * tile_floats_);
  shared_ = allocate(shared_floats_);
  threads_ = threads;
  return bytes_;
}

// With images enough for all, each thread takes groups through the whole stage by itself and
// never waits. Otherwise all threads share each layer.
void Network::run_thread(const Stage& stage, int first, int count, Team team,
                         int& next_group) const {
  const auto run = [&](Index index, Index groups, int slot, Team workers) {
    const int start = count * index / groups;
    const Group group = {first + start,
                         slot,
                         int(count * (index + 1) / groups - start),
                         affine_ + slot * affine_floats_,
                         partials_ + slot * partial_floats_,
                         tiles_ + team.rank * tile_floats_,
                         tiles_,
                         shared_};
    isa_.run_group(stage.operations.data(), stage.operations.size(), group, workers);
  };
  const Index products = stage.layer_products;
  const Index rounds = divide_up(count, Index(team.size) * stage.group_images);
  const Index each = divide_up(count, team.size);
  // Sharing large layers wastes about 3% of the time, and smaller ones a fifth.
  const double sharing_efficiency = products < kLargeLayer ? 0.8 : 0.97;
  const bool balanced = count >= sharing_efficiency * each * team.size;
  const bool waits_on_weights = products >= kSmallLayer && 2 * each < stage.group_images;
  if (stage.sums_over_images || (products >= kTinyLayer && (!balanced || waits_on_weights))) {
    for (Index round = 0; round < rounds; ++round) run(round, rounds, 0, team);
    return;
  }
  const Index groups = std::min<Index>(count, rounds * team.size);
  // The first groups are dealt out, and own the slots that they would have in the batch.
  const int slot =
      rounds == 1 ? count * Index(team.rank) / groups : team.rank * divide_up(count, groups);
  for (Index index = team.rank; index < groups;) {
    run(index, groups, slot, {0, 1});
    index = team.size + __atomic_fetch_add(&next_group, 1, __ATOMIC_RELAXED);
  }
}

void Network::run(int number, int first, int count, int threads) {
  const Stage& stage = stages_.at(number);
  if (number == 0 && first == 0) reserve(threads);  // any later, and lasting maps would be lost
  threads = std::min(threads_, stage.layer_products < kSmallLayer ? 2 * count : threads_);
  int next_group = 0;
  in_parallel(threads, [&](Team team) { run_thread(stage, first, count, team, next_group); });
}

void run_langevin(const InstructionSet& isa, const Update& update, Index images, int threads) {
  const Index items = images * chunks_of(update.values);
  if (images * update.values < kParallelUpdateValues) threads = 1;
  if (update.ratios) {
    in_parallel(update.row.adapts ? threads : 1,
                [&](Team team) { isa.find_ratios(update, team.begin(images), team.end(images)); });
  }
  in_parallel(threads,
              [&](Team team) { isa.langevin(update, team.begin(items), team.end(items)); });
}

void run_hash(const InstructionSet& isa, const HashedBlock* blocks, Index count, int word_bytes,
              const std::int32_t* multipliers, std::uint64_t* hashes, int threads) {
  in_parallel(count < kParallelHashBlocks ? 1 : threads, [&](Team team) {
    const Index first = team.begin(count);
    isa.hash_blocks(blocks + first, team.end(count) - first, word_bytes, multipliers,
                    hashes + first);
  });
}

}  // namespace ncsn
