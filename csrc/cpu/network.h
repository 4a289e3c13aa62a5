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
  // Each stage is a list of operations, whose maps name their buffers and have no memory yet.
  // `chunk` is the most images that one run will take, and `batch` is how many there are in all.
  Network(const InstructionSet& isa, std::vector<std::vector<Operation>> stages, int batch,
          int chunk);

  // Takes images [first, first + count) through one stage.
  void run(int stage, int first, int count, int threads);
  // Allocates for this many threads, and returns the bytes held.
  Index reserve(int threads);

 private:
  struct Free {
    void operator()(float* values) const { std::free(values); }
  };
  struct Stage {
    std::vector<Operation> operations;
    int group_images = 1;      // how many a thread takes through it together
    Index layer_products = 0;  // multiplications in a mean layer, for one image
    bool sums_over_images = false;
  };

  void prepare(Stage& stage);
  void prepare_weight_gradient(Stage& stage, Operation& op);
  float* allocate(Index floats);
  void run_thread(const Stage& stage, int first, int count, Team team, int& next_group) const;

  const InstructionSet& isa_;
  std::vector<Stage> stages_;
  std::vector<std::vector<Patch>> patches_;
  int batch_, chunk_, threads_ = 0;
  Index affine_floats_ = 0, partial_floats_ = 0, tile_floats_ = 0, shared_floats_ = 0, bytes_ = 0;
  float *affine_ = nullptr, *partials_ = nullptr, *tiles_ = nullptr, *shared_ = nullptr;
  std::vector<std::unique_ptr<float, Free>> memory_;
};

void run_langevin(const InstructionSet& isa, const Update& update, Index images, int threads);
void run_hash(const InstructionSet& isa, const HashedBlock* blocks, Index count, int word_bytes,
              const std::int32_t* multipliers, std::uint64_t* hashes, int threads);

}  // namespace ncsn
