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

// Of a block-scaled stage: one for each row of A, and for each 128 rows of B.
template <const Tiling& kTiling>
struct alignas(8) StageScales {
  float a[kTiling.tile_m()], b[2];
};

// The stages, and after them any boxes of results.
CAKE_DEVICE u8* dynamic_shared_memory() {
  extern __shared__ __align__(kStageAlignment) u8 memory[];
  return memory;
}

// One role's place in the pipeline.
template <const Tiling& kTiling>
class Pipeline {
  using Stage = gemm::Stage<kTiling>;
  static constexpr int kStages = kTiling.stages, kCluster = kTiling.cluster;
  // From each reading warp and its twin in the cluster. Lanes that read scales arrive for
  // themselves: that costs no time, and compute-sanitizer takes one lane's arrival for a race.
  static constexpr int kArrivals = (kTiling.block_scaled ? kWarpSize : 1) + kCluster - 1;

 public:
  // A stage is empty once the warps that read it have left it, in every CTA of the cluster. It is
  // full once TMA's bytes are in, and the copies of any threads that fill it by `cp_async`.
  static CAKE_DEVICE void init(int copying_threads) {
    constexpr int kReadingWarps = (kTiling.ping_pong ? 1 : kConsumers) * kWarpgroup / kWarpSize;
#pragma unroll
    for (int i = 0; i < kStages; ++i)
      barriers(i).full.init(1 + copying_threads), barriers(i).empty.init(kReadingWarps * kArrivals);
  }

  CAKE_DEVICE void advance(u32 steps = 1) {
    index_ += steps;
    parity_ ^= index_ / kStages % 2;
    index_ %= kStages;
  }

  CAKE_DEVICE u32 index() const { return index_; }
  CAKE_DEVICE Stage& stage() const {
    return reinterpret_cast<Stage*>(dynamic_shared_memory())[index_];
  }
  CAKE_DEVICE StageScales<kTiling>& scales() const {
    __shared__ StageScales<kTiling> all[kStages];
    return all[index_];
  }

  // For the producer.
  CAKE_DEVICE void acquire() const { barriers(index_).empty.wait(parity_ ^ 1); }
  CAKE_DEVICE ptx::Mbarrier& full() const { return barriers(index_).full; }

  // For each warp of a consumer.
  CAKE_DEVICE void wait() const { barriers(index_).full.wait(parity_); }
  CAKE_DEVICE void release() const {
    static_assert(kCluster <= 2);
    const bool is_first_lane = threadIdx.x % kWarpSize == 0;
    if (kTiling.block_scaled || is_first_lane) barriers(index_).empty.arrive();
    if (kCluster == 2 && is_first_lane) barriers(index_).empty.arrive_in(1 - blockIdx.x % 2);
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
