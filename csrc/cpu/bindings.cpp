// ncsn_kernels._cpu. Tensors arrive as addresses, so one build serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>

#include "network.h"

namespace py = pybind11;
using namespace ncsn;

namespace {

using Address = std::uintptr_t;
using Value = std::array<int, 5>;  // buffer, whether it is lasting, channels, height, width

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

template <class T>
T field(const py::dict& fields, const char* name, T absent = {}) {
  return fields.contains(name) ? fields[name].cast<T>() : absent;
}

Map read_map(const InstructionSet& isa, const py::dict& step, const char* name) {
  const auto [buffer, lasting, channels, height, width] = field<Value>(step, name);
  const int blocks = (channels + isa.lanes - 1) / isa.lanes;
  return {buffer, channels, blocks, height, width, nullptr, nullptr, lasting != 0};
}

Operation read_operation(const InstructionSet& isa, const py::dict& step) {
  const auto floats = [&](const char* name) { return at<float>(field<Address>(step, name)); };
  const auto number = [&](const char* name) { return field<int>(step, name); };
  const auto strides = field<std::array<Index, 4>>(step, "strides");
  Operation op = {};
  op.kind = field<Kind>(step, "kind");
  op.source = read_map(isa, step, "source");
  op.appended = read_map(isa, step, "appended");
  op.target = read_map(isa, step, "target");
  for (const char* name : {"first_residual", "second_residual"})
    if (step.contains(name)) op.residuals[op.residual_count++] = read_map(isa, step, name);
  op.scale = field<float>(step, "scale");
  op.tensor = {floats("tensor"),
               {strides[0], strides[1], strides[2], strides[3]},
               field<float>(step, "centre"),
               op.scale};
  op.norm = {floats("table"),  at<std::int64_t>(field<Address>(step, "labels")),
             number("rows"),   number("columns"),
             number("groups"), field<float>(step, "epsilon")};
  op.filter = {floats("taps"), number("size"), number("up"), number("down"), number("pad")};
  op.heads = number("heads");
  op.gradient = read_map(isa, step, "gradient");
  op.coefficients = read_map(isa, step, "coefficients");
  op.factors = field<std::array<float, 2>>(step, "factors");
  op.first_channel = number("first_channel");
  op.source_is_activated = field<bool>(step, "source_is_activated");
  op.before = field<Activation>(step, "before");
  op.after = field<Activation>(step, "after");
  op.weights = floats("weights");
  op.bias = floats("bias");
  op.bias_step = number("bias_step");
  op.active = field<std::uint64_t>(step, "active");
  op.panel_blocks = number("panel_blocks");
  op.dilation = number("dilation");
  op.circular = field<bool>(step, "circular");
  op.halve = field<bool>(step, "halve");
  op.emits_statistics = field<bool>(step, "emits_statistics");
  return op;
}

Network* make_network(const InstructionSet& isa, const std::vector<std::vector<py::dict>>& steps,
                      int batch, int chunk) {
  std::vector<std::vector<Operation>> stages;
  for (const std::vector<py::dict>& stage : steps) {
    stages.emplace_back();
    for (const py::dict& step : stage) stages.back().push_back(read_operation(isa, step));
  }
  return new Network(isa, std::move(stages), batch, chunk);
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
  py::class_<InstructionSet>(module, "InstructionSet")
      .def_readonly("name", &InstructionSet::name)
      .def_readonly("lanes", &InstructionSet::lanes)
      .def_readonly("panel_blocks", &InstructionSet::panel_blocks);
  module.def("instruction_sets", instruction_sets, py::return_value_policy::reference,
             "Those that this processor can run, the fastest first.");
  py::class_<Network>(module, "Network")
      .def(py::init(&make_network))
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
