// ncsn_kernels._cuda. Tensors and the stream arrive as addresses, so one build serves every torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>

#include "arguments.h"

namespace py = pybind11;
using namespace ncsn;

namespace {

void conv(Product product, int device, std::uintptr_t stream, const py::kwargs& given) {
  const auto address = [&](const char* name) {
    return reinterpret_cast<void*>(given[name].cast<std::uintptr_t>());
  };
  const auto halves = [&](const char* name) { return static_cast<Half*>(address(name)); };
  const auto floats = [&](const char* name) { return static_cast<float*>(address(name)); };
  const auto [images, height, width, inputs] = given["shape"].cast<std::array<int, 4>>();
  const ConvArguments arguments = {
      .source = halves("source"),
      .weight = halves("weight"),
      .affine = floats("affine"),
      .bias = floats("bias"),
      .residuals = {halves("first"), halves("second")},
      .target = halves("target"),
      .statistics = floats("statistics"),
      .images = images,
      .height = height,
      .width = width,
      .inputs = inputs,
      .outputs = given["outputs"].cast<int>(),
      .dilation = given["dilation"].cast<int>(),
      .circular = given["circular"].cast<bool>(),
      .before = given["before"].cast<Activation>(),
      .after = given["after"].cast<Activation>(),
  };
  if (const char* fault = launch_conv(arguments, product, device, reinterpret_cast<void*>(stream)))
    throw std::runtime_error(fault);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  py::enum_<Product>(module, "Product").value("mma", Product::mma).value("wgmma", Product::wgmma);
  name_activations(py::enum_<Activation>(module, "Activation", py::module_local()));
  module.attr("TILE_SIDE") = kTileSide;
  module.attr("CHANNEL_MULTIPLE") = kChannelMultiple;
  module.def("conv", conv);
  module.def("shared_bytes", shared_bytes);
}
