// ncsn_kernels._cpu. Tensors arrive as addresses, so one build serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <type_traits>

#include "network.h"

namespace py = pybind11;
using namespace ncsn;

namespace {

using Address = std::uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

std::vector<const InstructionSet*> instruction_sets() {
  std::vector<const InstructionSet*> sets;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    sets.push_back(&avx512);
  if (has_avx2) sets.push_back(&avx2);
#endif
  sets.push_back(&baseline);
  return sets;
}

// Binds a struct's plain fields by name. A pointer is set from its address.
template <class Struct>
struct Fields {
  py::class_<Struct> type;

  Fields(py::module_& module, const char* name) : type(module, name) { type.def(py::init()); }

  template <class T>
  Fields& operator()(const char* name, T Struct::* member) {
    if constexpr (std::is_pointer_v<T>) {
      type.def_property(
          name, [member](const Struct& self) { return Address(self.*member); },
          [member](Struct& self, Address address) { self.*member = reinterpret_cast<T>(address); });
    } else {
      type.def_readwrite(name, member);
    }
    return *this;
  }
};

void bind_operation(py::module_& module) {
  // clang-format off
  Fields<Map>(module, "Map")
      ("buffer", &Map::buffer)("lasting", &Map::lasting)("channels", &Map::channels)
      ("blocks", &Map::blocks)("height", &Map::height)("width", &Map::width);
  Fields<Tensor>(module, "Tensor")
      ("values", &Tensor::values)("strides", &Tensor::strides)("centre", &Tensor::centre)
      ("scale", &Tensor::scale);
  Fields<Norm>(module, "Norm")
      ("table", &Norm::table)("labels", &Norm::labels)("rows", &Norm::rows)
      ("columns", &Norm::columns)("groups", &Norm::groups)("epsilon", &Norm::epsilon);
  Fields<Filter>(module, "Filter")
      ("taps", &Filter::taps)("size", &Filter::size)("up", &Filter::up)("down", &Filter::down)
      ("pad", &Filter::pad);
  using Op = Operation;
  Fields<Op>(module, "Operation")
      ("kind", &Op::kind)("source", &Op::source)("appended", &Op::appended)("target", &Op::target)
      ("tensor", &Op::tensor)("norm", &Op::norm)("filter", &Op::filter)("heads", &Op::heads)
      ("gradient", &Op::gradient)("coefficients", &Op::coefficients)("factors", &Op::factors)
      ("first_channel", &Op::first_channel)("source_is_activated", &Op::source_is_activated)
      ("before", &Op::before)("after", &Op::after)("weights", &Op::weights)("bias", &Op::bias)
      ("bias_step", &Op::bias_step)("scale", &Op::scale)("active", &Op::active)
      ("panel_blocks", &Op::panel_blocks)("dilation", &Op::dilation)("circular", &Op::circular)
      ("halve", &Op::halve)("emits_statistics", &Op::emits_statistics)
      ("residual_count", &Op::residual_count)("residuals", &Op::residuals);
  // clang-format on
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::enum_<Kind>(module, "Kind")
      .value("ingest", Kind::ingest)
      .value("export", Kind::export_)
      .value("filter", Kind::filter)
      .value("attention", Kind::attention)
      .value("conv", Kind::conv)
      .value("mean_pool", Kind::mean_pool)
      .value("max_pool", Kind::max_pool)
      .value("resize", Kind::resize)
      .value("norm_gradient", Kind::norm_gradient)
      .value("pointwise_gradient", Kind::pointwise_gradient)
      .value("max_pool_gradient", Kind::max_pool_gradient)
      .value("pixel_sums", Kind::pixel_sums)
      .value("weight_gradient", Kind::weight_gradient);
  name_activations(py::enum_<Activation>(module, "Activation", py::module_local()));
  bind_operation(module);
  py::class_<InstructionSet>(module, "InstructionSet")
      .def_readonly("name", &InstructionSet::name)
      .def_readonly("lanes", &InstructionSet::lanes)
      .def_readonly("panel_blocks", &InstructionSet::panel_blocks);
  module.def("instruction_sets", instruction_sets, py::return_value_policy::reference,
             "Those that this processor can run, the fastest first.");
  py::class_<Network>(module, "Network")
      .def(py::init<const InstructionSet&, std::vector<std::vector<Operation>>, int, int>())
      .def("reserve", &Network::reserve)
      .def("run", &Network::run, without_gil);
  module.def(
      "langevin",
      [](const InstructionSet& isa, Address output, Address x, Address row, Address seed,
         Address indices, Address known, Address history, Address ratios, Index images,
         Index values, int threads) {
        const Update update = {.x = at<float>(x),
                               .history = at<float>(history),
                               .ratios = at<float>(ratios),
                               .output = at<float>(output),
                               .known = at<float>(known),
                               .row = *at<Row>(row),
                               .indices = at<std::int64_t>(indices),
                               .seed = *at<std::uint64_t>(seed),
                               .values = values};
        run_langevin(isa, update, images, threads);
      },
      without_gil);
  module.def(
      "hash_blocks",
      [](const InstructionSet& isa, Address blocks, Index count, int word_bytes,
         Address multipliers, Address hashes, int threads) {
        run_hash(isa, at<HashedBlock>(blocks), count, word_bytes, at<std::int32_t>(multipliers),
                 at<std::uint64_t>(hashes), threads);
      },
      without_gil);
}
