// A convolution on Hopper, with the norm and the activation before it and the epilogue after it.
//
// One thread block stays on each multiprocessor, and works through its share of the jobs. Its first
// warpgroup stages halos, and each of one or two teams multiplies and finishes 64 filters.
#include "form.cuh"  // the layer's sizes and formats, which fused_form.py writes

#include "epilogue.cuh"
#include "layout.cuh"
#include "products.cuh"
#include "staging.cuh"

constexpr int kMostWarpgroups = 3, kRegistersAtStart = 168;
constexpr int kTeamRegisters = 192;
constexpr int kStagingRegisters = kMostWarpgroups * kRegistersAtStart - 2 * kTeamRegisters;

extern "C" __global__ void __launch_bounds__(kMostWarpgroups* kWarpgroup, 1)
    fused_conv(const __grid_constant__ TensorMap weights,
               const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (WeightRing& ring : shared.weights) ring.initialise(1, kWarpgroupWarps);
    shared.halos.initialise(kWarpgroupWarps, kTeams * kWarpgroupWarps);
    shared.head_start.initialise(kWarpgroupWarps);
    publish_shared_writes();
  }
  __syncthreads();

  // The shuffle tells the compiler that this is the same in all of a warp.
  const int team = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0) - 1;
  if (team < 0) {
    lower_registers_to<kStagingRegisters>();
    wait_for_earlier_kernels();
    let_next_kernel_start();
    stage_halos(arguments, shared.halos, shared.affine);
  } else if (team < kTeams) {
    raise_registers_to<kTeamRegisters>();
    // This asks for the first weights, which the kernel just before never writes.
    Products products(shared, weights, job_count(arguments), team);
    wait_for_earlier_kernels();
    for (u32 number = blockIdx.x; number < job_count(arguments); number += gridDim.x) {
      const Job job(number);
      const Epilogue epilogue(arguments, job, team);
      Sums sums;
      products.multiply(sums);
      epilogue.finish(sums);
    }
  }
}
