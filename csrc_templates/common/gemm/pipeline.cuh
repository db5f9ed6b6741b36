// The stages of shared memory between a producer and its consumers.
#pragma once

#include "common/gemm/problem.h"
#include "common/ptx_hopper.cuh"

namespace cake::gemm {

// One step of kBoxCols along the sum, in swizzled boxes. A transposed operand's boxes are square.
template <const Tiling& kTiling>
struct Stage {
  static constexpr int kBoxRows = kTiling.b_box_rows(), kBoxes = kTiling.cols / kBoxRows;

  u16 a[kTiling.tile_m()][kBoxCols];
  u16 b[kBoxes][kBoxRows][kBoxCols];
};

// One role's place in the pipeline.
template <const Tiling& kTiling>
class Pipeline {
  using Stage = gemm::Stage<kTiling>;
  static constexpr int kStages = kTiling.stages, kCluster = kTiling.cluster;

 public:
  // A stage is empty once the warps that read it have left it, in every CTA of the cluster. It is
  // full once TMA's bytes are in, and the copies of any threads that fill it by `cp_async`.
  static CAKE_DEVICE void init(int copying_threads) {
    constexpr int kReadingWarps = (kTiling.ping_pong ? 1 : kConsumers) * kWarpgroup / kWarpSize;
#pragma unroll
    for (int i = 0; i < kStages; ++i)
      barriers(i).full.init(1 + copying_threads), barriers(i).empty.init(kReadingWarps * kCluster);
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

  // For the producer.
  CAKE_DEVICE void acquire() const { barriers(index_).empty.wait(parity_ ^ 1); }
  CAKE_DEVICE ptx::Mbarrier& full() const { return barriers(index_).full; }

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
