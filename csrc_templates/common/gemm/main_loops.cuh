// How a consumer multiplies the stages of one tile. `run` takes the first kLiveMmas times 64 of its
// rows, which start at `row` of a stage, and calls `issued()` once it has started its last wgmma.
#pragma once

#include "common/gemm/pipeline.cuh"

namespace cake::gemm {

template <const Tiling& kTiling>
using Accumulators = float[kTiling.consumer_rows / kMmaRows][kTiling.cols / 2];

CAKE_DEVICE void fence(float& sum) { ptx::fence_operand(sum); }

template <class Sums, int N>
CAKE_DEVICE void fence(Sums (&sums)[N]) {
#pragma unroll
  for (Sums& each : sums) fence(each);
}

// One stage's wgmmas run while the next one's are issued.
template <const Tiling& kTiling, Dtype kDtype>
class PlainLoop {
 public:
  template <int kLiveMmas, class Issued>
  static CAKE_DEVICE void run(Pipeline<kTiling>& pipeline, u32 steps, u32 row, Issued issued,
                              Accumulators<kTiling>& accumulators) {
    Pipeline<kTiling> previous = pipeline;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, previous = pipeline, pipeline.advance()) {
      pipeline.wait();
      multiply<kLiveMmas>(pipeline.stage(), row, accumulators);
      if (step + 1 == steps) issued();
      ptx::wgmma_wait<1>();
      if (step > 0) previous.release();
    }
    ptx::wgmma_wait<0>();
    previous.release();
    fence(accumulators);
  }

 private:
  static constexpr bool kTransposedA = kTiling.transposed_a, kTransposedB = kTiling.transposed_b();

  template <int kLiveMmas>
  static CAKE_DEVICE void multiply(const Stage<kTiling>& stage, u32 row,
                                   Accumulators<kTiling>& accumulators) {
    const u64 a = ptx::make_smem_desc(stage.a[row]);
    const u64 b = ptx::make_smem_desc(stage.b, kTransposedB ? sizeof stage.b[0] : 16);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBoxCols; k += 16) {
#pragma unroll
      for (int i = 0; i < kLiveMmas; ++i) {
        // A descriptor counts in 16 bytes.
        const int a_offset = (i * kMmaRows * kBoxCols + (kTransposedA ? k * kBoxCols : k)) / 8;
        const int b_offset = (kTransposedB ? k * kBoxCols : k) / 8;
        ptx::wgmma<kDtype, kTransposedA, kTransposedB>(accumulators[i], a + a_offset, b + b_offset);
      }
    }
    ptx::wgmma_commit();
  }
};

// A stage is one block deep. Each part of 64 x 128 is multiplied into sums of its own, which are
// then scaled and added to the accumulators in FP32. The other consumer has the tensor cores
// meanwhile, and this one is only just back in time. So it waits for the next stage, and reads its
// scales, while the last part is being multiplied.
template <const Tiling& kTiling>
class BlockScaledLoop {
 public:
  template <int kLiveMmas, class Issued>
  static CAKE_DEVICE void run(Pipeline<kTiling>& pipeline, u32 steps, u32 row, Issued issued,
                              Accumulators<kTiling>& accumulators) {
    BlockScaledLoop loop(pipeline, row);
    loop.await();
#pragma unroll(kTiling.unroll)
    for (u32 left = ptx::uniform(steps) - 1; left > 0; --left)
      loop.template step<kLiveMmas * kAcross>(accumulators, [&] { loop.await(); });
    loop.template step<kLiveMmas * kAcross>(accumulators, issued);
  }

 private:
  static constexpr int kPartCols = min(kTiling.cols, kScaleBlock);
  static constexpr int kDown = kTiling.consumer_rows / kMmaRows, kAcross = kTiling.cols / kPartCols;

  // Those that a lane's sums take.
  struct Scales {
    float rows[kDown][2], cols[kAcross];
  };

  CAKE_DEVICE BlockScaledLoop(Pipeline<kTiling>& pipeline, u32 row)
      : pipeline_(pipeline),
        a_(ptx::uniform(ptx::make_smem_desc(Pipeline<kTiling>().stage().a[row]))),
        b_(ptx::uniform(ptx::make_smem_desc(Pipeline<kTiling>().stage().b))),
        lane_row_(row + threadIdx.x % kWarpgroup / kWarpSize * kWarpRows +
                  threadIdx.x % kWarpSize / 4) {}

  CAKE_DEVICE void await() {
    pipeline_.wait();
    const float* const of_rows = pipeline_.scales().a + lane_row_;
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i)
      next_.rows[i / 2][i % 2] = of_rows[i / 2 * kMmaRows + i % 2 * 8];
#pragma unroll
    for (int i = 0; i < kAcross; ++i) next_.cols[i] = pipeline_.scales().b[i];
  }

  template <int kParts, class Meanwhile>
  CAKE_DEVICE void step(Accumulators<kTiling>& accumulators, Meanwhile meanwhile) {
    const Pipeline<kTiling> own = pipeline_;
    const Scales scales = next_;
    pipeline_.advance();
    if (kParts == 0) own.release(), meanwhile();
#pragma unroll
    for (int p = 0; p < kParts; ++p) {
      const int down = p / kAcross, across = p % kAcross;
      multiply(own.index(), down, across);
      if (p + 1 == kParts) meanwhile();
      ptx::wgmma_wait<0>();
      fence(part_);
      if (p + 1 == kParts) own.release();
#pragma unroll
      for (int r = 0; r < 2; ++r)
        add_row(accumulators[down] + across * kPartCols / 2, r,
                scales.rows[down][r] * scales.cols[across]);
    }
  }

  // A descriptor counts in 16 bytes, and only its low half changes.
  CAKE_DEVICE void multiply(u32 stage, int down, int across) {
    const u32 offset = stage * (sizeof(Stage<kTiling>) / 16);
    const u32 a = a_ + offset + down * kMmaRows * kBoxBytes / 16;
    const u32 b = b_ + offset + across * kPartCols * kBoxBytes / 16;
    fence(part_);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBoxBytes; k += 32)
      ptx::wgmma_e4m3(part_, ptx::kSwizzledRows | (a + k / 16), ptx::kSwizzledRows | (b + k / 16),
                      k > 0);
    ptx::wgmma_commit();
  }

  // A row at a time, so that the factor stays in the operand cache.
  CAKE_DEVICE void add_row(float* sums, int r, float factor) const {
#pragma unroll
    for (int j = 0; j < kPartCols / 4; ++j) {
      const int i = j / 2 * 4 + 2 * r + j % 2;
      sums[i] = fused_multiply_add(part_[i], factor, sums[i]);
    }
  }

  Pipeline<kTiling>& pipeline_;
  const u32 a_, b_;  // of the first stage
  const u32 lane_row_;
  Scales next_;
  float part_[kPartCols / 2]{};
};

}  // namespace cake::gemm
