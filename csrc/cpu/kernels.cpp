// Compiled once for each instruction set, with NCSN_ISA as its name.
#include "attention.h"
#include "convolution.h"
#include "gradients.h"
#include "hash.h"
#include "langevin.h"
#include "rows.h"
#include "weight_gradient.h"

#define NCSN_QUOTE(name) #name
#define NCSN_NAME(name) NCSN_QUOTE(name)

namespace ncsn {
namespace {

void run_group(const Operation* operations, int count, Group group, Team team) {
  for (const Operation* op = operations; op != operations + count; ++op) {
    if (op->norm.table) {
      for (Index image = team.begin(group.images); image < team.end(group.images); ++image)
        make_affine(*op, group, image);
      team.barrier();
    }
    switch (op->kind) {
      case Kind::ingest:
        transfer<true>(*op, group, team);
        break;
      case Kind::export_:
        transfer<false>(*op, group, team);
        break;
      case Kind::filter:
        filter(*op, group, team);
        break;
      case Kind::attention:
        attend(*op, group, team);
        break;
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
      case Kind::norm_gradient:
        norm_gradient(*op, group, team);
        break;
      case Kind::pointwise_gradient:
        pointwise_gradient(*op, group, team);
        break;
      case Kind::max_pool_gradient:
        max_pool_gradient(*op, group, team);
        break;
      case Kind::pixel_sums:
        pixel_sums(*op, group, team);
        break;
      case Kind::weight_gradient:
        weight_gradient(*op, group, team);
        break;
    }
    team.barrier();
  }
}

}  // namespace

const InstructionSet NCSN_ISA = {NCSN_NAME(NCSN_ISA), kLanes,   kPanelBlocks, run_group,
                                 find_ratios,         langevin, hash_blocks};

}  // namespace ncsn
