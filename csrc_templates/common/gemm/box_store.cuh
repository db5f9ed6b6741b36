// Stores a warp's 16 rows through shared memory and TMA, so that it need not wait for the L2.
#pragma once

#include "common/gemm/fragment.cuh"
#include "common/gemm/pipeline.cuh"

namespace cake::gemm {

template <const Tiling& kTiling, Dtype kDtype>
class BoxStore : Fragment<kDtype> {
  using Base = Fragment<kDtype>;

 public:
  using Base::Base;

  // `map` describes `rows` in boxes of 16 x 64. It does not know where a group's rows end, so a
  // warp with fewer than 16 stores them itself. So does one that adds a bias.
  CAKE_DEVICE void store_all(const TensorMap& map, Rows rows, const float* accumulators,
                             Bias bias) const {
    if constexpr (kBoxes > 0) {
      // By a vote, or the compiler would keep the main loop's descriptors out of uniform registers.
      if (!bias.data && __all_sync(~0u, this->row(1) < this->rows_))
        return store_boxes(map, accumulators);
    }
    Base::template store_all<kCols>(rows, accumulators, bias);
  }

 private:
  static constexpr int kCols = kTiling.cols, kBoxes = kTiling.store_boxes;
  using Box = u16[kWarpRows][kBoxCols];

  static CAKE_DEVICE u32 lane() { return threadIdx.x % kWarpSize; }

  static CAKE_DEVICE Box* own_boxes() {
    u8* const all = dynamic_shared_memory() + kTiling.stages * sizeof(Stage<kTiling>);
    return reinterpret_cast<Box*>(all) +
           ptx::uniform((threadIdx.x - kWarpgroup) / kWarpSize) * kBoxes;
  }

  CAKE_DEVICE void store_boxes(const TensorMap& map, const float* accumulators) const {
    Box* const boxes = own_boxes();
    const u32 top = ptx::uniform(this->row_), left = ptx::uniform(this->col_);
#pragma unroll
    for (int first = 0; first < kCols / kBoxCols; first += kBoxes) {
      typename Base::Group groups[2 * kBoxes];
#pragma unroll
      for (int g = 0; g < 2 * kBoxes; ++g) groups[g] = this->rounded(accumulators, 2 * first + g);
      ptx::bulk_wait_read<0>();
      __syncwarp();
#pragma unroll
      for (int chunk = 0; chunk < 8 * kBoxes; chunk += 2) {
        const u32* const upper = groups[chunk / 4].row[0].word + chunk % 4;
        const u32* const lower = groups[chunk / 4].row[1].word + chunk % 4;
        const u32 swizzled = (chunk % 8 + lane() / kWarpRows) ^ lane() % 8;
        ptx::stmatrix_x4(&boxes[chunk / 8][lane() % kWarpRows][8 * swizzled],
                         {upper[0], lower[0], upper[1], lower[1]});
      }
      ptx::fence_proxy_async();
      __syncwarp();
      if (ptx::elect_one()) {
#pragma unroll
        for (int i = 0; i < kBoxes; ++i)
          ptx::tma_store(map, {0, top, left + (first + i) * kBoxCols}, boxes[i]);
        ptx::bulk_commit();
      }
      __syncwarp();
    }
  }
};

}  // namespace cake::gemm
