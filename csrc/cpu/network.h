// A plan bound to its working memory, and the sharing of images among threads.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <vector>

#include "types.h"

namespace ncsn {

class Network {
 public:
  // `buffers` numbers each operation's maps: the source, the target, then the residuals.
  Network(const InstructionSet& isa, std::vector<Operation> operations,
          std::vector<std::vector<int>> buffers, InputMap input_map, int batch);

  void run(const float* x, const std::int32_t* labels, float* output, int threads);
  // Allocates for this many threads, and returns the bytes held.
  Index reserve(int threads);

 private:
  struct Free {
    void operator()(float* values) const { std::free(values); }
  };

  float* allocate(Index floats);
  void run_thread(Group whole, Team team, int& next_group) const;

  const InstructionSet& isa_;
  std::vector<Operation> operations_;
  std::vector<std::vector<int>> buffers_;
  std::vector<std::vector<Patch>> patches_;
  InputMap input_map_;
  int batch_, group_images_ = 1, threads_ = 0;
  Index layer_products_ = 0;
  Index affine_floats_ = 0, partial_floats_ = 0, tile_floats_ = 0, bytes_ = 0;
  float *affine_ = nullptr, *partials_ = nullptr, *tiles_ = nullptr;
  std::vector<std::unique_ptr<float, Free>> memory_;
};

void run_langevin(const InstructionSet& isa, const Update& update, Index images, int threads);
void run_hash(const InstructionSet& isa, const HashedBlock* blocks, Index count, int word_bytes,
              const std::int32_t* multipliers, std::uint64_t* hashes, int threads);

}  // namespace ncsn
