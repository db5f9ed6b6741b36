// What the threads that share a row do together: reach its chunks, and add.
#pragma once

#include "common/global_memory.cuh"
#include "common/gpu_math.cuh"
#include "rms_norm/configured.h"

namespace cake::rms_norm {

constexpr int kHeld = config::chunks_per_thread;
constexpr int kChunkCols = chunk_cols(kFormat, config::adds, kDtype), kPairs = kChunkCols / 2;
using Chunk = Run<kDtype, kChunkCols>;
using WeightChunk = Run<kWeightDtype, kChunkCols>;
using Step = Steps<GpuMath<kDtype>>;

// Every lane of a warp must call this. A team that is part of a warp gets its own sum.
template <int kLanes = kWarpSize>
CAKE_DEVICE float sum_lanes(float sum) {
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) {
    const float other = __shfl_xor_sync(~0u, sum, lanes);
    if (lanes < blockDim.x) sum += other;
  }
  return sum;
}

// A team goes along its row in steps, with a chunk for each thread.
template <Fit kFit, bool kNested>
class Row {
 public:
  CAKE_DEVICE Row(const Args& args, u32 index) : args_(args), index_(index) {}

  static CAKE_DEVICE u32 col(u32 step) { return (step * blockDim.x + threadIdx.x) * kChunkCols; }
  CAKE_DEVICE bool has(u32 step) const { return step * blockDim.x * kChunkCols < args_.cols; }
  CAKE_DEVICE u32 index() const { return index_; }

  // The columns that are left. A team beyond the last row has none.
  CAKE_DEVICE int room(u32 step) const {
    return (index_ < args_.rows ? args_.cols : 0) - col(step);
  }

  // What lies past the end is zero.
  CAKE_DEVICE Chunk load(StridedRows rows, u32 step) const {
    const Element* const values = rows.at<Element, kNested>(index_, col(step));
    return Memory::template load_or_zero<kDtype, kChunkCols>(values, room(step),
                                                             policy<(kEvictedCols > 0)>());
  }

  CAKE_DEVICE WeightChunk load_weight(u32 step) const {
    if (!kHasWeight) return {};
    const auto* const values = static_cast<const WeightElement*>(args_.weight) + col(step);
    return GlobalMemory<kFit>::template load_or_zero<kWeightDtype, kChunkCols>(values, room(step));
  }

  // Beside a residual, whole rows at once are up to 6% slower than a request for each line.
  CAKE_DEVICE void prefetch(StridedRows rows) const {
    if constexpr (config::adds) {
      const bool starts_line = threadIdx.x * sizeof(Chunk) % 128 == 0;
#pragma unroll
      for (int step = 0; step < kHeld; ++step) {
        if (starts_line && room(step) > 0)
          ptx::prefetch_to_l2(rows.at<Element, kNested>(index_, col(step)));
      }
    } else if (kFit == Fit::kAligned && threadIdx.x == 0 && room(0) > 0) {
      ptx::prefetch_to_l2(rows.at<Element, kNested>(index_, 0), args_.cols * sizeof(Element),
                          policy());
    }
  }

  // Values, or their codes.
  template <class Stored, int N>
  CAKE_DEVICE void store(StridedRows rows, u32 step, Words<N> words) const {
    u8* const to = reinterpret_cast<u8*>(rows.at<Stored, kNested>(index_, col(step)));
    Memory::store(to, words, room(step) * int(sizeof(Stored)));
  }

 private:
  // Forward's results may replace its inputs.
  using Memory = GlobalMemory<kFit, config::backward ? Access::kReadOnly : Access::kReadWrite>;
  static constexpr u64 kEvictedCols = (u64(config::evict_first_mib) << 20) / sizeof(Element) /
                                      (1 + config::backward + config::adds);

  template <bool kHasHint = true>
  CAKE_DEVICE auto policy() const {
    return ptx::evict_first_if<kHasHint>(u64(args_.rows - index_) * args_.cols <= kEvictedCols);
  }

  const Args& args_;
  const u32 index_;
};

}  // namespace cake::rms_norm
