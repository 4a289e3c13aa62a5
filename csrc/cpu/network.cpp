#include "network.h"

#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace ncsn {
namespace {

constexpr Index kHugePage = 2 << 20;
// Multiplications in a mean layer, for one image. A tiny layer gains nothing from a second thread,
// and a small one has patches for only two.
constexpr Index kTinyLayer = 400'000, kSmallLayer = 4'000'000, kLargeLayer = 32'000'000;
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
bool is_wide(const Operation& op) { return std::max(op.source.channels, op.target.channels) > 32; }

}  // namespace

Network::Network(const InstructionSet& isa, std::vector<Operation> operations,
                 std::vector<std::vector<int>> buffers, InputMap input_map, int batch)
    : isa_(isa),
      operations_(std::move(operations)),
      buffers_(std::move(buffers)),
      input_map_(input_map),
      batch_(batch) {
  for (Operation& op : operations_) {
    affine_floats_ = std::max<Index>(affine_floats_, 2 * op.source.blocks * isa.lanes);
    if (op.kind != Kind::conv) continue;
    const std::vector<Patch>& patches = patches_.emplace_back(cut_patches(op));
    op.patches = patches.data();
    op.patch_count = patches.size();
    for (const Patch& patch : patches) op.tiles += patch.tiles();
    op.block_tiles = is_wide(op) ? 64 : 32;
    layer_products_ += Index(op.tiles) * kPositions * op.source.channels * op.target.channels;
    if (is_wide(op))
      group_images_ = std::max<int>(group_images_, divide_up(op.block_tiles, op.tiles));
    partial_floats_ =
        std::max(partial_floats_, Index(2) * op.patch_count * op.target.blocks * isa.lanes);
    tile_floats_ =
        std::max(tile_floats_, (kPositions + 1) * position_floats(op, op.block_tiles, isa.lanes));
  }
  layer_products_ /= Index(operations_.size());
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
  const Index slots = std::min<Index>(batch_, Index(threads) * group_images_);
  std::map<int, Map> maps;
  for (std::size_t i = 0; i < operations_.size(); ++i) {
    Operation& op = operations_[i];
    Map* const uses[] = {&op.source, &op.target, &op.residuals[0], &op.residuals[1]};
    for (std::size_t k = 0; k < buffers_[i].size(); ++k) {
      auto [entry, is_new] = maps.try_emplace(buffers_[i][k], *uses[k]);
      Map& map = entry->second;
      if (is_new) {
        const Index channels = Index(map.blocks) * isa_.lanes,
                    floats = slots * channels * map.pixels();
        map.values = allocate(floats);
        map.moments = allocate(slots * 2 * channels);
        if (maps.size() == 1) std::fill_n(map.values, floats, 0);  // the input's padding lanes
      }
      *uses[k] = map;
    }
  }
  affine_ = allocate(slots * affine_floats_);
  partials_ = allocate(slots * partial_floats_);
  tiles_ = allocate(threads * tile_floats_);
  threads_ = threads;
  return bytes_;
}

// With images enough for all, each thread takes groups through the whole network by itself and
// never waits. Otherwise all threads share each layer.
void Network::run_thread(Group whole, Team team, int& next_group) const {
  const Map &input = operations_.front().source, &output = operations_.back().target;
  const auto run = [&](Index index, Index groups, int slot, Team workers) {
    const Index first = batch_ * index / groups;
    const Group group = {slot,
                         int(batch_ * (index + 1) / groups - first),
                         whole.x + first * input.channels * input.pixels(),
                         whole.labels + first,
                         whole.output + first * output.channels * output.pixels(),
                         affine_ + slot * affine_floats_,
                         partials_ + slot * partial_floats_,
                         tiles_ + team.rank * tile_floats_,
                         tiles_};
    isa_.run_group(operations_.data(), operations_.size(), input_map_, group, workers);
  };
  const Index rounds = divide_up(batch_, Index(team.size) * group_images_);
  const Index each = divide_up(batch_, team.size);
  // Sharing large layers wastes about 3% of the time, and smaller ones a fifth.
  const double sharing_efficiency = layer_products_ < kLargeLayer ? 0.8 : 0.97;
  const bool balanced = batch_ >= sharing_efficiency * each * team.size;
  const bool waits_on_weights = layer_products_ >= kSmallLayer && 2 * each < group_images_;
  if (layer_products_ >= kTinyLayer && (!balanced || waits_on_weights)) {
    for (Index round = 0; round < rounds; ++round) run(round, rounds, 0, team);
    return;
  }
  const Index groups = std::min<Index>(batch_, rounds * team.size);
  // The first groups are dealt out, and own the slots that they would have in the batch.
  const int slot =
      rounds == 1 ? batch_ * Index(team.rank) / groups : team.rank * divide_up(batch_, groups);
  for (Index index = team.rank; index < groups;) {
    run(index, groups, slot, {0, 1});
    index = team.size + __atomic_fetch_add(&next_group, 1, __ATOMIC_RELAXED);
  }
}

void Network::run(const float* x, const std::int32_t* labels, float* output, int threads) {
  reserve(threads);
  if (layer_products_ < kSmallLayer) threads = std::min(threads, 2 * batch_);
  Group whole = {};
  whole.x = x, whole.labels = labels, whole.output = output;
  int next_group = 0;
  in_parallel(threads, [&](Team team) { run_thread(whole, team, next_group); });
}

void run_langevin(const InstructionSet& isa, const Update& update, Index images, int threads) {
  const Index items = images * chunks_of(update.values);
  in_parallel(images * update.values < kParallelUpdateValues ? 1 : threads,
              [&](Team team) { isa.langevin(update, team.begin(items), team.end(items)); });
}

void run_hash(const InstructionSet& isa, const HashedBlock* blocks, Index count, int word_bytes,
              const std::int32_t* multipliers, std::uint64_t* hashes, int threads) {
  in_parallel(count < kParallelHashBlocks ? 1 : threads, [&](Team team) {
    for (Index k = team.begin(count); k < team.end(count); ++k)
      hashes[k] = isa.hash_block(blocks[k], word_bytes, multipliers);
  });
}

}  // namespace ncsn
