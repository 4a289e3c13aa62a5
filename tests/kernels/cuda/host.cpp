// The entry point of one form of the kernel on the host. Returns the fault, or null.
#include "conv.cu"

extern "C" const char* launch(int blocks, int threads, void** parameters) {
  static void** given;
  given = parameters;
  model::kernel = [] {
    fused_conv(*static_cast<TensorMap*>(given[0]), *static_cast<Arguments*>(given[1]));
  };
  for (u32 bits = 0; bits < 1 << 16; ++bits) {
    model::operand_values[bits] = kFp8 ? from_e4m3(bits) : from_half(bits);
  }
  std::srand(0);
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x && !model::fault; ++blockIdx.x) {
    std::memset(memory, 0xFF, sizeof memory);  // NaN in both formats
    model::run_block(threads);
  }
  return model::fault;
}
