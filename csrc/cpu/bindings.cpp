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
using Value = std::array<int, 4>;  // buffer, channels, height, width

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

Network* make_network(const InstructionSet& isa, const std::vector<py::dict>& steps, float centre,
                      float scale, int batch) {
  std::vector<Operation> operations;
  std::vector<std::vector<int>> buffers;
  for (const py::dict& step : steps) {
    Operation& op = operations.emplace_back();
    Map* const maps[] = {&op.source, &op.target, &op.residuals[0], &op.residuals[1]};
    const auto values = field<std::vector<Value>>(step, "values");
    if (values.size() < 2 || values.size() > std::size(maps))
      throw py::value_error("a step has 2 to 4 values");
    buffers.emplace_back();
    for (std::size_t k = 0; k < values.size(); ++k) {
      const auto [buffer, channels, height, width] = values[k];
      *maps[k] = {channels, (channels + isa.lanes - 1) / isa.lanes, height, width, nullptr,
                  nullptr};
      buffers.back().push_back(buffer);
    }
    op.residual_count = values.size() - 2;
    op.kind = field<Kind>(step, "kind");
    op.norm = at<float>(field<Address>(step, "norm"));
    op.norm_levels = field<int>(step, "norm_levels");
    op.before = field<Activation>(step, "before");
    op.after = field<Activation>(step, "after");
    op.weights = at<float>(field<Address>(step, "weights"));
    op.bias = at<float>(field<Address>(step, "bias"));
    op.active = field<std::uint64_t>(step, "active");
    op.panel_blocks = field<int>(step, "panel_blocks");
    op.dilation = field<int>(step, "dilation");
    op.circular = field<bool>(step, "circular");
    op.halve = field<bool>(step, "halve");
    op.emits_statistics = field<bool>(step, "emits_statistics");
  }
  return new Network(isa, std::move(operations), std::move(buffers), {centre, scale}, batch);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::enum_<Kind>(module, "Kind")
      .value("conv", Kind::conv)
      .value("mean_pool", Kind::mean_pool)
      .value("max_pool", Kind::max_pool)
      .value("resize", Kind::resize);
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
      .def(
          "run",
          [](Network& network, Address x, Address labels, Address output, int threads) {
            network.run(at<float>(x), at<std::int32_t>(labels), at<float>(output), threads);
          },
          without_gil);
  module.def(
      "langevin",
      [](const InstructionSet& isa, Address x, Address output, Address known, Address row,
         Address indices, Address seed, Index images, Index values, int threads) {
        const Update update = {at<float>(x),   at<float>(output),         at<float>(known),
                               at<float>(row), at<std::int64_t>(indices), *at<std::uint64_t>(seed),
                               values};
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
