#include <climits>
#include <type_traits>

#include "conv.cuh"

namespace ncsn {
namespace {

template <class Sums, int kDilation>
__global__ void __launch_bounds__(kThreads, 1)
    conv_kernel(const __grid_constant__ ConvArguments conv) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (std::is_same_v<Sums, WgmmaProduct>)
    __trap();  // launch_conv never gets here
  else
#endif
    convolve_tile<Sums, kDilation>(conv);
}

template <class Sums, int kDilation>
cudaError_t launch(const ConvArguments& conv, cudaStream_t stream) {
  constexpr int kBytes = kSharedBytes<Sums, kDilation>;
  const auto kernel = conv_kernel<Sums, kDilation>;
  if (const cudaError_t error =
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes))
    return error;
  kernel<<<block_count(conv), kThreads, kBytes, stream>>>(conv);
  return cudaGetLastError();
}

}  // namespace

int shared_bytes(Product product, int dilation) {
  return with_variant(product, dilation,
                      [&]<class Sums, int kDilation>() { return kSharedBytes<Sums, kDilation>; });
}

const char* launch_conv(const ConvArguments& conv, Product product, int device, void* stream) {
  if (conv.inputs % kChannelMultiple || conv.outputs % kChannelMultiple)
    return "channels must be multiples of 32";
  if (conv.dilation != 1 && conv.dilation != 2 && conv.dilation != 4)
    return "the dilation must be 1, 2 or 4";
  if (block_count(conv) > INT_MAX) return "the batch is too large for one launch";
  int major = 0;
  cudaError_t error = cudaSetDevice(device);
  if (!error) error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (!error && product == Product::wgmma && major != 9) return "wgmma needs a Hopper GPU";
  if (!error)
    error = with_variant(product, conv.dilation, [&]<class Sums, int kDilation>() {
      return launch<Sums, kDilation>(conv, static_cast<cudaStream_t>(stream));
    });
  if (error == cudaErrorInsufficientDriver)
    return "the kernel was built by an nvcc too new for this driver: reinstall with CUDACXX set to "
           "an older one";
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace ncsn
