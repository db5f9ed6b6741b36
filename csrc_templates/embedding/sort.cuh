// Groups the tokens by id in one launch, with a stable counting sort. Rows are dealt to the CTAs in
// turn, which spreads a vocabulary's frequent ids. Each CTA reads every id: those of earlier CTAs
// tell it where its entries start, so CTAs exchange nothing.
#pragma once

#include "common/rows/reduce.cuh"
#include "embedding/problem.h"

namespace cake::embedding {

// Memory would idle during the sort, so each warp asks the L2 for a part of what is summed next.
CAKE_DEVICE void prefetch_gradient(const Args& args) {
  const u32 bytes = args.prefetch_bytes, thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (bytes == 0 || thread % kWarpSize != 0) return;
  ptx::prefetch_to_l2(args.from.at<u8, false>(0, thread / kWarpSize * bytes), bytes,
                      ptx::evict_first_if(false));
}

CAKE_DEVICE void clear_arrivals(const Args& args) {
  const u64 counters = u64(args.slots()) * args.chunks, threads = u64(gridDim.x) * kSortThreads;
#pragma unroll 1
  for (u64 i = blockIdx.x * u64(kSortThreads) + threadIdx.x; i < counters; i += threads)
    args.workspace.arrivals[i] = 0;
}

// Each warp has a run of tokens, and a histogram with a bin for each of the CTA's rows. Thread i
// also owns bin i.
template <class Id>
class SortCta {
 public:
  CAKE_DEVICE explicit SortCta(const Args& args) : args_(args) {}

  CAKE_DEVICE void sort() const {
    __shared__ Shared shared;
#pragma unroll 1
    for (u32 bin = lane_; bin < bins_; bin += kWarpSize) histogram(warp_)[bin] = 0;
    __syncwarp();
    const bool has_bad_id = __syncthreads_or(count(shared));
    prefetch_gradient(args_);
    find_starts(shared, has_bad_id);
    __syncthreads();
    if (!has_bad_id) place(shared);
  }

 private:
  static constexpr int kLoads = 8;
  static_assert(kMaxBins <= kSortThreads && kSortWarps == kWarpSize);

  struct Shared {
    u32 below[kSortWarps];      // how many of each warp's tokens belong to earlier CTAs
    u32 warp_sums[kSortWarps];  // of the counts of each warp's rows
    u32 starts[kMaxBins], counts[kMaxBins];
  };

  // Returns whether this thread saw an id out of range.
  CAKE_DEVICE bool count(Shared& shared) const {
    u32 below = 0;
    bool has_bad_id = false;
    for_each_token([&](u32, Id id, bool counts) {
      has_bad_id |= !args_.is_in_range(id);
      const auto [cta, bin] = owner_of(id);
      below += counts & (cta < blockIdx.x);
      atomicAdd(&histogram(warp_)[counts & (cta == blockIdx.x) ? min(bin, bins_) : bins_], 1);
    });
    below = __reduce_add_sync(~0u, below);
    if (lane_ == 0) shared.below[warp_] = below;
    return has_bad_id;
  }

  // Also leaves in each warp's histogram what the warps before it have counted.
  CAKE_DEVICE void find_starts(Shared& shared, bool has_bad_id) const {
    const u32 bin = threadIdx.x;
    u32 count = 0;
    for (u32 first = 0; first < kSortWarps && bin < bins_; first += kLoads) {
      u32 counts[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) counts[i] = histogram(first + i)[bin];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) histogram(first + i)[bin] = count, count += counts[i];
    }
    const u32 end_in_warp = inclusive_sum(count);
    if (lane_ == kWarpSize - 1) shared.warp_sums[warp_] = end_in_warp;
    __syncthreads();

    u32 earlier = shared.below[lane_];
    if (lane_ < warp_) earlier += shared.warp_sums[lane_];
    const u32 end = __reduce_add_sync(~0u, earlier) + end_in_warp;
    if (bin >= bins_) return;
    shared.starts[bin] = end - count, shared.counts[bin] = count;

    // A bad id leaves no entries and no row in use, so that every row is filled with NaN.
    const Workspace& workspace = args_.workspace;
    const u32 row = bin * gridDim.x + blockIdx.x;
    if (row < args_.rows) workspace.is_used[row] = count > 0 && !has_bad_id;
    if (row == bins_ * gridDim.x - 1) *workspace.summary = {has_bad_id ? 0 : end, has_bad_id};
  }

  CAKE_DEVICE void place(const Shared& shared) const {
    for_each_token([&](u32 token, u32 row, bool counts) {
      const auto [cta, bin] = owner_of(row);
      const bool is_own = counts & (cta == blockIdx.x);
      if (!__any_sync(~0u, is_own)) return;
      const u32 alike = __match_any_sync(~0u, is_own ? bin : bins_);
      const u32 lanes_before = __popc(alike & (1u << lane_) - 1);
      const u32 rank = is_own ? histogram(warp_)[bin] + lanes_before : 0;
      __syncwarp();
      if (is_own) {
        args_.workspace.entries[shared.starts[bin] + rank] = {token, row, rank, shared.counts[bin]};
        if (lanes_before == 0) histogram(warp_)[bin] = rank + __popc(alike);
      }
      __syncwarp();
    });
  }

  // Calls `body(token, id, counts)` with the whole warp, for its run in order. Padding does not
  // count, and nor does a token past the end, whose id is 0.
  template <class Body>
  CAKE_DEVICE void for_each_token(Body body) const {
    constexpr u32 kBatch = kLoads * kWarpSize;
    const u32 run = round_up(ceil_div(args_.tokens, kSortWarps), kBatch);
#pragma unroll 1
    for (u32 done = 0; done < run; done += kBatch) {
      const u32 first = warp_ * run + done + lane_;
      const int room = args_.tokens - first;
      const Id* const from = static_cast<const Id*>(args_.ids) + first;
      Id ids[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) ids[i] = i * kWarpSize < room ? from[i * kWarpSize] : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const bool counts = (i * kWarpSize < room) & (u32(ids[i]) != args_.padding_row);
        body(first + i * kWarpSize, ids[i], counts);
      }
    }
  }

  // Its CTA, and its bin there.
  CAKE_DEVICE uint2 owner_of(u32 row) const {
    const u32 bin = args_.per_bin.divide(row);
    return {row - bin * gridDim.x, bin};
  }

  // Its last bin takes all other tokens, which saves a branch.
  CAKE_DEVICE u32* histogram(u32 warp) const {
    extern __shared__ u32 histograms[];
    return histograms + warp * (bins_ + 1);
  }

  const Args& args_;
  const u32 bins_ = args_.bins;
  const u32 warp_ = threadIdx.x / kWarpSize, lane_ = threadIdx.x % kWarpSize;
};

}  // namespace cake::embedding
