// Runs the real kernel on the host, a block at a time, over raw arrays in the current folder.
// Arguments: product images height width inputs outputs dilation circular before after.
#include <filesystem>
#include <fstream>
#include <thread>

#include "conv.cuh"

using namespace ncsn;

// Each array is an allocation of its exact size, so that the sanitizer sees any overrun.
struct Array {
  const char* name;
  std::vector<char> bytes;

  explicit Array(const char* name)
      : name(name), bytes(std::filesystem::exists(name) ? std::filesystem::file_size(name) : 0) {
    std::ifstream(name, std::ios::binary).read(bytes.data(), bytes.size());
  }
  template <class T>
  operator T*() {
    return bytes.empty() ? nullptr : reinterpret_cast<T*>(bytes.data());
  }
  void write() const { std::ofstream(name, std::ios::binary).write(bytes.data(), bytes.size()); }
};

template <class Sums, int kDilation>
void run_block(const ConvArguments& conv, int index) {
  std::vector<char> shared(kSharedBytes<Sums, kDilation>, -1), async_view = shared;  // all NaN
  model::Block block = {index, shared.data(), async_view.data(), {}, {}};
  pthread_barrier_init(&block.barrier, nullptr, kThreads);
  for (model::Warp& warp : block.warps) pthread_barrier_init(&warp.barrier, nullptr, 32);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kThreads; ++thread)
    threads.emplace_back([&, thread] {
      model::self.block = &block, model::self.index = thread;
      convolve_tile<Sums, kDilation>(conv);
    });
}

int main(int, char** words) {
  const auto number = [&](int k) { return std::atoi(words[k]); };
  Array source("source"), weight("weight"), affine("affine"), bias("bias"), first("first"),
      second("second");
  Array target("target"), statistics("statistics");
  const ConvArguments conv = {source,
                              weight,
                              affine,
                              bias,
                              {first, second},
                              target,
                              statistics,
                              number(2),
                              number(3),
                              number(4),
                              number(5),
                              number(6),
                              number(7),
                              bool(number(8)),
                              Activation(number(9)),
                              Activation(number(10))};
  with_variant(Product(number(1)), conv.dilation, [&]<class Sums, int kDilation>() {
    for (int block = 0; block < block_count(conv); ++block) run_block<Sums, kDilation>(conv, block);
  });
  target.write();
  statistics.write();
}
