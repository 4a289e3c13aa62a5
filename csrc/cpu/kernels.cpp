// Compiled once for each instruction set, with NCSN_ISA as its name.
#include "convolution.h"
#include "hash.h"
#include "langevin.h"
#include "rows.h"

#define NCSN_QUOTE(name) #name
#define NCSN_NAME(name) NCSN_QUOTE(name)

namespace ncsn {
namespace {

void run_group(const Operation* operations, int count, InputMap input, Group group, Team team) {
  for_each_value(operations[0].source, group, team, [&](Index at, float& value) {
    value = (group.x[at] - input.centre) * input.scale;
  });
  team.barrier();
  for (const Operation* op = operations; op != operations + count; ++op) {
    if (op->norm) {
      for (Index image = team.begin(group.images); image < team.end(group.images); ++image)
        make_affine(*op, group, image);
      team.barrier();
    }
    switch (op->kind) {
      case Kind::conv:
        convolve(*op, group, team);
        break;
      case Kind::mean_pool:
        pool<false>(*op, group, team);
        break;
      case Kind::max_pool:
        pool<true>(*op, group, team);
        break;
      case Kind::resize:
        resize(*op, group, team);
        break;
    }
    team.barrier();
  }
  for_each_value(operations[count - 1].target, group, team,
                 [&](Index at, float& value) { group.output[at] = value; });
  team.barrier();
}

}  // namespace

const InstructionSet NCSN_ISA = {NCSN_NAME(NCSN_ISA), kLanes,   kPanelBlocks,
                                 run_group,           langevin, hash_block};

}  // namespace ncsn
