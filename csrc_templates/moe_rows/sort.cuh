// A stable counting sort of the slots by expert. Each warp has a run of slots, and a histogram.
#pragma once

#include "common/rows/reduce.cuh"
#include "moe_rows/problem.h"

namespace cake::moe_rows {

class SortCta {
 public:
  CAKE_DEVICE explicit SortCta(const Args& args) : args_(args) {}

  // The first of two launches, which a single CTA does without.
  CAKE_DEVICE void count() const {
    count_own();
    for (u32 bin = threadIdx.x; bin < bins_; bin += blockDim.x)
      args_.counts[blockIdx.x * bins_ + bin] = totals()[bin];
  }

  CAKE_DEVICE void sort() const {
    count_own();
    add_other_ctas();
    if (warp_ == 0) add_earlier_bins();
    __syncthreads();
    place();
  }

 private:
  // Leaves in each warp's histogram what the warps before it have counted.
  CAKE_DEVICE void count_own() const {
    for (u32 i = threadIdx.x; i < (2 + warps_) * bins_; i += blockDim.x) totals()[i] = 0;
    __syncthreads();
    for (u32 slot = first_ + lane_; slot < end_; slot += kWarpSize)
      atomicAdd(&histogram(warp_)[args_.bin_of(slot)], 1);
    __syncthreads();
    for (u32 bin = threadIdx.x; bin < bins_; bin += blockDim.x) {
      u32 total = 0;
#pragma unroll 4
      for (u32 warp = 0; warp < warps_; ++warp) {
        const u32 own = histogram(warp)[bin];
        histogram(warp)[bin] = total;
        total += own;
      }
      totals()[bin] = total;
    }
    __syncthreads();
  }

  CAKE_DEVICE void add_other_ctas() const {
    if (gridDim.x == 1) return;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < gridDim.x * bins_; i += blockDim.x) {
      const u32 cta = i / bins_, bin = i % bins_, count = args_.counts[i];
      atomicAdd(&totals()[bin], cta == blockIdx.x ? 0 : count);
      atomicAdd(&starts()[bin], cta < blockIdx.x ? count : 0);
    }
    __syncthreads();
  }

  CAKE_DEVICE void add_earlier_bins() const {
    for (u32 bin = lane_, earlier = 0; bin - lane_ < bins_; bin += kWarpSize) {
      const u32 total = bin < bins_ ? totals()[bin] : 0;
      const u32 end = earlier + inclusive_sum(total);
      if (bin < bins_) starts()[bin] += end - total;
      if (bin < bins_ && blockIdx.x == 0) args_.ends[bin] = bin < args_.experts ? end : 0;
      earlier = __shfl_sync(~0u, end, kWarpSize - 1);
    }
  }

  CAKE_DEVICE void place() const {
    for (u32 slot = first_ + lane_; slot - lane_ < end_; slot += kWarpSize) {
      const u32 bin = slot < end_ ? args_.bin_of(slot) : bins_;
      const u32 alike = __match_any_sync(~0u, bin), rank = __popc(alike & (1u << lane_) - 1);
      if (slot < end_) {
        const u32 row = starts()[bin] + histogram(warp_)[bin] + rank;
        args_.rows[slot] = row, args_.slots[row] = slot;
      }
      __syncwarp();
      if (slot < end_ && rank == 0) histogram(warp_)[bin] += __popc(alike);
      __syncwarp();
    }
  }

  // Shared memory has these rows, each with a number for each bin.
  static CAKE_DEVICE u32* totals() {
    extern __shared__ u32 table[];
    return table;
  }
  CAKE_DEVICE u32* starts() const { return totals() + bins_; }  // of this CTA's rows
  CAKE_DEVICE u32* histogram(u32 warp) const { return totals() + (2 + warp) * bins_; }

  const Args& args_;
  const u32 bins_ = args_.bins(), warps_ = blockDim.x / kWarpSize;
  const u32 warp_ = threadIdx.x / kWarpSize, lane_ = threadIdx.x % kWarpSize;
  const u32 run_ = ceil_div(args_.count, gridDim.x* warps_);
  const u32 first_ = (blockIdx.x * warps_ + warp_) * run_, end_ = min(first_ + run_, args_.count);
};

}  // namespace cake::moe_rows
