// One launch of the fused convolution. Feature maps are fp16 [image][y][x][channel].
#pragma once

#include <cstdint>

#include "../activation.h"

namespace ncsn {

constexpr int kTileSide = 16;  // pixels
constexpr int kChannelMultiple = 32;

enum class Product { mma, wgmma };

using Half = std::uint16_t;

struct ConvArguments {
  const Half* source;
  const Half* weight;   // [output][3][3][input]
  const float* affine;  // [image][scale, shift][input], or null
  const float* bias;
  const Half* residuals[2];  // or null
  Half* target;
  float* statistics;  // [image][tile][count, mean, sum of squared deviations][output], or null
  int images, height, width, inputs, outputs, dilation;
  bool circular;
  Activation before, after;
};

// Returns null, or what went wrong.
const char* launch_conv(const ConvArguments& arguments, Product product, int device, void* stream);
int shared_bytes(Product product, int dilation);

}  // namespace ncsn
