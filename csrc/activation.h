#pragma once

namespace ncsn {

enum class Activation { none, elu, relu, lrelu, swish };

// Takes a pybind11 enum_<Activation>.
template <class Binding>
void name_activations(Binding binding) {
  binding.value("none", Activation::none)
      .value("elu", Activation::elu)
      .value("relu", Activation::relu)
      .value("lrelu", Activation::lrelu)
      .value("swish", Activation::swish);
}

}  // namespace ncsn
