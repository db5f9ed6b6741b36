// The stages of shared memory between a producer and its consumers.
#pragma once

#include "common/gemm/problem.h"
#include "common/ptx_hopper.cuh"

namespace cake::gemm {

// One role's place in the pipeline.
template <class Stage, int kStages, int kCluster>
class Pipeline {
 public:
  // A stage is empty once the warps that read it have left it, in every CTA of the cluster.
  static CAKE_DEVICE void init(int reading_warps) {
#pragma unroll
    for (int i = 0; i < kStages; ++i)
      barriers(i).full.init(1), barriers(i).empty.init(reading_warps * kCluster);
  }

  CAKE_DEVICE void advance(u32 steps = 1) {
    index_ += steps;
    parity_ ^= index_ / kStages % 2;
    index_ %= kStages;
  }

  CAKE_DEVICE Stage& stage() const {
    extern __shared__ u8 memory[];
    return reinterpret_cast<Stage*>(memory +
                                    -ptx::shared_address(memory) % kStageAlignment)[index_];
  }

  // For the producer. Its loads then count towards the barrier that this returns.
  CAKE_DEVICE const ptx::Mbarrier& acquire() const {
    barriers(index_).empty.wait(parity_ ^ 1);
    barriers(index_).full.arrive_expect_tx(sizeof(Stage));
    return barriers(index_).full;
  }

  // For each warp of a consumer.
  CAKE_DEVICE void wait() const { barriers(index_).full.wait(parity_); }
  CAKE_DEVICE void release() const {
    if (const u32 lane = threadIdx.x % kWarpSize; lane < kCluster)
      barriers(index_).empty.arrive_in(lane);
  }

 private:
  struct Barriers {
    ptx::Mbarrier full, empty;
  };

  static CAKE_DEVICE Barriers& barriers(u32 stage) {
    __shared__ Barriers all[kStages];
    return all[stage];
  }

  u32 index_ = 0, parity_ = 0;
};

}  // namespace cake::gemm
